"""What became of an approval. A run's state forgets one that has closed, so this reads the journal."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import msgspec

from cellmesh.cell.client.views import ApprovalStatus, CastVote
from cellmesh.cell.service.identity.proofs import Proven
from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.details import TimerDetail, TimerKind
from cellmesh.coordinator.core.substitutes import around
from cellmesh.coordinator.runs.posting import ProjectedRun
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import ApprovalWait, VoteDetail
from cellmesh.executors.human_approval import REJECTED, ROLE, Remarks
from cellmesh.journal import private_details
from cellmesh.journal.pieces import Journal, recut
from cellmesh.journal.records import Kind, Path, Record

_WITH_PAYLOAD = (Kind.WAITING, Kind.VOTE)
_ENDINGS = (Kind.COMPLETED, Kind.FAILED, Kind.SKIPPED, Kind.WAITING)
_READ = (*_WITH_PAYLOAD, *_ENDINGS, Kind.TIMER, Kind.CANCEL, Kind.SEAL)


@dataclass(slots=True)
class Asked:
    """One approval, open or closed."""

    path: Path
    attempt: int
    detail: ApprovalWait
    texts: Json
    """What it shows. None once that is redacted."""
    votes: list[CastVote] = field(default_factory=list)
    status: ApprovalStatus = ApprovalStatus.OPEN
    ended: int | None = None
    why: str | None = None
    deadline: int | None = None
    """These two come from the run's state, and so only while it is open."""

    def ending(self) -> str:
        """For an error message, and so without anybody's comment."""
        voter = self.votes[-1].voter if self.votes else ""
        return {
            ApprovalStatus.APPROVED: f"{voter} gave its last approval",
            ApprovalStatus.REJECTED: f"{voter} rejected it",
            ApprovalStatus.TIMED_OUT: "it has timed out",
            ApprovalStatus.CANCELLED: "the run was cancelled",
        }.get(self.status, "the run no longer asks for it")


def asks(detail: ApprovalWait, person: Proven) -> bool:
    named = person.name in detail.approvers and not person.name.startswith(ROLE)
    return named or any(ROLE + role in detail.approvers for role in person.roles)


async def latest(
    storage: Storage, run: str, projected: ProjectedRun | None, fits: Callable[[Asked], bool]
) -> Asked | None:
    """The last approval that fits. With `projected`, what waits in the mailbox counts too."""
    found: Asked | None = None
    async for record in _records(storage, run, projected):
        if found and found.status is ApprovalStatus.OPEN and (status := _follow(found, record)):
            found.status, found.ended = status, record.time
        if record.kind is Kind.WAITING and (record.detail or {}).get("for") == "vote":
            detail, texts = details.read(record, ApprovalWait), decode(record.payload or b"null")
            if fits(asked := Asked(record.path, record.attempt, detail, texts)):
                found = asked
    return found


def _follow(asked: Asked, record: Record) -> ApprovalStatus | None:
    """Take the record's vote, if it is one. Gives the status with which it closes the approval."""
    is_own, is_around = record.path == asked.path, record.path in ((), *around(asked.path))
    if record.kind is Kind.VOTE and is_own:
        remarks = msgspec.convert(decode(record.payload or b"{}"), Remarks)
        voter = details.read(record, VoteDetail).voter
        asked.votes.append(CastVote(voter, record.outcome or "", remarks.comment))
        if record.outcome == REJECTED:
            return ApprovalStatus.REJECTED
        return ApprovalStatus.APPROVED if len(asked.votes) >= asked.detail.quorum else None
    if record.kind is Kind.TIMER and is_around:
        is_timeout = details.read(record, TimerDetail).kind is TimerKind.TIMEOUT
        return ApprovalStatus.TIMED_OUT if is_timeout else None
    if record.kind is Kind.CANCEL:
        return ApprovalStatus.CANCELLED
    if record.kind is Kind.SEAL or (record.kind in _ENDINGS and is_own):
        return ApprovalStatus.WITHDRAWN
    return None


async def _records(storage: Storage, run: str, projected: ProjectedRun | None) -> AsyncIterator[Record]:
    async for piece in recut(storage.pieces(run)):
        for seq, record in await asyncio.to_thread(_of_piece, piece):
            if projected is None or seq <= projected.head.seq:
                yield record
    for record in () if projected is None else projected.run.take_records():
        yield record


def _of_piece(piece: Journal) -> list[tuple[int, Record]]:
    found = []
    for body, salted in piece.bodies():
        if body.kind in _READ:
            detail, payload = body.detail, None
            if salted is not None and body.kind in _WITH_PAYLOAD:
                detail, payload = private_details.split(body.kind, detail, salted)
            record = Record(
                body.kind, body.time, body.path, body.attempt, body.outcome, None, detail, payload
            )
            found.append((body.seq, record))
    return found
