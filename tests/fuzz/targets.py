"""What the fuzzer calls. Each takes any bytes, and raises only if cellmesh is at fault."""

import json
from contextlib import suppress

import cbor2
from msgspec.structs import asdict, replace

from cellmesh.coordinator.audit.page import page
from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.coordinator.audit.timeline import Timelines
from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.records import Kind
from tests.support.journals import Writer, write_bundle
from tests.support.needs import ROOT
from tests.support.plays import EAST, KEYS, awaiting_votes, person

HONEST = awaiting_votes().vote(person("treasurer"), signed=False).vote(person("controller"), signed=False)
RECORDS = [entry.record for entry in HONEST.work("pay").writer.read(KEYS.trust)]
FIELDS = ("kind", "time", "path", "attempt", "outcome", "cell", "detail", "payload", "document")
NAMES = {"input": {"n": 3, "s": "héllo", "l": [1, 2.5, None], "m": {"a": True}}}
EXPRESSIONS = [
    "input.n * 2 + 1.5 > 3 ? 'a' : \"b\\u00e9\"",
    "input.l.filter(x, x != null).map(x, x * x)[0] in [1, 0x2]",
    "has(input.m.a) && input.?z.orValue(0) == 0 || !input.s.matches(r'^h.*o$')",
    "timestamp('2026-01-02T03:04:05Z') + duration('1h30m') < timestamp(0)",
    "{'k': size(input.s), 'j': '%s %.2f'.format([input.s.substring(1, 3), double('1e3')])}",
    "a ${{ input.s.split('l').join('-') }} b ${{ int(input.n) % 2 }}",
]


def _judge(data):
    timelines = Timelines()
    report = verify(data, KEYS.trust, observer=timelines.see)
    json.dumps(page(report, timelines, digest(data))).encode()
    return report


def bundle(data):
    """Raw bytes, which mostly exercise the framing and the decoding of bodies."""
    _judge(data)


def signed(data):
    """An honest run with one field of one entry replaced, then signed, so that it reaches replay."""
    if len(data) < 3:
        return
    records, seq, field = list(RECORDS), data[0] % len(RECORDS), FIELDS[data[1] % len(FIELDS)]
    try:
        records[seq] = _changed(records[seq], field, data[3:])
        writer = Writer(EAST)
        for record in records:
            writer.append(record)
        journal = writer.journal.redacting([0] if data[2] & 1 else [])
    except (cbor2.CBORError, Malformed, ValueError, TypeError, AttributeError):
        return  # Nobody could have signed it.
    report = _judge(write_bundle([journal]))
    if field in ("kind", "path") and asdict(records[seq]) != asdict(RECORDS[seq]):
        assert report.verdict is not Verdict.COMPLETE


def _changed(record, field, data):
    if field == "payload":
        return replace(record, payload=data)
    if field == "document":
        return replace(record, objects=(data,), detail=(record.detail or {}) | {"digest": digest(data)})
    value = cbor2.loads(data, max_depth=8)
    if field == "path":
        value = tuple(map(tuple, value))
    return replace(record, **{field: Kind(value) if field == "kind" else value})


def expression(data):
    source = data.decode(errors="replace")
    with suppress(ExpressionError):
        Template(source).render(NAMES)
    try:
        parsed = Expression(source)
    except ExpressionError:
        return
    assert all(0 <= read.offset < len(source) for read in parsed.reads)
    with suppress(ExpressionError):
        json.dumps(parsed.evaluate(NAMES), allow_nan=False)


def _signed_seeds():
    for seq, record in enumerate(RECORDS):
        for place, field in enumerate(FIELDS[:-2]):
            yield bytes([seq, place, seq]) + cbor2.dumps(getattr(record, field))
        yield bytes([seq, FIELDS.index("payload"), 0]) + (record.payload or b"")
    yield bytes([0, FIELDS.index("document"), 0]) + RECORDS[0].objects[0]


TARGETS = {
    "bundle": (
        bundle,
        [HONEST.bundle(), *(file.read_bytes() for file in ROOT.glob("tests/journal/vectors/1/*.bundle"))],
    ),
    "signed": (signed, list(_signed_seeds())),
    "expression": (expression, [source.encode() for source in EXPRESSIONS]),
}
"""Each with its seeds."""
