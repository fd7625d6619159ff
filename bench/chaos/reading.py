"""From the folder that a run leaves to the evidence. It needs no mesh, so a run can be judged again."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from bench.chaos.evidence import (
    BUNDLES,
    EFFECTS,
    EXPORT,
    OBSERVED,
    SIGNED,
    Attempt,
    Effect,
    Evidence,
    Observed,
    Trace,
)
from bench.rig import BenchError
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit import period, replay
from cellmesh.coordinator.runs import keys
from cellmesh.executors.machine import Fault
from cellmesh.journal import entries
from cellmesh.journal.bundles import Journal, read_bundle
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.ledger import read_leaf
from cellmesh.journal.periods import Part, read_parts
from cellmesh.journal.records import Kind

_SIGNING = re.compile(r"^(\w+) (\d+) \.$", re.MULTILINE)
"""A line that a kill has cut short is of a commit that was never sent."""


def read(folder: Path) -> Evidence:
    try:
        observed = msgspec.json.decode((folder / OBSERVED).read_bytes(), type=Observed)
    except OSError as error:
        raise BenchError(f"{folder} is not the folder of a chaos run: {error}") from None
    evidence, trust = Evidence(**msgspec.structs.asdict(observed)), Home(folder).trust()
    evidence.effects = msgspec.json.Decoder(Effect).decode_lines((folder / EFFECTS).read_bytes())
    signed: dict[bytes, int] = {}
    for entry, time in _SIGNING.findall((folder / SIGNED).read_text()):
        signed.setdefault(bytes.fromhex(entry), int(time))
    for order in evidence.orders:
        with suppress(FileNotFoundError, Malformed):  # Its status or its verdict says so.
            bundle = (folder / BUNDLES / f"{order.run}.bundle").read_bytes()
            order.verdict = replay.verify(bundle, trust).verdict.value
            for journal in read_bundle(bundle):
                _read_journal(journal, signed, evidence)
    evidence.traces[Trace.COLD] = sum(run <= evidence.horizon for run in evidence.journals)
    for cell in evidence.zones:
        with suppress(FileNotFoundError):  # The run ended before the cell began.
            log = (folder / f"{cell}.log").read_text(errors="replace")
            evidence.traces[Trace.NO_BLOBS] += log.count("the blob store s3://")
            if count := log.count("Traceback"):
                evidence.mishaps.append(f"{cell} logged {count} tracebacks")
    with suppress(FileNotFoundError, Malformed), (folder / EXPORT).open("rb") as export:
        evidence.audit = period.audit(export, trust, evidence.checkpoint)
        export.seek(0)
        leaves = (read_leaf(b"".join(data)) for part, data in read_parts(export) if part is Part.LEAF)
        evidence.leaves.update((leaf.run, leaf.entry) for leaf in leaves if leaf.run and leaf.entry)
    return evidence


def _read_journal(journal: Journal, signed: dict[bytes, int], evidence: Evidence) -> None:
    """An entry's own time is by a clock that is off, so the judge gets the true time of its signing."""
    hashes = evidence.journals[journal.run] = [digest(data) for data, _ in journal.entries]
    traces, start = evidence.traces, entries.decode(journal.entries[0][0])
    scope = (start.detail or {}).get("key_scope", journal.run)
    for (data, _), entry in zip(journal.entries, hashes, strict=True):
        body = entries.decode(data)
        if (time := signed.get(entry)) is None:
            evidence.mishaps.append(f"no cell noted that it signed entry {body.seq} of {journal.run}")
            continue
        traces[Trace.TAKEOVER] += body.kind is Kind.TAKEOVER
        traces[Trace.AHEAD] += body.time > time + 1000
        if body.cell is None:
            continue
        attempts = evidence.attempts.setdefault(keys.effect_key(scope, body.path), {})
        if body.kind is Kind.EXECUTING:
            attempts[body.attempt] = Attempt(body.path[-1][0], body.cell, time)
        elif body.kind is Kind.COMPLETED and body.attempt in attempts:
            attempts[body.attempt].completed = time
        elif body.kind is Kind.FAILED:
            fault = (body.detail or {}).get("fault")
            traces[Trace.LOST] += fault == Fault.LOST
            traces[Trace.CRASHED] += fault == Fault.CRASHED
            traces[Trace.FULL] += b"No space left" in journal.objects.get(body.output_hash or b"", b"")
