"""The steps that an ended run tried and did not finish, whose effect keys a rerun goes on with."""

from collections.abc import Iterable

from msgspec.structs import replace

from cellmesh.coordinator.core.substitutes import Unfinished
from cellmesh.executors.machine import Fault
from cellmesh.journal.records import Path

_NOT_CALLED = (Fault.UNSTARTED, Fault.STOPPED)


class UnfinishedSteps:
    """Paths here go through children. Each step has the time of its attempt, by the survey's clock."""

    def __init__(self) -> None:
        self._steps: dict[Path, tuple[int, Unfinished]] = {}
        self._under_way: dict[Path, tuple[int, Unfinished]] = {}

    def inherit(self, given: Iterable[Unfinished]) -> None:
        self._steps |= {each.path: (0, each) for each in given}

    def began(self, when: int, step: Unfinished) -> None:
        self._under_way[step.path] = when, step

    def failed(self, path: Path, fault: Fault | None, undone: int) -> None:
        """`undone` is when the step was last compensated. No failure clears up an earlier unknown outcome."""
        if (attempt := self._under_way.pop(path, None)) is None or fault in _NOT_CALLED:
            return
        earlier = self._steps.get(path)
        if fault not in (Fault.TRANSIENT, Fault.REJECTED):
            self._steps[path] = attempt
        elif earlier is None or not earlier[1].unknown or earlier[0] < undone:
            self._steps.pop(path, None)
            # Any exception is transient, such as the timeout of a client that a skill uses.
            if fault is Fault.TRANSIENT:
                self._steps[path] = attempt[0], replace(attempt[1], unknown=False)

    def completed(self, path: Path) -> None:
        self._steps.pop(path, None)
        self._under_way.pop(path, None)

    def by_path(self) -> dict[Path, tuple[int, Unfinished]]:
        """An attempt with no report may have taken effect."""
        return self._steps | self._under_way
