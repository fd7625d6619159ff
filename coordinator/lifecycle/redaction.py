"""Redacting an ended run, with its children and the copies that its parents and reruns hold."""

from msgspec import Struct
from msgspec.structs import replace

from cellmesh.coordinator.ledger import admin_log
from cellmesh.coordinator.ledger.admin_log import Effects
from cellmesh.coordinator.lifecycle import attachments, copies, erasure, retention_policy
from cellmesh.coordinator.lifecycle.counterparts import Counterparts
from cellmesh.coordinator.lifecycle.tracing import Copies, Trace
from cellmesh.coordinator.runs import data_keys, keys, summaries
from cellmesh.coordinator.runs.rerun_index import Families
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.coordinator.runs.summaries import By, Summary
from cellmesh.journal.admin import Act
from cellmesh.journal.records import Kind
from cellmesh.journal.redaction import MAX_COPIED_VALUES, Choice, Selection, holding, select
from cellmesh.journal.store.contract import Delete, Item, Put

_INPUT = frozenset({Kind.INTENT, Kind.CHILD})
"""Of the entries of a step that starts a child, those that have the child's input."""
_NO_PARENTS = "; or leave the runs above with --no-parents"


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
    traces: list[tuple[Trace, Copies]]
    unsure: list[str]
    """The children in reruns that stay, since nothing tells whether they are about the same thing."""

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
    families = Families(storage.store)
    relatives = await families.relatives(run.root or run.id) if reruns else []
    for top in relatives:
        if not top.status.final:
            raise Refused(
                f"the rerun {top.id} has not ended and still needs its copies of the payloads: "
                "wait, or cancel it"
            )
    counterparts = Counterparts(storage, families if reruns else None)
    alike, unsure = await counterparts.of(run.id)
    *levels, _ = await counterparts.lineage(alike)
    runs, above = list(alike), [each for level in levels for each in level]
    for each in runs:
        runs += [child async for _, child in copies.children(storage, each)]
    selection = await select(lambda: storage.pieces_of(runs + above), choice, set(alike[1:]), set(above))
    attached = [await attachments.chosen(storage, selection)]
    traces = []
    if parents and above and choice.everything:
        traces = await _trace(storage, alike, set(runs), families if reruns else None)
        for _, found in traces:  # A repeat traces copies from the parent, so it goes last.
            attached.append(found.attached)
            selection = replace(selection, entries=_joined(found.selection, selection))
    elif parents and above:
        upper = await _copies_above(storage, alike, choice, selection, levels)
        await _check(storage, upper.runs, _NO_PARENTS)
        attached.append(await attachments.chosen(storage, upper))
        selection = replace(selection, entries=_joined(selection, upper))
    await _check(storage, [*runs[1:], *(each for each in above if each in selection.entries)])
    messages = [item async for item in erasure.sent_by(storage, set(runs))] if choice.everything else []
    followed = {top.id for top in relatives} if reruns else None
    left = {*unsure, *(each for trace, _ in traces for each in trace.unsure)}
    unsure = await counterparts.with_payloads(left.difference(*(trace.runs for trace, _ in traces)))
    return Redaction(run, selection, attached, messages, followed, traces, unsure)


async def perform(storage: Storage, redaction: Redaction) -> bool:
    """Safe to repeat with a new plan. False if the store's history is left to its operator."""
    run, selection, unfinished = redaction.run, redaction.selection, keys.REDACTING + redaction.run.id
    unlisted = list({each for trace, found in redaction.traces for each in await trace.unlisted(found)})
    if redaction or unlisted:  # First, since the erasing takes many commits.
        counts = {"payloads": sum(map(len, selection.entries.values()))}
        for detail, effects in admin_log.in_parts(
            selection.entries, counts, redaction.messages, Effects(unlisted=unlisted)
        ):
            record = admin_log.record(storage, Act.REDACT, run.id, detail, tenant=run.tenant, effects=effects)
            await storage.store.commit([*record, Put(unfinished, b"")])
    for message in redaction.messages:
        await erasure.drop_message(storage, message)
    for _, found in redaction.traces:
        await found.drop_labels(storage, unlisted)
    for member, seqs in selection.entries.items():
        if seqs[0] == 0:
            await erasure.drop_labels(storage, member)
    is_forgotten = True
    if redaction or await storage.store.get(unfinished):
        await erasure.redact(storage, selection, *redaction.attached)
        await _note_traced(storage, redaction)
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


async def _note_traced(storage: Storage, redaction: Redaction) -> None:
    """So that an erasure from the same batch, also after a restore, need not trace from what has gone."""
    run, noted = redaction.run, {}
    for trace, found in redaction.traces:
        if not await trace.missed_rerun():
            whole = {each: seqs for each, seqs in redaction.selection.entries.items() if each in trace.theirs}
            for member, seqs in {**found.traced, **whole}.items():
                noted[member] = await erasure.note_traced_entries(storage, member, seqs)
    for detail, effects in (
        admin_log.in_parts((), {"traced": True}, (), Effects(traced=noted)) if noted else ()
    ):
        await storage.store.commit(
            admin_log.record(storage, Act.REDACT, run.id, detail, tenant=run.tenant, effects=effects)
        )


async def _trace(
    storage: Storage, children: list[str], whole: set[str], families: Families | None
) -> list[tuple[Trace, Copies]]:
    """What the runs above lose with these children, as if they were a customer's."""
    sources = [found[0] for child in children if (found := await summaries.read(storage.store, child))]
    labels = await data_keys.labels(storage.store, storage.keyring, sources[0])
    by = By.CORRELATION if labels.correlation else By.LABEL if labels.label else None
    traces = [Trace(storage, by, whole, each.parent, {each.id: each}) for each in sources if each.parent]
    for trace in traces:
        await trace.locate(families, lambda run: _check(storage, [run], _NO_PARENTS))
    changing = whole.union(*(trace.runs for trace in traces))
    chosen = [(trace, await trace.copies(changing)) for trace in traces]
    if any(each.is_everything for _, each in chosen):
        raise Refused(
            f"its part of the run {sources[0].parent} has over {MAX_COPIED_VALUES:,} values, too many to "
            f"trace, or has lost a payload to trace from: redact the topmost run instead{_NO_PARENTS}"
        )
    return chosen


async def _copies_above(
    storage: Storage, alike: list[str], choice: Choice, chosen: Selection, levels: list[list[str]]
) -> Selection:
    """Of a part of a child. Its first and last entries are in the step that started it too."""
    last = max([piece.seqs.stop - 1 async for piece in storage.pieces(alike[0])], default=0)
    lines = [await copies.descent(storage, run) for run in alike]
    steps, found = {(above[-1], path[-1]) for above, path in lines if above}, dict[str, list[int]]()
    async for piece in storage.pieces_of(each for level in reversed(levels) for each in level):
        own = [body for body, payload in piece.bodies() if payload and (piece.run, body.path) in steps]
        ends = [body.seq for body in own if (0 if body.kind in _INPUT else last) in choice.entries]
        if seqs := holding(piece, chosen.needles) + ends:
            found.setdefault(piece.run, []).extend(seqs)
    return Selection(list(found), found, [], chosen.needles)


def _joined(first: Selection, second: Selection) -> dict[str, list[int]]:
    one, other = first.entries, second.entries
    return {run: sorted({*one.get(run, ()), *other.get(run, ())}) for run in one | other}


async def _check(storage: Storage, runs: list[str], advice: str = "") -> bool:
    """True, or it raises `Refused`."""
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
    return True
