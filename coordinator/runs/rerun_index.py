"""The reruns of a run. `summaries.writes` adds each to the index in the commit that makes it.

A run, its reruns and theirs are a family. Every member but the latest has an entry that leads to a later one.
"""

from collections import defaultdict
from itertools import pairwise

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Condition, Modified, Put, Store, Untouched, scan

MAX_LISTED = 100
_RELATIVE = b"relative"
"""The value of an entry for a later member of the family that is no rerun of this run."""


async def reruns_of(store: Store, run: Summary) -> list[str]:
    """Oldest first. One that retention has deleted stays listed, since its effects have happened."""
    await _index_format_1(store, run)
    page = await store.range(keys.reruns(run.id), limit=MAX_LISTED + 1)
    return [item.key.rpartition("/")[2] for item in page.items if item.value != _RELATIVE][:MAX_LISTED]


async def latest(store: Store, run: Summary) -> str:
    """Of the run's family."""
    await _index_format_1(store, run)
    last = run.id
    while found := (await store.range(keys.reruns(last), limit=1, reverse=True)).items:
        last = found[0].key.rpartition("/")[2]
    return last


async def supersede(store: Store, last: str, new: Summary) -> list[Put]:
    """For the commit that makes a rerun, after which `last` is no longer the latest of its family."""
    if last in (new.rerun_of, new.id) or await store.get(keys.summary(last)) is None:
        return []
    return [Put(keys.reruns(last) + new.id, _RELATIVE)]


def never_rerun(run: str) -> Condition:
    return Untouched(keys.reruns(run), 0)


async def _index_format_1(store: Store, asked: Summary) -> None:
    """Once for a store: a rerun of format 1 is known only by its own summary."""
    if asked.format > 1 or await store.get(keys.RERUNS_INDEXED) is not None:
        return
    first: dict[str, str] = {}
    families: dict[str, list[Summary]] = defaultdict(list)
    async for item in scan(store, keys.RUNS):
        if b'"rerun_of"' not in item.value:
            continue
        rerun = summaries.decode(item.value)
        if rerun.rerun_of is None or rerun.parent is not None:
            continue
        first[rerun.id] = first.get(rerun.rerun_of, rerun.rerun_of)
        families[first[rerun.id]].append(rerun)
        while old := await store.get(keys.summary(rerun.rerun_of)):
            entry = Put(keys.reruns(rerun.rerun_of) + rerun.id, b"")
            if await store.commit([entry], [Modified(old.key, old.modified)]):
                break
    for members in families.values():
        for earlier, later in pairwise(members):
            if link := await supersede(store, earlier.id, later):
                await store.commit(link)
    await store.commit([Put(keys.RERUNS_INDEXED, b"")])
