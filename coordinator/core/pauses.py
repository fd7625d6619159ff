"""An operator's pause. No attempt begins while it lasts; what is under way, and time, go on."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial

from cellmesh.coordinator.core.state import State
from cellmesh.coordinator.core.work import Work
from cellmesh.journal.records import Kind, Path, Record

FROM_PARENT = "switches"
"""In the detail of a switch that a parent passes on: how many the parent has had. A parent may repeat
itself, and its letters may overtake each other, so a child obeys only a number that is new to it."""


class Switch(StrEnum):
    """The outcome of an `operator` entry that has no path."""

    PAUSE = "pause"
    RESUME = "resume"


class Deferred:
    """A step whose next attempt waits for the pause to end."""

    def __init__(self, state: State, path: Path, then: Callable[[], None]) -> None:
        self._state, self._path = state, path
        state.deferred[path] = then

    def stop(self) -> None:
        if (then := self._state.deferred.pop(self._path, None)) is not None:
            self._state.later(then)


def switch(state: State, paused: bool) -> None:
    """An attempt that has no cell yet is no opening while the run is paused, so nothing can place it."""
    if paused == state.paused:
        return
    state.paused = paused
    state.switches += 1
    for opening in list(state.openings.values()):
        if opening.path in state.children:
            state.touched.append(opening)
        elif paused and isinstance(opening, Work) and opening.placed is None:
            state.close(opening)
            state.deferred[opening.path] = partial(state.open, opening)
    if not paused:
        for then in state.deferred.values():
            state.later(then)
        state.deferred.clear()


def for_child(state: State, since: int, time: int) -> Record | None:
    """What a child must be told that was launched after `since` switches."""
    if since == state.switches and not state.paused:
        return None
    outcome = Switch.PAUSE if state.paused else Switch.RESUME
    return Record(Kind.OPERATOR, time, outcome=outcome.value, detail={FROM_PARENT: state.switches})
