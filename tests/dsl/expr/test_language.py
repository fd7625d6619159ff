import json

import pytest

from cellmesh.dsl.expr import Expression, ExpressionError, Read, Timestamp, evaluate

CONTEXT = {
    "order": {"total": 40, "note": None, "a-b": 1},
    "xs": [3, 1, 2],
    "a.b": {"c": 1},
    "a": {"b": {"c": 2}},
}
NOON = "timestamp('2030-07-01T12:00:00.25Z')"

VALUES = [
    ("order.total * 1.5 + 1", 61.0),
    ("[-7 / 2, -7 % 2, 7 % -2, 7 / 2.0]", [-3, -1, 1, 3.5]),
    ("[0x1Fu + 1u, 18446744073709551615u % 1u, -0x10, 007]", [32, 0, -16, 7]),
    (
        "[1 == true, [1] == [true], 1u == 1.0, {1: 2} == {1u: 2.0}, true in [1]]",
        [False, False, True, True, False],
    ),
    ("{true: 'yes', 1: 'one'}[true] + {1u: '!'}[1.0]", "yes!"),
    ("[1.0 / 0.0 > 1e308, 0.0 / 0.0 == 0.0 / 0.0, [0.0 / 0.0].all(x, [x] != [x])]", [True, False, True]),
    ("a.b.c", 1),
    ("order.`a-b` // a comment\n + 1", 2),
    (r"[size(b'\xffé'), r'\d', string(b'\303\251'), br'\n' == b'\\n']", [3, "\\d", "é", True]),
    ("[has(order.note), has(order.gone), has(order['a-b'])]", [True, False, True]),
    ("[order.?gone.deeper.orValue(0), order.?note.orValue(0), xs[?9].or(xs.first()).value()]", [0, None, 3]),
    ("{?'a': order.?gone, ?'b': order.?total.optMap(t, t + 1)}", {"b": 41}),
    ("[?order.?total.optFlatMap(t, optional.ofNonZeroValue(t - 40))]", []),
    ("xs.map(x, x > 1, xs.map(x, x * 2)[0] + x)", [9, 8]),
    ("[1].map(xs, .xs[xs])", [1]),
    ("[xs.all(i, v, i < 3 && v > 0), xs.existsOne(i, v, i == v)]", [True, False]),
    ("{'a': 1, 'b': 2}.transformMap(k, v, v > 1, k + string(v))", {"b": "b2"}),
    ("xs.transformList(i, v, i * v)", [0, 1, 4]),
    ("[0, 1].exists(x, 1 / x == 1) && (nope(1) || true)", True),
    ("cel.bind(n, size(xs), n * n)", 9),
    (f"type(1) == int && type(int) == type && type({NOON}) == google.protobuf.Timestamp", True),
    (
        "[string(2.0), string(-0.0045), int('-12'), int(-2.9), uint('3'), double('1e3')]",
        ["2", "-0.0045", -12, -2, 3, 1e3],
    ),
    (
        "['abc'.charAt(3), 'abc'.reverse(), strings.quote('a\"\\n'), 'aXa'.lastIndexOf('a', 1)]",
        ["", "cba", '"a\\"\\n"', 0],
    ),
    (
        "['abc'.split(''), 'a,b,c'.split(',', 2), ''.split(','), 'a'.split(',', 0)]",
        [["a", "b", "c"], ["a", "b,c"], [""], []],
    ),
    (
        "'%s %d%% %.2f %e %x %b'.format([{'k': [null, 'v']}, 5, 2.5, 1052.0, 'hi', 5])",
        "{k: [null, v]} 5% 2.50 1.052000e+03 6869 101",
    ),
    ("'é1'.matches('^\\\\pL[0-9]$')", True),
    (f"[{NOON} + duration('1h30m'), duration('-1.5s')]", ["2030-07-01T13:30:00.25Z", "-1.5s"]),
    (
        f"[{NOON}.getHours('Europe/Paris'), {NOON}.getMinutes('-2:30'), {NOON}.getMilliseconds()]",
        [14, 30, 250],
    ),
    (
        f"[{NOON}.getMonth(), {NOON}.getDayOfWeek(), {NOON}.getDayOfYear(), duration('90m').getHours()]",
        [6, 1, 181, 1],
    ),
    (
        "[math.greatest(1, 2.5), math.least(xs), math.abs(-2), math.round(-2.5), math.sign(-4)]",
        [2.5, 1, 2, -3.0, -1],
    ),
    ("[math.bitNot(0), math.bitShiftRight(-1, 63), math.bitAnd(6u, 3u)]", [-1, 1, 2]),
    (
        "[xs.sort(), xs.sortBy(x, -x), xs.slice(1, 2), [[1], [[2]]].flatten()]",
        [[1, 2, 3], [3, 2, 1], [1], [1, [2]]],
    ),
    ("[1, 1.0, true, [0], [-0.0], {'a': 1}, {'b': 1}].distinct()", [1, True, [0], {"a": 1}, {"b": 1}]),
    ("string(base64.decode('aGk')) + base64.encode(b'hi')", "hiaGk="),
    (" ${{ {'a': {'b': '}}'}} }}\n", {"a": {"b": "}}"}}),
]

ERRORS = [
    ("order.gone", "missing, not null; test has(order.gone)", 6),
    ("order.note.x", "the value is there, but null", 11),
    ("order.a-b", 'write order["a-b"]', 6),
    ("order.check-in", 'write order["check-in"]', 12),
    ("xs[3]", "out of range for a list of 3", 2),
    ("1 + 'a'", "does not apply to int and string", 2),
    ("9223372036854775807 + 1", "overflow", 20),
    ("{0: 1, 0u: 2}", "repeats the key", 0),
    ("a = 1", "compare with ==", 2),
    ("true and false", "write &&", 5),
    ("'\\ud800'", "not a valid escape", 0),
    ("'\ud800'", "lone surrogate", 0),
    ("'a'.matches('(?=a)')", "not an RE2 pattern", 4),
    (f"{NOON}.getHours('../zones')", "not a time zone", 37),
    ("xs.__class__", "cannot read '__class__'", 3),
    ("xs.map(1, 2)", "name of a variable", 7),
    ("${{ 1 }} + 1", "text follows", 8),
    ("[1.0 / 0.0]", "inf", None),
    ("b'a'", "base64.encode", None),
    ("{1: 2}", "map key of type int", None),
    ("order.?total", "orValue", None),
]


@pytest.mark.parametrize(("source", "expected"), VALUES)
def test_value(source, expected):
    assert json.dumps(evaluate(source, CONTEXT)) == json.dumps(expected)


@pytest.mark.parametrize(("source", "words", "offset"), ERRORS, ids=[words for _, words, _ in ERRORS])
def test_an_error_says_what_and_where(source, words, offset, capfd):
    with pytest.raises(ExpressionError) as raised:
        evaluate(source, CONTEXT)
    assert words in str(raised.value)
    assert raised.value.offset == offset
    assert capfd.readouterr().err == ""


def test_a_skipped_node_is_named_and_has_is_false():
    with pytest.raises(ExpressionError, match=r"'pay'.*skipped or has not completed.*has\(nodes.pay\)"):
        evaluate("nodes.pay.id", {"nodes": {}})
    assert evaluate("has(nodes.pay)", {"nodes": {}}) is False


@pytest.mark.parametrize(
    "source", ["int(s)", "{}[s]", "timestamp(s)", "duration(s)", "bool(s)", "{s: 1, s: 2}"]
)
def test_a_message_never_quotes_a_large_value(source):
    with pytest.raises(ExpressionError) as raised:
        evaluate(source, {"s": "x" * 100_000})
    assert len(str(raised.value)) < 300


@pytest.mark.parametrize("context", [{"a": object()}, {"a": float("nan")}, {1: 2}, {"a": "\ud800"}, [1]])
def test_a_context_that_is_not_json_is_refused(context):
    with pytest.raises(ExpressionError, match="context"):
        evaluate("1", context)


def test_a_condition_must_be_a_bool():
    assert Expression("n > 0").test({"n": 1}) is True
    with pytest.raises(ExpressionError, match="true or false, not int"):
        Expression("n").test({"n": 1})


def test_now_becomes_text():
    assert Expression("now").evaluate({"now": Timestamp.from_millis(1_500)}) == "1970-01-01T00:00:01.5Z"


def test_reads_are_the_free_names_with_their_constant_keys():
    source = "[nodes.a.x, nodes['b c'], nodes.?d, has(nodes.e), nodes[k], vars.map(v, v.w), math.abs(1), int]"
    reads = Expression(source).reads
    assert reads[0] == Read("nodes", "a", 1)
    assert [(read.name, read.key) for read in reads[1:]] == [
        *[("nodes", key) for key in ("b c", "d", "e", None)],
        ("k", None),
        ("vars", None),
    ]


def test_a_macro_variable_hides_a_name_only_in_its_body():
    assert [read.key for read in Expression("nodes.a.map(nodes, nodes.b + .nodes.c)").reads] == ["a", "c"]


def test_a_dashed_read_carries_advice_for_the_loader():
    assert all('nodes["a-b"]' in read.hint for read in Expression("nodes.a-b").reads)


def test_unknown_functions_are_listed():
    found = Expression("len(x) + x.size() + x.lower() + math.cube(2)").unknown_functions
    assert [(call.name, call.offset) for call in found] == [("len", 0), ("lower", 22), ("math.cube", 32)]


@pytest.mark.parametrize("source", [source for source, _ in VALUES if source != "a.b.c"])
def test_a_compiled_expression_gives_the_same_value(source):
    assert Expression(source).evaluate(CONTEXT) == evaluate(source, CONTEXT)


@pytest.mark.parametrize("layout", ["%02d", "%5.2f", "%-8s"])
def test_a_width_in_a_format_is_named_as_the_cause(layout):
    with pytest.raises(ExpressionError, match="has no widths") as refusal:
        evaluate(f"'{layout}'.format([3])")
    padding = str(refusal.value).partition("write ")[2]
    assert [evaluate(padding, {"n": n}) for n in (3, 12)] == ["03", "12"]


def test_format_1_keeps_the_words_that_its_journals_hold():
    with pytest.raises(ExpressionError, match=r"^format\(\) cannot write int as '%0'; %s takes any value$"):
        Expression("'%02d'.format([3])", 1).evaluate({})
