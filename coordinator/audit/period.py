"""The audit of a whole mesh: its ledger against an earlier checkpoint, and its runs against the ledger."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import BinaryIO, Protocol

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.audit import replay
from cellmesh.coordinator.audit.administration import AdminFault, Administration
from cellmesh.coordinator.audit.ledger_times import LedgerTimes
from cellmesh.coordinator.audit.removals import Removals, Removed
from cellmesh.dsl.model import Workflow
from cellmesh.executors.machine import Effect
from cellmesh.journal import entries
from cellmesh.journal.admin import AdminRecord
from cellmesh.journal.attesters import Attesters, ProvenTimes
from cellmesh.journal.bundles import Heading
from cellmesh.journal.certificates import Trust, Untrusted
from cellmesh.journal.checkpoints import Checkpoint, open_checkpoint
from cellmesh.journal.encoding import HASH_SIZE, SIGNATURE_SIZE, Malformed, digest
from cellmesh.journal.ledger import Frontier, LeafKind, leaf_hash, read_leaf
from cellmesh.journal.periods import FORMAT_1_MAGIC, MAGIC, Part, read_parts
from cellmesh.journal.reader import Entry
from cellmesh.journal.records import Kind
from cellmesh.journal.verify import Problem

MAX_LEDGER_KEYS = 10_000


class Outcome(StrEnum):
    COMPLETE = "complete"
    INVALID = "invalid"


class Audit(Struct, frozen=True):
    verdict: Outcome
    mesh: str
    problem: str | None
    """What is wrong with the ledger or the file. The runs are then not judged, or not all."""
    checkpoint: str | None
    """The export's own, to keep for the next audit. None unless it follows from the one that was kept."""
    leaves: int
    since: int | None
    """The number of leaves in the checkpoint that the auditor kept."""
    runs: int
    bundles: dict[str, int]
    """How many got each verdict."""
    missing: list[str]
    """In the ledger, but not in the export."""
    changed: list[str]
    """With another start or seal than the ledger has."""
    invalid: list[Problem]
    removed: list[Removed]
    """Deleted by retention, as the ledger records. One with an `objection` makes the audit fail."""
    redacted: list[str]
    """Some of their payloads are gone, so not all of their decisions could be checked."""
    unanchored: list[str]
    """Their start or seal is not in the ledger. That is natural for what happened during the export."""
    admin: list[AdminRecord]
    """The admin records that passed, in the ledger's order."""
    admin_faults: list[AdminFault]
    withheld: int
    """Leaves that a tenant's export says are other tenants'. Nothing shows that they are."""
    witnessed: datetime | None = None
    """When the witnesses that the auditor named cosigned the export's checkpoint: the earliest of them."""
    ended: dict[str, ProvenTimes] = {}
    """Of each sealed run, if the auditor named witnesses or timestamp authorities."""


@dataclass(slots=True)
class _Expected:
    """What the ledger says of one run. It is all that an audit keeps of each."""

    start: bytes | None = None
    seal: bytes | None = None
    place: int | None = None
    """Of its seal."""
    seen: bool = False


class Observer(Protocol):
    """Reads the runs as the audit checks them."""

    def admin(self, records: Sequence[AdminRecord], is_whole: bool, withholds: bool) -> None:
        """Once, before the first bundle. `is_whole` says that no record is dropped, invented or untrusted."""

    def entry(self, run: str, workflow: Workflow, entry: Entry, effect: Effect | None) -> None:
        """An entry that passed. A later one may still make its bundle invalid."""

    def bundle(self, report: replay.Report, changed: Set[str]) -> None:
        """The end of a bundle, with the runs so far that are not as the ledger has them."""


def audit(
    export: BinaryIO,
    trust: Trust,
    since: str | None,
    *,
    observer: Observer | None = None,
    now: int | None = None,
    one_tenant: bool = False,
    attesters: Attesters | None = None,
    witnessed_since: datetime | None = None,
) -> Audit:
    """No content of the export makes it raise.

    No run can have been removed after `now`. Only with `one_tenant` may the export withhold leaves.
    The `attesters` must have attested its checkpoint, and the witnesses among them after `witnessed_since`.
    """
    magic = export.read(len(MAGIC))
    times = None if attesters is None else LedgerTimes(attesters, trust.mesh, witnessed_since)
    auditor = _Auditor(trust, since, observer, Removals(now, magic == FORMAT_1_MAGIC), one_tenant, times)
    try:
        for part, chunks in read_parts(export, magic):
            auditor.take(part, chunks)
        auditor.close_ledger()
    except (Malformed, Untrusted) as error:
        return auditor.report(str(error))
    return auditor.report(None)


class _Auditor:
    def __init__(
        self,
        trust: Trust,
        since: str | None,
        observer: Observer | None,
        removals: Removals,
        one_tenant: bool,
        times: LedgerTimes | None,
    ) -> None:
        self._times, self._ended = times, dict[str, ProvenTimes]()
        self._trust, self._since = trust.knowing(()), since
        self._observer, self._removals, self._one_tenant = observer, removals, one_tenant
        self._admin, self._withheld = Administration(self._trust), 0
        self._signers: list[bytes] = []
        self._note = ""
        self._current: Checkpoint | None = None
        self._kept: Checkpoint | None = None
        self._frontier = Frontier()
        self._ledger_holds = False
        self._expected: dict[str, _Expected] = {}
        self._runs = 0
        self._verdicts: Counter[str] = Counter()
        self._changed: set[str] = set()
        self._invalid: list[Problem] = []
        self._redacted: list[str] = []
        self._unanchored: list[str] = []

    def take(self, part: Part, chunks: Iterator[bytes]) -> None:
        data = b"" if part is Part.BUNDLE else b"".join(chunks)
        if part is Part.REVOCATION:
            self._trust.revoke((data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:]))
        elif part is Part.CERTIFICATE:
            if len(self._signers) == MAX_LEDGER_KEYS:
                raise Malformed(f"the export has over {MAX_LEDGER_KEYS:,} ledger keys")
            self._signers.append(data)
        elif part is Part.CHECKPOINT:
            self._open_ledger(data.decode(errors="replace"))
        elif part is Part.ATTESTATION:
            if self._times is not None:
                self._times.take(data)
        elif part is Part.LEAF:
            self._add_leaf(data)
        elif part is Part.WITHHELD:
            self._add_withheld(data)
        elif part is Part.ADMIN:
            self.close_ledger()
            self._admin.take(data)
        else:
            self.close_ledger()
            self._check_bundle(chunks)

    def close_ledger(self) -> None:
        if self._current is None:
            raise Malformed("the export has no checkpoint")
        if not self._ledger_holds:
            if (self._frontier.size, self._frontier.root) != (self._current.size, self._current.root):
                raise Malformed("the export's leaves are not those of its checkpoint")
            if self._times is not None:
                self._times.close(self._note, self._current)
            self._ledger_holds = True

    def report(self, problem: str | None) -> Audit:
        absent = [] if problem else [(run, each) for run, each in self._expected.items() if not each.seen]
        # Retention deletes sealed runs only, so a removal excuses no other.
        removed = self._removals.judged((run for run, each in absent if each.seal), self._admin.records())
        missing = [run for run, _ in absent if run not in removed]
        faults = [] if problem else self._admin.faults()
        objected = any(each.objection for each in removed.values())
        return Audit(
            verdict=Outcome.INVALID
            if problem or missing or self._changed or self._invalid or faults or objected
            else Outcome.COMPLETE,
            mesh=self._trust.mesh,
            problem=problem,
            checkpoint=self._note if self._ledger_holds else None,
            leaves=self._frontier.size,
            since=None if self._kept is None else self._kept.size,
            runs=self._runs,
            bundles=dict(self._verdicts),
            missing=missing,
            changed=sorted(self._changed),
            invalid=self._invalid,
            removed=list(removed.values()),
            redacted=self._redacted,
            unanchored=self._unanchored,
            admin=self._admin.records(),
            admin_faults=faults,
            withheld=self._withheld,
            witnessed=None if self._times is None else self._times.witnessed,
            ended=self._ended,
        )

    def _open_ledger(self, note: str) -> None:
        if self._current is not None:
            raise Malformed("the export has two checkpoints")
        self._note, self._current = note, self._opened(note, self._trust, "the export's checkpoint")
        if self._since is not None:
            # The auditor had it before its key was revoked, if that has happened since.
            self._kept = self._opened(
                self._since, self._trust.for_run_sealed_at(-1), "the checkpoint that you kept"
            )
            if self._kept.size > self._current.size:
                raise Malformed(
                    f"the ledger has {self._current.size:,} leaves, but had {self._kept.size:,} at the "
                    "checkpoint that you kept: the store was rolled back, or this export is older than that"
                )

    def _opened(self, note: str, trust: Trust, what: str) -> Checkpoint:
        for signer in self._signers:
            try:
                with suppress(Untrusted):
                    return open_checkpoint(note, trust.check(signer))[0]
            except Malformed as error:
                raise Malformed(f"{what} cannot be used: {error}") from None
        raise Untrusted(
            f"{what} was not signed by any ledger key in the export that the root of mesh {trust.mesh} "
            "vouches for: a file is of another mesh, the key is revoked, or the store was rolled back"
        )

    def _grow(self, node: bytes) -> None:
        self._frontier, _ = self._frontier.append_hash(node)
        if self._times is not None:
            self._times.grown(self._frontier)
        if (kept := self._kept) and kept.size == self._frontier.size and kept.root != self._frontier.root:
            raise Malformed(
                f"the ledger's first {kept.size:,} leaves are not those of the checkpoint that you kept: "
                "it was rewritten, or the store was rolled back"
            )

    def _add_withheld(self, node: bytes) -> None:
        if not self._one_tenant or len(node) != HASH_SIZE:
            raise Malformed(
                "the export withholds leaves of the ledger, which could hide runs and admin records: "
                "if it is one tenant's, give --one-tenant"
            )
        self._withheld += 1
        self._grow(node)

    def _add_leaf(self, data: bytes) -> None:
        index = self._frontier.size
        self._grow(leaf_hash(data))
        leaf = read_leaf(data)
        if leaf.kind is LeafKind.ADMIN:
            self._admin.expect(leaf.entry or b"", index)
            return
        expected = self._expected.setdefault(leaf.run, _Expected())
        if leaf.kind is LeafKind.REMOVAL:
            self._removals.see(leaf, index)
        elif leaf.entry is None:
            raise Malformed(f"leaf {index} names no entry")
        elif (expected.start if leaf.kind is LeafKind.START else expected.seal) not in (None, leaf.entry):
            self._changed.add(leaf.run)
        elif leaf.kind is LeafKind.START:
            expected.start = leaf.entry
        elif expected.seal is None:
            expected.seal, expected.place = leaf.entry, index

    def _check_bundle(self, chunks: Iterator[bytes]) -> None:
        if (observer := self._observer) is not None and not self._verdicts:
            observer.admin(self._admin.records(), not self._admin.faults(), self._withheld > 0)
        report = replay.verify_alone(chunks, self._trust, self._compare, observer.entry if observer else None)
        if observer is not None:
            if self._ended:
                runs = tuple(replace(run, ended=self._ended.get(run.run)) for run in report.runs)
                report = replace(report, runs=runs)
            observer.bundle(report, self._changed)
        self._verdicts[report.verdict.value] += 1
        if report.problem is not None:
            self._invalid.append(report.problem)

    def _compare(self, heading: Heading) -> None:
        run, first, last = heading.run, heading.first, heading.last
        self._runs += 1
        expected = self._expected.get(run, _Expected())
        expected.seen = True
        if self._times is not None:
            place = expected.place if expected.seal == digest(last) else None
            if times := self._times.of(last, place):
                self._ended[run] = times
        if heading.redacted:
            self._redacted.append(run)
        if expected.start not in (None, digest(first)) or expected.seal not in (None, digest(last)):
            self._changed.add(run)
        elif expected.seal is None and (expected.start is None or entries.decode(last).kind is Kind.SEAL):
            self._unanchored.append(run)
