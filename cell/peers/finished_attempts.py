"""Finding out from a run's journal that nobody will ask for an attempt's receipt."""

from cellmesh.coordinator.driver.ports import Job
from cellmesh.coordinator.runs import summaries
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal import entries
from cellmesh.journal.encoding import digest


async def has_moved_on(storage: Storage, job: Job) -> bool:
    """Whether the attempt's end is journalled. It reads back as far as the intent, and opens no payload."""
    found = await summaries.read(storage.store, job.run)
    if found is None or found[0].status.final:
        return True
    async for segment in storage.segments.backward(job.run):
        for data, _ in reversed(segment.entries):
            if digest(data) == job.intent:
                return False
            body = entries.decode(data)
            if body.kind in entries.ENDS_ATTEMPT and (body.path, body.attempt) == (job.path, job.attempt):
                return True
    return False
