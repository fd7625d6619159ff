"""In a worker: which call started which process, so that one call's can be killed beside the others'."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from multiprocessing.process import BaseProcess
from traceback import walk_stack
from typing import Any

from cellmesh.cell.worker.process_tree import kill_all

VARIABLE = "CELLMESH_CALL"
"""Set for what a call starts. It finds a process whose parent has gone, as after `command &`."""
_ENV_PLACE = 10
"""Of `env` among the arguments of `Popen`."""

current: ContextVar["Offspring"] = ContextVar("cellmesh.offspring")
_owners: dict[int, "Offspring"] = {}
"""By pid. An entry is replaced if its pid is used again."""


class Offspring:
    """What one call has started."""

    def __init__(self, call: int) -> None:
        self._call = call
        self.pids: set[int] = set()
        self.barred = False
        self.over = False

    @property
    def mark(self) -> str:
        return f"{os.getsid(0)}.{self._call}"

    def kill(self) -> bool:
        """False if none of its processes was left."""
        if not self.pids:
            return False
        parents, entry = (os.getpid(), _fork_server()), f"{VARIABLE}={self.mark}".encode()

        def is_its(pid: int, parent: int) -> bool:
            if parent in parents:
                return _owners.get(pid) is self
            return parent == os.getppid() and entry in _environment(pid)

        token = current.set(_NOBODY)  # Looking may take a process.
        try:
            return kill_all(is_its)
        finally:
            current.reset(token)

    def forget(self) -> None:
        self.over = True
        for pid in [*self.pids]:
            if _owners.get(pid) is self:
                del _owners[pid]

    def add(self, pid: int) -> None:
        self.pids.add(pid)
        _owners[pid] = self
        if self.barred:  # Since it was asked.
            self.kill()


_NOBODY = Offspring(0)
_NOBODY.over = True


def _starter() -> Offspring | None:
    offspring = current.get(_NOBODY)
    if offspring.barred:
        raise OSError("this step has been stopped, so it may start no process")
    return None if offspring.over else offspring


def executor_is_forking() -> bool:
    """An executor forks at its first task, and then serves every step."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
    return "concurrent.futures.process" in modules


def _fork_server() -> int | None:
    """The process that forks for `multiprocessing`, if that start method is in use."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    return getattr(server, "_forkserver_pid", None)


def _environment(pid: int) -> list[bytes]:
    with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return file.read().split(b"\0")
    return []


def track() -> None:
    """Wrap the standard library's ways to start a process. Only a worker may, as it is process-wide."""
    popen: Callable[..., None] = subprocess.Popen.__init__
    fork, start = os.fork, BaseProcess.start

    @wraps(popen)
    def tracked_popen(process: subprocess.Popen[Any], /, *places: Any, **names: Any) -> None:
        offspring = _starter()
        if offspring is not None and len(places) <= _ENV_PLACE and names.get("env") is None:
            names["env"] = {**os.environ, VARIABLE: offspring.mark}
        popen(process, *places, **names)
        if offspring is not None:
            offspring.add(process.pid)

    @wraps(fork)
    def tracked_fork() -> int:
        offspring = None if executor_is_forking() else _starter()
        if (pid := fork()) and offspring is not None:
            offspring.add(pid)
        return pid

    @wraps(start)
    def tracked_start(process: BaseProcess) -> None:
        offspring = None if executor_is_forking() else _starter()
        start(process)
        if offspring is not None and process.pid is not None:
            offspring.add(process.pid)

    @wraps(os.system)
    def tracked_system(command: Any) -> int:
        code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
        return -code if code < 0 else code << 8

    subprocess.Popen.__init__ = tracked_popen  # type: ignore[assignment,method-assign]
    BaseProcess.start = tracked_start  # type: ignore[assignment,method-assign]
    os.fork, os.system = tracked_fork, tracked_system
