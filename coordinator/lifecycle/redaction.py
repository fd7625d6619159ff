"""Redacting an ended run, with its children and the copies that its parents and reruns hold."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.lifecycle import attachments, copies, erasure, retention_policy
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.admin import Act
from cellmesh.journal.records import Kind, Path
from cellmesh.journal.redaction import MAX_COPIED_VALUES, Choice, Selection, TooManyValues, select
from cellmesh.journal.store.contract import Delete, Item, Put

_INPUT = frozenset({Kind.INTENT, Kind.CHILD})
"""Of the entries of a step that starts a child, those that have the child's input."""


class Refused(Exception):
    """A run that would be changed has not ended or is under a legal hold, or a rerun has begun meanwhile."""


class Redaction(Struct, frozen=True):
    """All that is to go."""

    run: Summary
    selection: Selection
    attached: list[attachments.Erasure]
    """Those of the runs above are apart, since they keep a file whose payload stays there."""
    messages: list[Item]
    reruns: set[str] | None
    """Those that were followed. None if none was to be."""

    def __bool__(self) -> bool:
        return bool(self.selection.entries or any(self.beside.values()))

    @property
    def beside(self) -> dict[str, int]:
        """How many there are of each thing that goes with the payloads."""
        logs = sum(len(ids) for each in self.attached for ids in each.logs.values())
        files = {file for each in self.attached for file in each.files}
        return {"log": logs, "file": len(files), "message": len(self.messages)}


async def plan(
    storage: Storage, run: Summary, choice: Choice, reruns: bool = True, parents: bool = True
) -> Redaction:
    """Changes nothing. Raises `Refused`, or `Malformed` for a choice that names nothing."""
    await _check(storage, [run.id])
    above, steps = await copies.descent(storage, run.id)
    alike, starters = [], above[-1:]
    relatives = await Families(storage.store).relatives(run.root or run.id) if reruns else []
    for top in relatives:
        if not top.status.final:
            raise Refused(
                f"the rerun {top.id} has not ended and still needs its copies of the payloads: "
                "wait, or cancel it"
            )
        level, last = [top.id], []
        for step in steps:
            above += (last := level)
            level = [
                child for each in level async for at, child in copies.children(storage, each) if at == step
            ]
        alike += level
        starters += last
    runs = [run.id, *alike]
    for each in runs:
        runs += [child async for _, child in copies.children(storage, each)]
    selection = await select(lambda: storage.pieces_of(runs + above), choice, set(alike), set(above))
    attached = [await attachments.chosen(storage, selection)]
    if parents and above:
        upper = await _copies_above(storage, run, choice, selection, starters, above, steps[-1])
        await _check(storage, list(upper.entries), "; or leave the runs above with --no-parents")
        attached.append(await attachments.chosen(storage, upper))
        selection = copies.joined(selection, upper)
    await _check(storage, [*runs[1:], *(each for each in above if each in selection.entries)])
    messages = [item async for item in erasure.sent_by(storage, set(runs))] if choice.everything else []
    followed = {top.id for top in relatives} if reruns else None
    return Redaction(run, selection, attached, messages, followed)


async def perform(storage: Storage, redaction: Redaction) -> bool:
    """Safe to repeat with a new plan. False if the store's history is left to its operator."""
    run, selection, unfinished = redaction.run, redaction.selection, keys.REDACTING + redaction.run.id
    if redaction:  # First, since the erasing takes many commits.
        counts = {"payloads": sum(map(len, selection.entries.values()))}
        for detail, effects in admin_log.in_parts(selection.entries, counts, redaction.messages):
            record = admin_log.record(storage, Act.REDACT, run.id, detail, tenant=run.tenant, effects=effects)
            await storage.store.commit([*record, Put(unfinished, b"")])
    for message in redaction.messages:
        await erasure.drop_message(storage, message)
    for member, seqs in selection.entries.items():
        if seqs[0] == 0:
            await erasure.drop_labels(storage, member)
    is_forgotten = True
    if redaction or await storage.store.get(unfinished):
        await erasure.redact(storage, selection, *redaction.attached)
        is_forgotten = await storage.store.forget_history()
        await storage.store.commit([Delete(unfinished)])
    if redaction.reruns is not None:  # From now on it cannot be rerun, but until now it could.
        for rerun in await Families(storage.store).relatives(run.root or run.id):
            if rerun.id not in redaction.reruns:
                raise Refused(
                    f"the rerun {rerun.id} began meanwhile and keeps its copies: "
                    "repeat this once it has ended"
                )
    return is_forgotten


async def _copies_above(
    storage: Storage,
    run: Summary,
    choice: Choice,
    chosen: Selection,
    starters: list[str],
    above: list[str],
    step: Path,
) -> Selection:
    """What the runs above a child repeat of it. Each of `starters` began it, or its like, at `step`."""
    found = Selection([], {}, [], chosen.needles)
    last = max([piece.seqs.stop - 1 async for piece in storage.pieces(run.id)], default=0)
    takes_input, takes_result = (choice.everything or seq in choice.entries for seq in (0, last))
    needles = chosen.needles
    for starter in starters:
        gone_by_seq = {
            body.seq: payload is None
            async for piece in storage.pieces(starter)
            for body, payload in piece.bodies()
            if body.path == step
            and body.payload_hash
            and (takes_input if body.kind in _INPUT else takes_result)
        }
        if gone_by_seq:
            runs = [starter, *(each for each in above if each != starter)]
            try:
                traced = await select(partial(storage.pieces_of, runs), Choice(entries=list(gone_by_seq)))
                if choice.everything and any(gone_by_seq.values()):
                    for child in [
                        child async for at, child in copies.children(storage, starter) if at == step
                    ]:
                        needles |= await copies.values(storage, child, copies.OF_A_CHILD)
            except TooManyValues:
                raise Refused(
                    f"its input and result have over {MAX_COPIED_VALUES:,} values, too many to trace in its "
                    f"parent {starter}: redact the topmost run instead, "
                    "or leave the runs above with --no-parents"
                ) from None
            found = copies.joined(found, traced)
    found = await copies.widened(storage, found, above, needles)
    # A repeat traces copies from the starters, so they go after the others.
    runs = sorted(found.entries, key=lambda each: each not in starters)
    return replace(found, runs=runs, entries={each: found.entries[each] for each in runs})


async def _check(storage: Storage, runs: list[str], advice: str = "") -> None:
    await storage.require_all_runs()
    policy, _ = await retention_policy.stored(storage)
    for run in runs:
        if (found := await summaries.read(storage.store, run)) is None:
            continue
        if not found[0].status.final:
            raise Refused(
                f"the run {run} has not ended and still needs its payloads: wait, or cancel it{advice}"
            )
        if name := await policy.hold_on(storage.store, found[0]):
            raise Refused(retention_policy.held(run, name) + advice)
