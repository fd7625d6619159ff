"""The background jobs that a serving cell runs for as long as it holds its lease."""

from functools import partial

from cellmesh.cell.config import Config
from cellmesh.cell.connect import ledger_identity
from cellmesh.cell.home import Home
from cellmesh.cell.remotes.courier import keep_delivering
from cellmesh.cell.service import passes
from cellmesh.cell.service.scheduler import keep_scheduling
from cellmesh.cell.tenure import Duty
from cellmesh.coordinator.driver import archive, retention, sequencer


def duties(home: Home, config: Config) -> list[Duty]:
    """Each is cancelled when the lease ends and begun again under the next, or after it raises."""
    chosen: list[Duty] = [archive.keep_archiving, retention.keep_sweeping]
    chosen.append(keep_scheduling)
    chosen.append(partial(keep_delivering, settings=config.remotes))
    chosen.append(passes.keep_sweeping)
    if (key := ledger_identity(home)) is not None:
        chosen.append(partial(sequencer.keep_sequencing, identity=key))
    return chosen
