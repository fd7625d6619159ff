"""The variables that were set from outside a run, each tied to the steps that the run then waited at.

A rerun sets them at the same steps, so that those before see the old value and those after see the new one.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.requests import Incident, RemoteChildRequest
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.substitutes import Carried, Moment
from cellmesh.dsl.values import decode
from cellmesh.journal.records import Path, Record


class OutsideWrites:
    def __init__(self) -> None:
        self._writes: dict[tuple[Path, Moment, str], Carried] = {}
        """Of several writes to a variable during one wait, the last is enough."""
        self._count = 0
        self._passes: dict[Path, int] = {}
        self._effects: set[Path] = set()

    def note_step(self, path: Path) -> None:
        for depth, (name, index) in enumerate(path):
            if index is not None:
                self._passes[(*path[:depth], (name, None))] = index

    def note_effect(self, path: Path) -> None:
        self._effects.add(path)

    def note(self, prefix: Path, record: Record, run: Run) -> None:
        """Before the run takes the record. A local child sends its variables again by itself."""
        if not record.path:
            # The last item of a `parallel` stands for all of them.
            places = {tuple(name for name, _ in path): (path, at) for path, at in self._waits(prefix, run)}
        elif isinstance(run.request_at(record.path), RemoteChildRequest):
            places = {(): ((*prefix, *record.path), Moment.AFTER)}
        else:
            return
        self._count += 1
        for name, value in decode(record.payload or b"{}").items():
            for path, moment in places.values():
                write = Carried(path, moment, self._count, {name: value}, remote=bool(record.path))
                self._writes[path, moment, name] = write

    def after(self, earlier: tuple[Carried, ...]) -> tuple[Carried, ...]:
        """With those that the run was given, as a rerun."""
        last = max((write.number for write in earlier), default=0)
        return (*earlier, *(replace(write, number=last + write.number) for write in self._writes.values()))

    def _waits(self, prefix: Path, run: Run) -> Iterator[tuple[Path, Moment]]:
        for request in run.requests():
            path = (*prefix, *request.path)
            # An operator's retry evaluates the arguments again, unless an effect has had them.
            afresh = isinstance(request, Incident) and path not in self._effects
            yield path, Moment.BEFORE if afresh else Moment.AFTER
        for deferred in (*run.deferred(), *run.yielded()):
            yield (*prefix, *deferred), Moment.BEFORE
        for timer in run.timers():
            path = (*prefix, *timer.path)
            if timer.kind is TimerKind.DELAY:
                yield path, Moment.BEFORE
            elif timer.kind is TimerKind.SLEEP and path in self._passes:
                yield (*path[:-1], (path[-1][0], self._passes[path] + 1)), Moment.BEFORE
            elif timer.kind in (TimerKind.SLEEP, TimerKind.BACKOFF):
                yield path, Moment.AFTER
