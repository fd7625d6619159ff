"""Finding out from a run's journal that nobody will ask for an attempt's receipt."""

from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import keys, summaries
from cellmesh.journal import entries
from cellmesh.journal.encoding import digest
from cellmesh.journal.segments import unpack
from cellmesh.journal.store.contract import Store

FIRST_SEGMENTS = 16
GROWTH = 4
"""etcd reads all of a range to give its end, so pages of one size would cost the journal's length squared."""


async def has_moved_on(store: Store, job: Job) -> bool:
    """Whether the attempt's end is journalled. It reads back as far as the intent, and opens no payload."""
    found = await summaries.read(store, job.run)
    if found is None or found[0].status.final:
        return True
    after, limit = None, FIRST_SEGMENTS
    while True:
        page = await store.range(keys.journal(job.run), after=after, limit=limit, reverse=True)
        for item in page.items:
            for data, _ in reversed(unpack(item.value).entries):
                if digest(data) == job.intent:
                    return False
                body = entries.decode(data)
                if body.kind in entries.ENDS_ATTEMPT and (body.path, body.attempt) == (job.path, job.attempt):
                    return True
        if not page.more:
            return False
        after, limit = page.items[-1].key, GROWTH * len(page.items)
