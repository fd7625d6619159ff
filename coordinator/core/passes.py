"""Bodies that run side by side, or one after another, under one step."""

from collections.abc import Callable
from functools import partial

from cellmesh.coordinator.core.state import STOPPED, Frame, Settled, State
from cellmesh.executors.machine import REFUSALS, Names, Passes, Result
from cellmesh.journal.records import Path


def under(path: Path, index: int) -> Path:
    """The path of a step's pass or item."""
    return (*path[:-1], (path[-1][0], index))


class Fan:
    def __init__(
        self,
        state: State,
        path: Path,
        command: Passes,
        names: Names,
        settled: Settled | None,
        done: Callable[[list[Result] | Result], None],
    ) -> None:
        self._state, self._path, self._names, self._settled, self._done = state, path, names, settled, done
        self._queue = iter(command.passes)
        self._at_once, self._tolerate = command.at_once, command.tolerate
        self._results: list[Result] = []
        self._running: dict[int, Frame] = {}
        self._tolerated: list[Result] = []
        self._failure: Result | None = None
        self._over = False
        state.later(self._go_on)

    def stop(self) -> None:
        self._abort(STOPPED)

    def _go_on(self) -> None:
        """Start one pass at a time, so that a wide fan is many small pieces of work."""
        if self._over or len(self._running) >= self._at_once:
            return
        if self._failure is None and (following := next(self._queue, None)):
            place = len(self._results)
            self._results.append(STOPPED)
            self._running[place] = self._state.host.launch(
                following.body,
                under(self._path, following.index),
                {**self._names, **following.names},
                self._settled,
                partial(self._ended, place),
            )
            self._state.later(self._go_on)
        elif not self._running:
            self._over = True
            self._state.later(self._done, self._failure or self._results)

    def _ended(self, place: int, result: Result) -> None:
        del self._running[place]
        self._results[place] = result
        if result.fault:
            self._tolerate -= 1
            if self._tolerate < 0 or result.outcome in REFUSALS:
                self._abort(result)
            elif self._failure is None:
                self._tolerated.append(result)
                self._state.tolerated.add(result)
        self._go_on()

    def _abort(self, cause: Result) -> None:
        if self._failure is None:
            self._failure = cause
            self._state.tolerated.withdraw(self._tolerated)
            for frame in self._running.values():
                self._state.later(frame.stop)
