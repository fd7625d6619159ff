"""In a shared worker, a pipe for each process that a skill starts, so its output goes to that attempt."""

import codecs
import os
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

from cellmesh.cell.worker.offspring import executor_is_forking
from cellmesh.executors.functions.marks import current
from cellmesh.executors.ports import Context, Output

READ_BYTES = 64 * 1024
DRAIN_READS = 16
"""Enough to empty the largest pipe, and few enough that a process which never stops writing is left."""
_PLACES = {"stdout": 4, "stderr": 5}
"""Among the arguments of `Popen`."""

_pipes: set["_Pipe"] = set()


class _Pipe:
    """A thread reads it for as long as any process can write to it, also after the attempt has ended."""

    def __init__(self, attempt: Callable[[], Context], source: str) -> None:
        self.attempt, self._source = attempt, source
        self._ours, self.theirs = os.pipe()
        os.set_blocking(self._ours, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._lock, self._open = threading.Lock(), True
        _pipes.add(self)
        threading.Thread(target=self._pump, name="cellmesh-output", daemon=True).start()

    def drain(self) -> None:
        with self._lock, suppress(BlockingIOError):
            for _ in range(DRAIN_READS):
                if not (data := self._open and os.read(self._ours, READ_BYTES)):
                    self._open = False
                    return
                self.attempt().send(Output(self._source, self._decoder.decode(data)))

    def _pump(self) -> None:
        poll = select.poll()
        poll.register(self._ours, select.POLLIN)
        while self._open:
            poll.poll()
            self.drain()
        _pipes.discard(self)
        os.close(self._ours)


def drain(attempt: Callable[[], Context]) -> None:
    """Send what the attempt's processes have written so far. For the end of a call."""
    for pipe in [*_pipes]:
        if pipe.attempt == attempt:
            pipe.drain()


def track() -> None:
    """Wrap `Popen` and `fork`. Only a worker may, as it is process-wide."""
    popen: Callable[..., None] = subprocess.Popen.__init__
    fork, worker = os.fork, os.getpid()

    @wraps(popen)
    def piped_popen(process: subprocess.Popen[Any], /, *places: Any, **names: Any) -> None:
        with ExitStack() as stack:
            if (attempt := current.get(None)) is not None and os.getpid() == worker:
                for source, place in _PLACES.items():
                    if len(places) <= place and names.get(source) in (None, sys.stdout, sys.stderr):
                        names[source] = _Pipe(attempt[0], source).theirs
                        stack.callback(os.close, names[source])
            popen(process, *places, **names)

    @wraps(fork)
    def piped_fork() -> int:
        if (attempt := current.get(None)) is None or os.getpid() != worker or executor_is_forking():
            return fork()
        with ExitStack() as stack:
            ends = [_Pipe(attempt[0], source).theirs for source in _PLACES]
            for end in ends:
                stack.callback(os.close, end)
            if not (pid := fork()):
                _pipes.clear()  # They are the worker's to read, and another thread may have held their locks.
                for descriptor, end in enumerate(ends, 1):
                    os.dup2(end, descriptor)
            return pid

    os.fork = piped_fork
    subprocess.Popen.__init__ = piped_popen  # type: ignore[assignment,method-assign]
