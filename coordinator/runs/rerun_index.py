"""The reruns of a run. `summaries.writes` adds each to the index in the commit that makes it."""

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Condition, Modified, Put, Store, Untouched, scan

MAX_LISTED = 100


async def reruns_of(store: Store, run: Summary) -> list[str]:
    """Oldest first. One that retention has deleted stays listed, since its effects have happened."""
    if run.format == 1 and await store.get(keys.RERUNS_INDEXED) is None:
        await _index_format_1(store)
    page = await store.range(keys.reruns(run.id), limit=MAX_LISTED)
    return [item.key.rpartition("/")[2] for item in page.items]


def never_rerun(run: str) -> Condition:
    return Untouched(keys.reruns(run), 0)


async def _index_format_1(store: Store) -> None:
    """Once for a store: a rerun of format 1 is known only by its own summary."""
    async for item in scan(store, keys.RUNS):
        if b'"rerun_of"' not in item.value:
            continue
        rerun = summaries.decode(item.value)
        while rerun.rerun_of and not rerun.parent and (old := await store.get(keys.summary(rerun.rerun_of))):
            entry = Put(keys.reruns(rerun.rerun_of) + rerun.id, b"")
            if await store.commit([entry], [Modified(old.key, old.modified)]):
                break
    await store.commit([Put(keys.RERUNS_INDEXED, b"")])
