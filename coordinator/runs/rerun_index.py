"""The reruns of a run. `summaries.writes` adds each to the index in the commit that makes it.

A run, its reruns and theirs are a family. Every member but the latest has an entry that leads to a later one.
"""

from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Condition, Put, Store, Untouched

MAX_LISTED = 100
_RELATIVE = b"relative"
"""The value of an entry for a later member of the family that is no rerun of this run."""


async def reruns_of(store: Store, run: Summary) -> list[str]:
    """Oldest first. One that retention has deleted stays listed, since its effects have happened."""
    page = await store.range(keys.reruns(run.id), limit=MAX_LISTED + 1)
    return [item.key.rpartition("/")[2] for item in page.items if item.value != _RELATIVE][:MAX_LISTED]


async def latest(store: Store, run: Summary) -> str:
    """Of the run's family."""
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
