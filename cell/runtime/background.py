"""The background jobs that a serving cell runs for as long as it holds its lease."""

from functools import partial

from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import blobs_place, ledger_identity
from cellmesh.cell.home.folder import Home
from cellmesh.cell.remotes.notice_sender import keep_delivering
from cellmesh.cell.runtime.lease_session import BackgroundTask
from cellmesh.cell.service.identity import credentials
from cellmesh.cell.service.schedules.scheduler import keep_scheduling
from cellmesh.coordinator.ledger import attesting, changes, sequencer
from cellmesh.coordinator.lifecycle import admin_copies, archive, cold_records, outsiders, retention


def background_tasks(home: Home, config: Config) -> list[BackgroundTask]:
    """Each is cancelled when the lease ends and begun again under the next, or after it raises."""
    chosen: list[BackgroundTask] = [archive.keep_archiving, retention.keep_sweeping]
    chosen += [cold_records.keep_moving, keep_scheduling]
    chosen.append(partial(outsiders.keep_reporting, place=blobs_place(home, config)))
    chosen.append(partial(keep_delivering, settings=config.remotes))
    chosen += [credentials.keep_sweeping, changes.keep_following, admin_copies.keep_copying]
    if (key := ledger_identity(home)) is not None:
        chosen.append(partial(sequencer.keep_sequencing, identity=key))
    if config.ledger:
        chosen.append(partial(attesting.keep_attesting, settings=config.ledger))
    return chosen
