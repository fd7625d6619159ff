"""The reruns of a run. `summaries.writes` adds each to the index in the commit that makes it.

A run, its reruns and theirs are a family. Every member but the latest has an entry that leads to a later one.
"""

import asyncio
from collections import defaultdict

from cellmesh.coordinator.runs import keys, summaries
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.store.contract import Condition, Put, Store, Untouched, scan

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


class Families:
    """It walks each family once, and so misses a rerun that begins later."""

    def __init__(self, store: Store) -> None:
        self._store, self._walking = store, asyncio.Lock()
        self._by_member: dict[str, list[Summary]] = {}
        self._links: dict[str, list[str]] | None = None

    async def relatives(self, top: str) -> list[Summary]:
        """The other runs of its family that the mesh still has, earlier ones too, oldest first."""
        async with self._walking:
            if top not in self._by_member:
                await self._walk(top)
        return [each for each in self._by_member[top] if each.id != top]

    async def _walk(self, top: str) -> None:
        family, found = [top], []
        for run in family:
            if stored := await summaries.read(self._store, run):
                found.append(stored[0])
                later = [item.key.rpartition("/")[2] async for item in scan(self._store, keys.reruns(run))]
                related = [stored[0].rerun_of, stored[0].first_run, *later]
            else:  # Retention has deleted it, and its part of the index.
                self._links = await _links(self._store) if self._links is None else self._links
                related = [each for member in family for each in self._links[member]]
            family += [each for each in dict.fromkeys(related) if each and each not in family]
        self._by_member |= dict.fromkeys(family, sorted(found, key=lambda each: each.id))


async def _links(store: Store) -> dict[str, list[str]]:
    """By run, those that name it as their rerun or as an earlier run. It reads every run's summary."""
    links = defaultdict(list)
    async for item in scan(store, keys.RERUNS):
        _, earlier, later = item.key.split("/")
        links[later].append(earlier)
    async for item in scan(store, keys.RUNS):
        if b'"rerun_of"' in item.value and (run := summaries.decode(item.value)).parent is None:
            for earlier in filter(None, (run.rerun_of, run.first_run)):
                links[earlier].append(run.id)
    return links
