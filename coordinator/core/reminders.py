"""The `remind` of a waiting node."""

from collections.abc import Callable

from cellmesh.coordinator.core.state import Alarm, Frame, State
from cellmesh.dsl.model import Remind
from cellmesh.executors.machine import Names, Result
from cellmesh.journal.records import Path


class Reminders:
    def __init__(self, state: State, path: Path, remind: Remind, scope: Callable[[], Names]) -> None:
        self._state, self._path, self._remind, self._scope = state, path, remind, scope
        self._running: Frame | None = None
        self._then: Callable[[], None] | None = None
        self._arm(remind.after)

    def finish(self, then: Callable[[], None]) -> None:
        self._state.timers.disarm(self._path, Alarm.REMIND)
        if self._running is None:
            then()
        else:
            self._then = then
            self._running.stop()

    def _arm(self, duration: int) -> None:
        self._state.timers.arm(self._path, Alarm.REMIND, self._state.now + duration, self._send)

    def _send(self) -> None:
        self._state.reminded[self._path] += 1
        path = (*self._path, (Alarm.REMIND.value, self._state.reminded[self._path]))
        self._running = self._state.host.launch(self._remind.do, path, self._scope(), None, self._sent)

    def _sent(self, _result: Result) -> None:
        self._running = None
        if self._then is not None:
            self._then()
        elif self._remind.every:
            self._arm(self._remind.every)
