"""What an attempt and the place where it runs ask of each other. All of it happens on the cell's loop."""

from typing import Protocol

from cellmesh.cell.worker.protocol import Facts
from cellmesh.coordinator.driver.ports import Job
from cellmesh.dsl.code import Code
from cellmesh.executors.ports import Note


class Caller(Protocol):
    """An attempt. Its execution ends with one `returned`, `crashed` or `unstarted`, once none of it runs."""

    job: Job
    seconds: float
    """How long the call took. Its execution sets this before `returned`."""

    def facts(self) -> Facts: ...

    def may_begin(self) -> bool: ...

    def runs(self, code: Code) -> str | None:
        """It is about to be given to this code, unless that gives an error: its node requires other."""

    def began(self) -> None: ...

    def noted(self, note: Note) -> None: ...

    def unaware(self) -> None:
        """It was asked to stop, and is not likely to notice."""

    def lingers(self, outcome: object) -> None:
        """The skill has ended badly, and something that it started still runs."""

    def returned(self, outcome: object) -> None:
        """With JSON, a `Failure` or `Unbegun`."""

    def crashed(self, error: str | None) -> None:
        """Its worker process has ended. None: because the cell's lease ran out."""

    def unstarted(self, error: str) -> None:
        """The skill was not called, since its code could not be loaded or is not what its node requires."""


class Execution(Protocol):
    def stop(self) -> object:
        """Ask it to end."""

    def kill(self) -> bool:
        """End it by force, as soon as no other attempt is harmed by that. False if that cannot be done."""
