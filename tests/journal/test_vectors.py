"""Files in each released format. They are never written again: every later release must read them."""

import io
import json
import sys
from pathlib import Path

import pytest

from cellmesh.coordinator.audit.period import audit
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.certificates import Trust
from cellmesh.journal.proofs import decode_record
from cellmesh.journal.reader import Reader
from cellmesh.journal.records import Kind
from cellmesh.journal.segments import unpack_format_1
from cellmesh.journal.verify import verify
from tests.journal import make_vectors, second_checker, second_ledger_checker
from tests.support.journals import Keys, Writer, short_run, unpacked

VECTORS = Path(__file__).parent / "vectors"
TRUST = Trust((VECTORS / "1" / "root.pub").read_bytes())
FIELDS = ("verdict", "seq", "rule")
each_bundle = pytest.mark.parametrize(
    "file", sorted(VECTORS.glob("*/*.bundle")), ids=lambda file: f"{file.parent.name}/{file.name}"
)


def stated(file):
    return tuple(json.loads((file.parent / "verdicts.json").read_text())[file.name][key] for key in FIELDS)


def stored_entries():
    entries, objects, _ = unpack_format_1((VECTORS / "1" / "run.segment").read_bytes())
    return list(Reader(TRUST, "run-1", objects).entries(entries))


@each_bundle
def test_a_kept_bundle_has_its_verdict(file):
    report = verify(file, Trust((file.parent / "root.pub").read_bytes()))
    seq, rule = (report.problem.seq, report.problem.rule) if report.problem else (None, None)
    assert (report.verdict, seq, rule) == stated(file)


@each_bundle
def test_a_second_checker_agrees(file):
    try:
        found = second_checker.check(file.read_bytes(), (file.parent / "root.pub").read_text()), None, None
    except ValueError as refusal:
        found = refusal.args
    assert found == stated(file)


def test_a_kept_export_is_still_written_so_and_both_checkers_give_its_findings():
    folder, exports = VECTORS / "2", make_vectors.exports()
    root, verdicts = (folder / "root.pub").read_text(), json.loads((folder / "verdicts.json").read_text())
    assert {file.stem: file.read_bytes() for file in folder.glob("*.export")} == {
        name: data for name, (data, _) in exports.items()
    }
    for name, (data, _) in exports.items():
        found = audit(io.BytesIO(data), Trust(root), None)
        ours = [["problem", None]] if found.problem else [[f.fault, f.leaf] for f in found.admin_faults]
        assert {"verdict": found.verdict, "findings": ours} == verdicts[f"{name}.export"], name
        assert second_ledger_checker.check(data, root) == ours, name


@pytest.mark.parametrize("checker", [second_checker, second_ledger_checker])
def test_a_second_checker_is_short_and_imports_nothing_of_ours(checker):
    lines = Path(checker.__file__).read_text().splitlines()
    imported = {
        line.split()[1].split(".")[0] for line in lines if line.lstrip().startswith(("import ", "from "))
    }
    assert len(lines) < 150
    assert imported - sys.stdlib_module_names - {"compression"} <= {"cbor2", "nacl", "backports"}


def test_a_kept_record_is_the_one_in_the_kept_segment():
    assert decode_record((VECTORS / "1" / "receipt.record").read_bytes()) == stored_entries()[4].record


def test_the_same_records_and_keys_give_the_same_bytes():
    keys = Keys()
    writer = Writer(keys.identity("east"))
    for entry in stored_entries():
        if entry.kind is Kind.TAKEOVER:
            writer.hand_to(keys.identity(entry.coordinator), entry.epoch)
        writer.append(entry.record)
    entries, objects, _ = unpack_format_1((VECTORS / "1" / "run.segment").read_bytes())
    assert (writer.journal.entries, writer.journal.objects) == (entries, objects)
    assert read_bundle(VECTORS / "1" / "short.bundle") == [short_run(keys).journal]


def test_format_2_is_still_written_as_it_is_kept():
    """Another release of Zstandard may compress it differently."""
    for name, (bundle, *_) in make_vectors.vectors().items():
        assert unpacked(bundle) == unpacked((VECTORS / "2" / f"{name}.bundle").read_bytes()), name
