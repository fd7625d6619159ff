"""What the driver needs from its cell."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct

from cellmesh.coordinator.core.requests import Placed, Supervision
from cellmesh.executors.machine import Effect
from cellmesh.journal.records import Path, Record
from cellmesh.placement.ladder import Requirements


class Job(Struct, frozen=True, gc=False):
    """An attempt whose `executing` entry is durable."""

    run: str
    fence: int
    """The revision at which the sender's owner key was created."""
    intent: bytes
    """The hash of the intent entry, which names the attempt across coordinators."""
    path: Path
    attempt: int
    effect: Effect
    arguments: bytes
    need: Requirements
    tenant: str
    workflow: str
    deadline: int | None = None
    """In a format 1 run, when its coordinator times the attempt out, by that one's clock."""
    supervision: Supervision = Supervision()
    root: str | None = None
    """The topmost run above a child."""
    constant: bool = False
    """The node's `input` holds no expression."""
    traceparent: str | None = None
    inherited_key: str | None = None
    """Its effect key, where that comes from a parent or a run that is rerun, and not from `run`."""


class Claimant(Struct, frozen=True, gc=False):
    """The attempt that a reservation is for."""

    party: tuple[str, str]
    """Its tenant and its topmost run, whose share of the slots it uses."""
    run: str
    path: Path
    attempt: int
    effect: Effect


class Assignment(Struct, frozen=True, gc=False):
    """The ladder's choice, as the `executing` entry records it."""

    cell: str
    lease: int
    detail: dict[str, Any]
    objects: tuple[bytes, ...] = ()


class Reservation(Protocol):
    """An attempt's claim on a slot."""

    @property
    def assignment(self) -> Assignment | None:
        """None while it waits for one."""

    @property
    def stranded(self) -> bool:
        """No live cell is eligible."""

    def start(self, job: Job, report: Callable[[Record], None]) -> None:
        """Run the job, or join it if its cell has it already. `report` gets its closing record, once."""

    def stop(self) -> None:
        """Ask the job to stop, or not to begin if `start` is still to come. Its report still follows."""

    def release(self) -> None:
        """The attempt's end is journalled: stop what is left of it and forget it."""

    def detach(self) -> None:
        """Lose interest, but leave a started job and its receipt for the next coordinator."""


class Dispatch(Protocol):
    def reserve(self, need: Requirements, step: Claimant, changed: Callable[[], None]) -> Reservation:
        """`changed` is called when the reservation later gets its slot, or is stranded or ceases to be."""

    def attach(self, placed: Placed, step: Claimant) -> Reservation:
        """For an attempt that an earlier coordinator placed. If that cell is gone it reports a loss."""
