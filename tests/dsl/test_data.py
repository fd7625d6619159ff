import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from cellmesh.dsl.data import parse_text, read_data, read_struct
from cellmesh.dsl.durations import parse_duration
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.model import Duration
from tests.support.documents import refusal


@pytest.fixture
def saved(tmp_path):
    def save(content, name="file.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((text, text) for text in ["on", "no", "NO", "10:30", "2026-01-02", "1_000", "0b1", "=", "é"]),
        ("[role:finance, http://host/a?b=1]", ["role:finance", "http://host/a?b=1"]),
        ("~", None),
        ("True", True),
        ("-12", -12),
        ("0x1F", 31),
        ("0o17", 15),
        ("1e3", 1000.0),
        ("'12'", "12"),
        ("''", ""),
        ("|\r\n  x\r\n  y", "x\ny\n"),
        ("123456789012345678901234567890", 123456789012345678901234567890),
    ],
)
def test_scalars_follow_yaml_1_2(saved, written, value):
    found = read_data(saved(f"\ufeffa: {written}\r\nb: plain  \r\n"))["a"]
    assert (found, type(found)) == (value, type(value))


def test_keys_stay_as_written(saved):
    assert list(read_data(saved("007: a\n1.10: b\n1.1: c\ntrue: d\nnull: e"))) == [
        "007",
        "1.10",
        "1.1",
        "true",
        "null",
    ]


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(saved):
    data = read_data(
        saved("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: {<<: *a, y: 4}")
    )
    assert data["c"] == {"x": 3, "y": 1, "z": 2}
    assert data["d"] == {"x": 1, "y": 4}


def test_json_is_read_as_json(saved):
    text = '{\n\t"a": "\\ud83d\\ude00\\/",\n\t"b": 1e3, "c": 123456789012345678901234567890, "<<": {"d": 1}}'
    assert read_data(saved(text, "file.json")) == json.loads(text)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("f.yaml", "a: 1\nb: 2\na: 3", 3, "also on line 1"),
        ("f.yaml", "a: 1\nb: {c: ${{ input.x }}}", 2, '"${{ input.x }}"'),
        ("f.yaml", "a: 1\nb: [x, ${{ input.x }}]", 2, '"${{ input.x }}"'),
        ("f.yaml", "a: 1\nb: ${{ x ? 1 : 2 }}", 2, '"${{ x ? 1 : 2 }}"'),
        ("f.yaml", "a: {{ x }}", 1, "a key must be text"),
        ("f.yaml", "a: !!python/object:os.system x", 1, "tags"),
        ("f.yaml", "if: ! input.ok", 1, "tags"),
        ("f.yaml", "a: .nan", 1, "JSON can carry"),
        ("f.yaml", "a: 1e999", 1, "JSON can carry"),
        ("f.yaml", "a: " + "9" * 5000, 1, "JSON can carry"),
        ("f.yaml", "zip: 01234", 1, "leading zeros"),
        ("f.yaml", "a: 1\n---\nb: 2", 3, "second YAML document"),
        ("f.yaml", "%YAML 1.1\n---\na: on", 1, "YAML 1.2"),
        ("f.yaml", "a: &a [*a]", 1, "anchor"),
        ("f.yaml", "a: é\nb: &x.y 1", 2, "digits, - and _"),
        ("f.yaml", "a: é\nb: {c:, d: 1}", 2, "ends in ':'"),
        ("f.yaml", "```yaml\na: 1", 1, "'`'"),
        ("f.yaml", "a:\n\tb: 1", 2, "tabs"),
        ("f.yaml", "a:\xa01\nb: 2", 2, "line 1 has a no-break space"),
        ("f.yaml", "a: 1\nb: \x07", 2, "U+0007"),
        ("f.yaml", LAUGHS, 18, "aliases expand"),
        ("f.yaml", "a: " + "[" * 5000, 1, "deep"),
        ("f.yaml", "a: 1\nb: é".encode("latin-1"), 2, "save it as UTF-8"),
        ("f.yaml", "a: 1".encode("utf-16"), 1, "save it as UTF-8"),
        ("f.json", '{"a": [{"x": 1}, {"x": 1,\n"x": 2}]}', 2, "repeated"),
        ("f.json", '{"a":\nNaN}', 2, "JSON can carry"),
        ("f.json", '{"a":\n"\\ud83d"}', 2, "JSON can carry"),
        ("f.json", '{"a": 1,\n"b" 2}', 2, "not valid JSON"),
        ("f.json", "[" * 50_000, 1, "deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_line(saved, name, content, line, words):
    [fault] = refusal(read_data, saved(content, name)).faults
    assert fault.line == line
    assert words in str(fault)


def test_a_missing_file_is_a_fault(tmp_path):
    assert "cannot be read" in str(refusal(read_data, tmp_path / "absent.yaml"))


PIECES = [
    *"{}[],:-?&*!|>'\"#%\n\t \\a1",
    ": ",
    "- ",
    "<<",
    "---\n",
    "${{",
    "%YAML 1.3\n",
    "\\U99999999",
    "\ud800",
]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join), st.sampled_from(["f.yaml", "f.json"]))
def test_any_text_gives_json_or_a_document_error(text, origin):
    try:
        data = parse_text(text, origin).data
    except DocumentError as error:
        assert error.faults
    else:
        assert json.loads(json.dumps(data, allow_nan=False)) == data


class Listener(Struct):
    port: int = 80
    idle: Duration | None = None
    names: tuple[str, ...] = ()


def test_a_file_becomes_a_struct(saved):
    assert read_struct(saved("idle: 2s\nnames: [a]"), Listener) == Listener(80, 2000, ("a",))
    assert read_struct(saved(""), Listener) == Listener()


def test_a_struct_reports_every_fault_with_its_place(saved):
    faults = refusal(read_struct, saved("prot: 1\nidle: 5\nnames: [a, 2]"), Listener).faults
    assert [(fault.line, fault.column) for fault in faults] == [(1, 1), (2, 7), (3, 12)]
    assert faults[0].hint == "did you mean 'port'?"


@pytest.mark.parametrize(
    ("text", "milliseconds"),
    [
        ("500ms", 500),
        ("30s", 30_000),
        ("1.5h", 5_400_000),
        ("1h30m", 5_400_000),
        ("2d", 172_800_000),
        ("1.1s", 1100),
    ],
)
def test_durations(text, milliseconds):
    assert parse_duration(text) == milliseconds


@pytest.mark.parametrize(
    ("value", "words"),
    [(30, "30s"), ("30", "30s"), ("-1s", "not a"), ("1M", "not a"), ("0.5ms", "finer"), ("99999d", "limit")],
)
def test_a_bad_duration_says_how_to_fix_it(value, words):
    with pytest.raises(ValueError, match=words):
        parse_duration(value)
