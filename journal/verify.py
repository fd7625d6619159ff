"""The verdict on a bundle, from its bytes and a root's public file alone."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from cellmesh.journal import entries
from cellmesh.journal.attesters import ProvenTimes
from cellmesh.journal.bundles import Heading, Source, by_run, open_bundle
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.checkpoints import Checkpoint
from cellmesh.journal.encoding import Malformed, digest
from cellmesh.journal.entries import TAKES_INPUT
from cellmesh.journal.ledger import leaf
from cellmesh.journal.pieces import Journal
from cellmesh.journal.reader import Entry, Invalid, Reader, Rule
from cellmesh.journal.records import Kind

MAX_REREADING = 8
"""How many times over a run's entries may have its objects read, so that a small bundle is little work."""
MAX_PINNED_BYTES = 256 * 1024 * 1024
"""Of one run's documents and certificates, which stay in memory while it is checked."""


class Verdict(StrEnum):
    """What verification makes of a bundle. Only `complete` says that all was checked and is in order."""

    COMPLETE = "complete"
    VALID_SO_FAR = "valid_so_far"
    REDACTED = "redacted"
    MOCKED = "mocked"
    """In order, but a test: it had mocks or a moved clock. Only replay gives this verdict."""
    UNPROVEN = "unproven"
    """In order, but a witness or timestamp authority that the auditor named has not attested its end."""
    INVALID = "invalid"
    UNTRUSTED_KEY = "untrusted_key"


class Problem(Struct, frozen=True):
    run: str | None
    seq: int | None
    """The first bad entry. None where the fault is in the bundle around the entries."""
    rule: str
    message: str


class RunReport(Struct, frozen=True):
    mesh: str
    run: str
    entries: int
    head: str
    """The hash of the last entry, in hex."""
    sealed: bool
    outcome: str | None
    """Of the seal."""
    coordinators: tuple[str, ...]
    """Who signed the start and each takeover."""
    provers: tuple[str, ...]
    """The cells and people whose receipts and votes were checked."""
    redacted: tuple[int, ...]
    """The entries whose payloads were left out."""
    children: tuple[str, ...]
    """The local runs that its `child` entries name, whether or not the bundle has them."""
    checkpoint: Checkpoint | None
    """None if the run is not anchored in the ledger."""
    ended: ProvenTimes | None = None
    """If it is sealed, and the auditor named witnesses or timestamp authorities."""
    unattested: tuple[str, ...] = ()
    """Those of them that have made no statement on its seal."""


class Report(Struct, frozen=True):
    verdict: Verdict
    mesh: str
    runs: tuple[RunReport, ...]
    """Those that passed every check, in the bundle's order."""
    problem: Problem | None = None


class Check(Protocol):
    """A further check of one run, such as replay. Either method refuses by raising `Invalid`."""

    def entry(self, entry: Entry) -> None:
        """Given each entry in turn, once the reader has accepted it."""

    def end(self) -> None: ...


def verify(
    bundle: Source, trust: Trust, check_for: Callable[[Heading, Trust], Check] | None = None
) -> Report:
    """Check signatures, chain, objects, proofs, seals and anchors. No content of a bundle makes it raise."""
    runs: list[RunReport] = []
    children: set[str] = set()
    run = None
    try:
        revocations, stream = open_bundle(bundle)
        trust = trust.knowing(revocations)
        for heading, pieces in by_run(stream):
            run = heading.run
            if runs and run not in children:
                raise Malformed(f"run {run!r} is not a child of any run before it")
            runs.append(_verify_run(heading, pieces, trust, check_for))
            children.update(runs[-1].children)
    except Invalid as error:
        verdict, problem = Verdict.INVALID, Problem(run, error.seq, error.rule, error.message)
    except Malformed as error:
        verdict, problem = Verdict.INVALID, Problem(run, None, Rule.BUNDLE, str(error))
    except Untrusted as error:
        verdict, problem = Verdict.UNTRUSTED_KEY, Problem(run, error.seq, Rule.CERTIFICATE, str(error))
    else:
        return Report(_verdict(runs), trust.mesh, tuple(runs))
    return Report(verdict, trust.mesh, tuple(runs), problem)


def _verdict(runs: list[RunReport]) -> Verdict:
    if not all(run.sealed for run in runs):
        return Verdict.VALID_SO_FAR
    return Verdict.REDACTED if any(run.redacted for run in runs) else Verdict.COMPLETE


class _Tally:
    """What a report says of one run, gathered without keeping its entries."""

    def __init__(self) -> None:
        self.coordinators: list[str] = []
        self.provers: set[str] = set()
        self.redacted: list[int] = []
        self.children: list[str] = []
        self.payloads: set[bytes] = set()
        """Those of the present piece."""
        self.entries = self.read = self.held = 0
        self.outcome: str | None = None

    def add(self, entry: Entry, payload_hash: bytes | None) -> None:
        if payload_hash is not None:
            self.payloads.add(payload_hash)
            self.read += len(entry.record.payload or b"")
        if entry.redacted:
            self.redacted.append(entry.seq)
        if entry.prover is not None:
            self.provers.add((entry.prover.pool and entry.cell) or entry.prover.name)
            if len(entry.record.objects) > 1:
                self.read += sum(map(len, entry.record.objects))
        if entry.kind in (Kind.START, Kind.TAKEOVER):
            self.coordinators.append(entry.coordinator)
        if entry.kind is Kind.SEAL:
            self.outcome = entry.outcome
        if entry.kind is Kind.CHILD and "remote" not in (detail := entry.detail or {}):
            self.children.append(str(detail.get("run")))


def _anchored(heading: Heading, trust: Trust) -> tuple[Checkpoint, int | None] | None:
    """The run's checkpoint, and the place in it of the run's seal if it has one.

    The entries are not checked yet, but the run passes only if they are.
    """
    if (anchor := heading.anchor) is None:
        return None
    sealed = entries.decode(heading.last).kind is Kind.SEAL
    kind, body = (Kind.SEAL, heading.last) if sealed else (Kind.START, heading.first)
    checkpoint = anchor.check(trust.for_run_sealed_at(-1), leaf(heading.run, kind, digest(body)))
    try:
        trust.check(anchor.certificate)
    except Untrusted:
        return None  # Whoever holds a revoked ledger key can sign for a ledger of any shape.
    return checkpoint, anchor.index if sealed else None


def _verify_run(
    heading: Heading,
    pieces: Iterator[Journal],
    trust: Trust,
    check_for: Callable[[Heading, Trust], Check] | None,
) -> RunReport:
    misanchored = None
    try:
        checkpoint, place = _anchored(heading, trust) or (None, None)
    except (Malformed, Untrusted) as error:
        # Kept for last, since a changed entry is the likelier cause and the better thing to name.
        checkpoint, place, misanchored = None, None, error
    trust = trust.for_run_sealed_at(place)
    check = None if check_for is None else check_for(heading, trust)
    objects: dict[bytes, bytes] = {}
    reader, tally = Reader(trust, heading.run, objects, allow_redacted=True), _Tally()
    for piece in pieces:
        objects.update(piece.objects)
        _verify_piece(piece, reader, tally, check)
        objects.clear()
    if misanchored is not None:
        raise misanchored
    if check is not None:
        check.end()
    head = reader.head
    return RunReport(
        mesh=trust.mesh,
        run=heading.run,
        entries=head.seq + 1,
        head=head.hash.hex(),
        sealed=head.sealed,
        outcome=tally.outcome,
        coordinators=tuple(tally.coordinators),
        provers=tuple(sorted(tally.provers)),
        redacted=tuple(tally.redacted),
        children=tuple(tally.children),
        checkpoint=checkpoint,
    )


def _verify_piece(piece: Journal, reader: Reader, tally: _Tally, check: Check | None) -> None:
    seq, pinned = tally.entries, len(reader.pinned)
    tally.payloads.clear()
    tally.held += piece.size
    try:
        for entry in reader.entries(piece.entries):
            payload_hash = entry.input_hash if entry.kind in TAKES_INPUT else entry.output_hash
            if entry.redacted and payload_hash not in piece.redacted:
                raise Invalid(seq, Rule.OBJECT, "its payload is missing and is not listed as redacted")
            tally.add(entry, payload_hash)
            if tally.read > MAX_REREADING * tally.held:
                raise Invalid(seq, Rule.OBJECT, "entries name the same large object again and again")
            if check is not None:
                check.entry(entry)
            seq += 1
    except Untrusted as error:
        raise Untrusted(str(error), seq) from None
    tally.entries = seq

    others = piece.objects.keys() - tally.payloads
    if stray := [address for address in others if reader.pinned.get(address) != piece.objects[address]]:
        raise Malformed(f"no entry names the object {min(stray).hex()}")
    if wrong := piece.redacted - (tally.payloads - piece.objects.keys()):
        raise Malformed(f"{min(wrong).hex()} is listed as redacted, but is not an absent payload")
    if len(reader.pinned) > pinned and sum(map(len, reader.pinned.values())) > MAX_PINNED_BYTES:
        raise Malformed(f"the objects that the run pins are over the limit of {MAX_PINNED_BYTES:,} bytes")
