"""The background jobs that a serving cell runs for as long as it holds its lease."""

from cellmesh.cell.config import Config
from cellmesh.cell.home import Home
from cellmesh.cell.tenure import Duty


def duties(home: Home, config: Config) -> list[Duty]:
    """Each is cancelled when the lease ends and begun again under the next, or after it raises."""
    return []
