"""Redacting an ended run, with its children and the copies that reruns hold."""

from collections.abc import AsyncIterator

from msgspec import Struct

from cellmesh.coordinator.core import details
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.lifecycle import archive, attachments, erasure, retention_policy
from cellmesh.coordinator.runs import rerun_index, summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.executors.details import ChildDetail
from cellmesh.journal import entries
from cellmesh.journal.admin import Act
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import Choice, Selection, select
from cellmesh.journal.store.contract import Item


class Refused(Exception):
    """A run that would be changed has not ended or is under a legal hold, or a rerun has begun meanwhile."""


class Redaction(Struct, frozen=True):
    """All that is to go."""

    run: Summary
    selection: Selection
    attached: attachments.Erasure
    messages: list[Item]
    reruns: set[str] | None
    """Those that were followed. None if none was to be."""

    def __bool__(self) -> bool:
        return bool(self.selection.entries or any(self.beside.values()))

    @property
    def beside(self) -> dict[str, int]:
        """How many there are of each thing that goes with the payloads."""
        logs = sum(map(len, self.attached.logs.values()))
        return {"log": logs, "file": len(self.attached.files), "message": len(self.messages)}


async def plan(storage: Storage, run: Summary, choice: Choice, reruns: bool = True) -> Redaction:
    """Changes nothing. Raises `Refused`, or `Malformed` for a choice that names nothing."""
    await _check(storage, [run.id])
    above, steps = await _descent(storage, run)
    alike = []
    relatives = await rerun_index.relatives(storage.store, run.root or run.id) if reruns else []
    for top in relatives:
        if not top.status.final:
            raise Refused(
                f"the rerun {top.id} has not ended and still needs its copies of the payloads: "
                "wait, or cancel it"
            )
        level = [top.id]
        for step in steps:
            above += level
            level = [child for each in level async for at, child in _children(storage, each) if at == step]
        alike += level
    runs = [run.id, *alike]
    for each in runs:
        runs += [child async for _, child in _children(storage, each)]
    selection = await select(lambda: storage.pieces_of(runs + above), choice, set(alike), set(above))
    await _check(storage, [*runs[1:], *(each for each in above if each in selection.entries)])
    messages = [item async for item in erasure.sent_by(storage, set(runs))] if choice.everything else []
    followed = {top.id for top in relatives} if reruns else None
    return Redaction(run, selection, await attachments.chosen(storage, selection), messages, followed)


async def perform(storage: Storage, redaction: Redaction) -> None:
    """Safe to repeat with a new plan. The named run goes last, since a repeat traces copies from it."""
    run, selection = redaction.run, redaction.selection
    if redaction:  # First, since the erasing takes many commits.
        counts = {"payloads": sum(map(len, selection.entries.values()))}
        for detail, effects in admin_log.in_parts(selection.entries, counts, redaction.messages):
            record = admin_log.record(storage, Act.REDACT, run.id, detail, tenant=run.tenant, effects=effects)
            await storage.store.commit(record)
    for message in redaction.messages:
        await erasure.drop_message(storage, message)
    await attachments.erase(storage, redaction.attached)
    for member, seqs in reversed(selection.entries.items()):
        if seqs[0] == 0:
            await erasure.drop_labels(storage, member)
        await archive.rewrite(storage, member, selection.applied)
    await storage.store.mover.purge()
    if redaction.reruns is not None:  # From now on it cannot be rerun, but until now it could.
        for rerun in await rerun_index.relatives(storage.store, run.root or run.id):
            if rerun.id not in redaction.reruns:
                raise Refused(
                    f"the rerun {rerun.id} began meanwhile and keeps its copies: "
                    "repeat this once it has ended"
                )


async def _check(storage: Storage, runs: list[str]) -> None:
    await storage.marks.require_recovered()
    policy, _ = await retention_policy.stored(storage)
    for run in runs:
        if (found := await summaries.read(storage.store, run)) is None:
            continue
        if not found[0].status.final:
            raise Refused(f"the run {run} has not ended and still needs its payloads: wait, or cancel it")
        if name := await policy.hold_on(storage.store, found[0]):
            raise Refused(retention_policy.held(run, name))


async def _descent(storage: Storage, run: Summary) -> tuple[list[str], list[Path]]:
    """The runs above it from the topmost down, and the step by which each started the next."""
    line, steps = [run.id], list[Path]()
    while (piece := await storage.first_piece(line[0])) and (
        parent := details.read(entries.decode(piece.entries[0][0]), Origin).parent
    ):
        line.insert(0, parent.run)
        steps.insert(0, parent.path)
    return line[:-1], steps


async def _children(storage: Storage, run: str) -> AsyncIterator[tuple[Path, str]]:
    """Those on this mesh, each with the step that started it."""
    async for piece in storage.pieces(run):
        for data, _ in piece.entries:
            if (
                Kind.CHILD.encode() in data
                and (body := entries.decode(data)).kind is Kind.CHILD
                and (child := details.read(body, ChildDetail)).remote is None
            ):
                yield body.path, child.run
