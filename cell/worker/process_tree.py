"""Finding and killing processes with all that they have started."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

POLL_SECONDS = 0.005


def kill_all(is_root: Callable[[int, int], bool]) -> bool:
    """Kill what `is_root(pid, parent)` picks, with its descendants, and wait. False if there was nothing."""
    spared, found = {os.getpid()}, False
    while victims := _with_descendants(is_root) - spared:
        found = True
        for pid in victims:
            try:
                os.kill(pid, signal.SIGKILL)
            except (PermissionError, ProcessLookupError):  # It became another user's, or it has ended.
                spared.add(pid)
        time.sleep(POLL_SECONDS)
    return found


def in_session(pid: int, session: int) -> bool:
    with suppress(OSError):
        return os.getsid(pid) == session
    return False


def _with_descendants(is_root: Callable[[int, int], bool]) -> set[int]:
    parents = _parents()
    found = new = {pid for pid, parent in parents.items() if is_root(pid, parent)}
    while new := {pid for pid, parent in parents.items() if parent in new} - found:
        found |= new
    return found


def _parents() -> dict[int, int]:
    """Of every live process."""
    if not os.path.exists("/proc/self/stat"):
        return _from_ps()
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, parent, *rest = file.read().rpartition(b")")[2].split()
            if state not in b"ZX" or int(rest[15]) > 1:  # A zombie may still have other threads.
                parents[int(name)] = int(parent)
    return parents


def _from_ps() -> dict[int, int]:
    import subprocess

    with subprocess.Popen(["/bin/ps", "-axo", "pid=,ppid=,stat="], stdout=subprocess.PIPE, text=True) as ps:
        rows = [line.split() for line in ps.stdout or ()]
    return {int(pid): int(parent) for pid, parent, state in rows if state[0] != "Z" and int(pid) != ps.pid}
