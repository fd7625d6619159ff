"""Files written in format version 1. They are never written again: every later release must read them."""

import json
from pathlib import Path

import pytest

from cellmesh.journal.bundles import read_bundle, write_bundle
from cellmesh.journal.certificates import Trust
from cellmesh.journal.proofs import decode_record
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind
from cellmesh.journal.segments import pack, unpack
from cellmesh.journal.verify import verify
from tests.journal import second_checker
from tests.support.journals import Keys, Writer, short_run

VECTORS = Path(__file__).parent / "vectors" / "1"
TRUST = Trust((VECTORS / "root.pub").read_bytes())
VERDICTS = json.loads((VECTORS / "verdicts.json").read_text())


def stored_entries():
    segment = unpack((VECTORS / "run.segment").read_bytes())
    reader = Reader(TRUST, "run-1", segment.objects)
    return [reader.read(signed) for signed in segment.entries]


@pytest.mark.parametrize("name", sorted(file.name for file in VECTORS.glob("*.bundle")))
def test_a_kept_bundle_has_its_verdict(name):
    report = verify((VECTORS / name).read_bytes(), TRUST)
    seq, rule = (report.problem.seq, report.problem.rule) if report.problem else (None, None)
    assert {"verdict": report.verdict, "seq": seq, "rule": rule} == VERDICTS[name]


@pytest.mark.parametrize("name", VERDICTS)
def test_a_second_checker_agrees(name):
    try:
        found = (
            second_checker.check((VECTORS / name).read_bytes(), (VECTORS / "root.pub").read_text()),
            None,
            None,
        )
    except ValueError as refusal:
        found = refusal.args
    assert dict(zip(("verdict", "seq", "rule"), found, strict=True)) == VERDICTS[name]


def test_the_second_checker_is_short_and_imports_nothing_of_ours():
    lines = Path(second_checker.__file__).read_text().splitlines()
    imported = {
        line.split()[1].split(".")[0] for line in lines if line.lstrip().startswith(("import ", "from "))
    }
    assert len(lines) < 100 and imported == {"base64", "io", "hashlib", "cbor2", "nacl"}


def test_a_kept_record_is_the_one_in_the_kept_segment():
    assert decode_record((VECTORS / "receipt.record").read_bytes()) == stored_entries()[4].record


def test_the_same_records_and_keys_give_the_same_bytes():
    keys = Keys()
    writer = Writer(keys.identity("east"))
    for entry in stored_entries():
        if entry.kind is Kind.TAKEOVER:
            writer.hand_to(keys.identity(entry.coordinator), entry.epoch)
        writer.append(entry.record)
    assert pack(writer.links).data == (VECTORS / "run.segment").read_bytes()
    assert write_bundle([short_run(keys).journal]) == (VECTORS / "short.bundle").read_bytes()
    complete = (VECTORS / "complete.bundle").read_bytes()
    assert write_bundle(read_bundle(complete)) == complete
