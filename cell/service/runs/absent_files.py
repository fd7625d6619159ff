"""Telling why a run's steps on the built-in database or bucket cannot start."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from cellmesh.cell.client.views import Step
from cellmesh.cell.home import service_folder
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.run import Run
from cellmesh.journal.store.contract import Store


async def with_absent_files(
    store: Store, run: Run, offers: Collection[str], live: Sequence[Member], steps: list[Step]
) -> list[Step]:
    """A run's state does not keep the cause of a backoff, so this is added to each one."""
    users = [member for member in live if member.folders.keys() & offers]
    backing_off = {step.path for step in steps if run.timer(step.path, TimerKind.BACKOFF)}
    if not (users and backing_off):
        return steps
    if (claim := service_folder.decode(await store.get(service_folder.CLAIM))) is None:
        return steps
    serving = [member for member in users if member.url is not None]
    absent = serving and not any(claim.folder in member.folders.values() for member in serving)
    if not (claim.rivals or absent):
        return steps
    cause = claim.obstacle
    return [replace(step, why=f"{step.why}; {cause}") if step.path in backing_off else step for step in steps]
