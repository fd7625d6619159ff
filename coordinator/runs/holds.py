"""Runs that are held as a whole: after a restore, or because no cell could load them."""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from cellmesh.coordinator.core.origin import Status
from cellmesh.coordinator.runs import keys, mail, summaries
from cellmesh.coordinator.runs.marks import RESTORED
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Delete, Modified, Store, Write, scan


async def held(store: Store, run: str) -> tuple[Summary, int] | None:
    """As `summaries.read`, but None unless the run is held as a whole."""
    found = await summaries.read(store, run)
    return found if found is not None and found[0].hold else None


async def hold(store: Store, found: tuple[Summary, int] | None, *unchanged: Modified) -> bool:
    """After a restore. False if the run has ended, or a condition has failed."""
    while found is not None and not (summary := found[0]).status.final:
        run = summary.id
        writes = summaries.writes(summary, replace(summary, status=Status.HELD, hold=RESTORED))
        writes += [Delete(keys.owner(run)), Delete(keys.live(run))]
        as_read = Modified(keys.summary(run), found[1])
        if summary.hold == RESTORED or await store.commit(writes, [*unchanged, as_read]):
            return True
        if not await store.commit((), unchanged):
            break
        found = await summaries.read(store, run)
    return False


async def release(
    store: Store, runs: Collection[str] | None, record: Callable[[Summary], list[Write]]
) -> list[str]:
    """Free these runs and those below them that a restore holds, or with None all that it holds.

    `record` gives the admin record for each. The named runs go last, so a repeat finishes what was cut short.
    """
    parents: dict[str, str | None] = {}

    async def is_below(run: str | None) -> bool:
        while run is not None and run not in (runs or ()):
            if run not in parents:
                parents[run] = found[0].parent if (found := await summaries.read(store, run)) else None
            run = parents[run]
        return run is not None

    chosen = []
    async for item in scan(store, summaries.HELD):
        run = item.key.removeprefix(summaries.HELD)
        if run not in (runs or ()) and (found := await held(store, run)) and found[0].hold == RESTORED:
            parents[run] = found[0].parent
            if runs is None or await is_below(run):
                chosen.append(run)
    chosen += runs or ()
    for run in chosen:
        while found := await held(store, run):  # A cell may move it along its queue meanwhile.
            summary, revision = found
            writes = summaries.writes(summary, replace(summary, status=summary.status_when_free, hold=None))
            writes += [*record(summary), mail.call(run)]
            if await store.commit(writes, [Modified(keys.summary(run), revision)]):
                break
    return sorted(chosen)
