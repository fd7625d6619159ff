import json

import cbor2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cellmesh.journal import private_details, signatures
from cellmesh.journal.certificates import Purpose, Untrusted
from cellmesh.journal.chain import SPILL_SIZE, Chain, Draft
from cellmesh.journal.encoding import MAX_BODY_SIZE, MAX_DEPTH, SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.keys import Label
from cellmesh.journal.proofs import decode_record, encode_record
from cellmesh.journal.reader import Invalid, Reader, Rule, decode
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.segments import Segment, Spill, pack, unpack
from tests.support.journals import NOW, STEP, Keys, Writer, whole_run

KEYS = Keys()
EAST, WEST = KEYS.identity("east"), KEYS.identity("west")

texts = st.text("aZé日\0", max_size=30)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | texts | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
records = st.builds(
    Record,
    kind=st.sampled_from([Kind.INTENT, Kind.EXECUTING, Kind.TIMER, Kind.MESSAGE]),
    time=st.integers(0, 2**62),
    path=st.lists(st.tuples(texts, st.none() | st.integers(0, 999)), max_size=3).map(tuple),
    attempt=st.integers(0, 3),
    outcome=st.none() | texts,
    cell=st.none() | texts,
    detail=st.none() | st.dictionaries(texts, values, max_size=3),
    payload=st.none() | st.text(max_size=9).map(lambda text: json.dumps(text).encode()),
    objects=st.lists(st.binary(max_size=3), max_size=2).map(tuple),
).filter(lambda record: record.payload or not private_details.suffix(record.kind, record.detail))


def started():
    return Writer(EAST).add(Kind.START)


def refusal(writer):
    with pytest.raises(Invalid) as caught:
        writer.read(KEYS.trust)
    return caught.value.seq, caught.value.rule


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@given(records)
def test_a_record_reads_back_the_same_from_deterministic_bytes(record):
    writer = started().append(record)
    restored = writer.read(KEYS.trust)[1].record
    assert replace(restored, salt=None) == record
    assert decode_record(encode_record(restored)) == restored
    body = writer.links[1].signed[0]
    assert cbor2.dumps(cbor2.loads(body), canonical=True) == body


def test_entries_name_the_cell_that_coordinates():
    writer = started().hand_to(KEYS.identity("pool", pool=True, member="pool-3"), 2)
    entries = writer.add(Kind.TAKEOVER, time=NOW - 5000).add(Kind.SEAL).read(KEYS.trust)
    assert [entry.coordinator for entry in entries] == ["east", "pool-3", "pool-3"]


def test_an_attempt_keeps_its_input_across_a_takeover_and_is_then_forgotten():
    writer = started().add(Kind.INTENT, STEP, 1, payload=b"1")
    reader = Reader(KEYS.trust, writer.run, writer.journal.objects)
    intent = [reader.read(link.signed) for link in writer.links][-1]
    assert reader.head == writer.chain.head

    writer.key, writer.chain = WEST.key, Chain(WEST, writer.run, 2, reader.head)
    assert writer.chain.intent(STEP) == intent.hash
    writer.add(Kind.TAKEOVER).add(Kind.COMPLETED, STEP, 1, payload=b"2")
    assert writer.read(KEYS.trust)[-1].input_hash == intent.input_hash is not None
    assert writer.chain.head.intents == {}


def test_equal_payloads_have_unrelated_hashes():
    writer = started()
    for _ in range(50):
        writer.add(Kind.MESSAGE, payload=b"true")
    assert len({entry.output_hash for entry in writer.read(KEYS.trust)[1:]}) == 50


def test_a_certificate_or_document_is_stored_once():
    writer = Writer(EAST).add(Kind.START, objects=(b"doc",)).add(Kind.TIMER, objects=(b"doc", b"more"))
    assert [set(link.objects.values()) for link in writer.links] == [
        {EAST.certificate_bytes, b"doc"},
        {b"more"},
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"detail": {"cost": 1.5}},
        {"detail": {"n": 2**64}},
        {"detail": {1: 2}},
        {"detail": nested(MAX_DEPTH + 1)},
        {"outcome": "x" * MAX_BODY_SIZE},
        {"outcome": "\ud800"},
        {"detail": {"\ud800": 1}},
        {"payload": b"1", "salt": b"short"},
        {"time": -1},
    ],
)
def test_a_record_that_no_reader_would_take_is_refused_and_the_chain_goes_on(fields):
    writer = started()
    with pytest.raises(Malformed):
        writer.add(Kind.TIMER, objects=(b"doc",), **fields)
    writer.add(Kind.TIMER, objects=(b"doc",), detail=nested(MAX_DEPTH))
    assert len(writer.read(KEYS.trust)) == 2


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda: Writer(EAST).add(Kind.TIMER), (0, Rule.START)),
        (lambda: started().add(Kind.START), (1, Rule.START)),
        (lambda: started().add(Kind.SEAL).add(Kind.TIMER), (2, Rule.SEAL)),
        (lambda: started().hand_to(WEST, 1).add(Kind.TIMER), (1, Rule.TAKEOVER)),
        (lambda: started().hand_to(EAST, 2).add(Kind.TIMER), (1, Rule.TAKEOVER)),
        (lambda: started().hand_to(WEST, 1).add(Kind.TAKEOVER), (1, Rule.TAKEOVER)),
        (
            lambda: started().hand_to(WEST, 2).add(Kind.TAKEOVER).hand_to(EAST, 1).add(Kind.TIMER),
            (2, Rule.TAKEOVER),
        ),
        (lambda: Writer(KEYS.identity("clerk", Purpose.PERSON)).add(Kind.START), (0, Rule.CERTIFICATE)),
        (lambda: Writer(replace(EAST, name="west")).add(Kind.START), (0, Rule.CERTIFICATE)),
        (lambda: Writer(replace(EAST, key=WEST.key)).add(Kind.START), (0, Rule.SIGNATURE)),
    ],
)
def test_a_signed_entry_out_of_order_names_its_rule(write, expected):
    assert refusal(write()) == expected


def test_a_key_signs_only_within_its_validity():
    brief = KEYS.identity("east", not_after=NOW)
    with pytest.raises(Malformed, match="enrol the cell again"):
        Writer(brief).add(Kind.START, time=NOW + 1)
    heedless = Writer(replace(brief, certificate=EAST.certificate))
    assert refusal(heedless.add(Kind.START).add(Kind.SEAL, time=NOW + 1)) == (1, Rule.CERTIFICATE)


def test_a_takeover_by_a_stranger_is_untrusted():
    stranger = Keys("other").identity("west", mesh=KEYS.trust.mesh)
    with pytest.raises(Untrusted):
        started().hand_to(stranger, 2).add(Kind.TAKEOVER).read(KEYS.trust)


def with_fields(**changes):
    return lambda body: cbor2.dumps(cbor2.loads(body) | changes, canonical=True)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda body: body + b"\0", Rule.ENCODING),
        (lambda body: bytes([body[0] + 1]) + b"\x61v\x01" + body[1:], Rule.ENCODING),
        (lambda body: b"\xbf" + body[1:] + b"\xff", Rule.ENCODING),
        (lambda body: body.replace(b"\x61v\x01", b"\x61v\x18\x01", 1), Rule.ENCODING),
        (lambda body: body.replace(b"\x61v\x01", b"\x61v\xc2\x41\x01", 1), Rule.ENCODING),
        (lambda body: cbor2.dumps(dict(reversed(cbor2.loads(body).items()))), Rule.ENCODING),
        (lambda body: b"\x81" * 100_000, Rule.ENCODING),
        (lambda body: b"\x9b" + b"\x7f" * 8, Rule.ENCODING),
        (
            lambda body: with_fields(detail={"a": 1, "b": 1})(body).replace(b"aa\1ab\1", b"ab\1aa\1"),
            Rule.ENCODING,
        ),
        (with_fields(v=2), Rule.ENCODING),
        (with_fields(v=True), Rule.ENCODING),
        (with_fields(time=1.0), Rule.ENCODING),
        (with_fields(extra=1), Rule.ENCODING),
        (with_fields(cell=None), Rule.ENCODING),
        (with_fields(kind="party"), Rule.ENCODING),
        (with_fields(output=b"short"), Rule.ENCODING),
        (with_fields(detail={"a": [0.5]}), Rule.ENCODING),
        (with_fields(detail={"a": cbor2.undefined}), Rule.ENCODING),
        (with_fields(detail={"a": cbor2.CBORTag(35, "(")}), Rule.ENCODING),
        (with_fields(mesh="other"), Rule.MESH),
        (with_fields(run="other"), Rule.RUN),
        (with_fields(seq=2), Rule.SEQUENCE),
        (with_fields(prev=bytes(32)), Rule.PREVIOUS),
        (with_fields(coordinator="east"), Rule.TAKEOVER),
        (with_fields(objects=[bytes(32)]), Rule.OBJECT),
        (with_fields(input=bytes(32)), Rule.INPUT),
    ],
)
def test_a_bad_body_is_refused_though_well_signed(change, rule):
    writer = started().add(Kind.TIMER)
    reader = Reader(KEYS.trust, writer.run, writer.journal.objects)
    reader.read(writer.links[0].signed)
    body = change(writer.links[1].signed[0])
    with pytest.raises(Invalid) as caught:
        reader.read((body, EAST.key.sign(Label.ENTRY, body)))
    assert (caught.value.seq, caught.value.rule) == (1, rule)
    assert reader.read(writer.links[1].signed).seq == 1


def test_an_absent_payload_is_read_only_where_allowed():
    journal = whole_run(KEYS).journal.redacting([0])
    with pytest.raises(Invalid, match="missing"):
        Reader(KEYS.trust, journal.run, journal.objects).read(journal.entries[0])
    entry = Reader(KEYS.trust, journal.run, journal.objects, allow_redacted=True).read(journal.entries[0])
    assert entry.redacted and entry.record.payload is None
    assert entry.input_hash == decode(journal.entries[0][0]).input_hash


def test_a_draft_knows_the_size_of_its_segment():
    large = b"x" * (SPILL_SIZE + 1)
    chain, draft = Chain(EAST, "run", 1), Draft()
    chain.link(Record(Kind.START, NOW, payload=b"{}", objects=(large, large[1:])), draft)
    chain.link(Record(Kind.SEAL, NOW), draft)
    [entries] = signatures.sign(EAST.key, [draft.bodies])
    spilled = {digest(large): Spill(len(draft.objects.pop(digest(large))), bytes(16))}
    data = pack(entries, draft.objects, spilled)
    assert unpack(data) == Segment(entries, draft.objects, spilled)
    assert (len(data), draft.spilled) == (len(pack([], {})) + SIGNATURE_SIZE + draft.size, len(large))


def test_a_cut_padded_or_newer_segment_is_refused():
    data = pack((journal := started().journal).entries, journal.objects)
    for damaged in [*(data[:end] for end in range(len(data))), data + b"\0"]:
        with pytest.raises(Malformed):
            unpack(damaged)
    with pytest.raises(Malformed, match="newer cellmesh"):
        unpack(data.replace(b"segment 2", b"segment 3"))


def one_commit():
    """The journal of a run whose entries share a signature, and a reader for it."""
    chain, draft = Chain(EAST, "run", 1), Draft()
    records = [Record(Kind.START, NOW), *(Record(Kind.SKIPPED, NOW, ((name, None),)) for name in "abc")]
    for record in records:
        chain.link(record, draft)
    return signatures.sign(EAST.key, [draft.bodies])[0], Reader(KEYS.trust, "run", draft.objects)


def test_one_signature_covers_a_commit():
    signed, reader = one_commit()
    assert len({signature for _, signature in signed}) == 1
    assert [entry.seq for entry in reader.entries(signed)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("change", "seq", "rule"),
    [
        (lambda signed: signed[:-1], 2, "signature"),
        (
            lambda signed: [
                signed[0],
                (signed[1][0].replace(b"\x61a\xf6", b"\x61z\xf6"), signed[1][1]),
                *signed[2:],
            ],
            2,
            "previous",
        ),
        (lambda signed: [(signed[0][0], bytes(64)), *signed[1:]], 0, "signature"),
    ],
)
def test_no_entry_of_a_changed_commit_is_given(change, seq, rule):
    signed, reader = one_commit()
    with pytest.raises(Invalid) as caught:
        next(reader.entries(change(signed)))
    assert (caught.value.seq, caught.value.rule) == (seq, rule)
