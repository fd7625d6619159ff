"""What coordinators and background tasks need of their cell's lease session."""

from typing import Protocol

from cellmesh.coordinator.runs.remote_links import Remotes
from cellmesh.coordinator.runs.summaries import Summary
from cellmesh.journal.certificates import Identity


class CellSession(Protocol):
    """A cell's place in the mesh, for as long as one lease lasts."""

    @property
    def identity(self) -> Identity: ...

    @property
    def lease(self) -> int: ...

    @property
    def joined(self) -> int:
        """The revision at which the cell joined."""

    @property
    def remotes(self) -> Remotes: ...

    def holds(self) -> bool:
        """False once the lease may have ended, by the monotonic clock."""

    def fits(self, run: Summary) -> bool:
        """Whether this cell's certificate lets it coordinate the run."""

    def leads(self, job: str) -> bool:
        """Whether this is the serving cell that sees to a background job first. For a moment two may be."""

    def rank(self, run: Summary) -> int | None:
        """This cell's rank among those that may claim an unowned run. None if it is not one of them."""
