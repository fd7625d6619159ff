"""The process between a cell and a worker, which sees to it that the worker and all it started end.

It runs no user code, so it can act while a skill holds the interpreter lock or the cell is frozen. It kills
when its lifeline from the cell closes, when the cell's lease runs out, and when the worker ends. Then it
writes how the worker ended on the lifeline, and exits. It forks before anything heavy is imported.
"""

import os
import select
import signal
import struct
import sys
import time
from contextlib import suppress

from cellmesh.cell.worker.process_tree import in_session, kill_all
from cellmesh.startup import importing

DEADLINE = struct.Struct("d")
"""The content of the lease file: when the cell's lease runs out, on the system's monotonic clock."""
LEASE_ENDED = b"lease"
LOOK_SECONDS = 0.5
"""Less than the shortest lease."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main(channel: int, lifeline: int, lease: int) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Daemons, which leave their parent and session, become our children.
    if worker := os.fork():
        os.close(channel)
        ending = _watch(worker, lifeline, lease)
        with suppress(OSError):
            os.write(lifeline, ending)
        os._exit(0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)
    os.close(lifeline)
    os.close(lease)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # When memory runs out, Linux kills a worker and not its cell.
    with importing():
        from cellmesh.cell.worker.serving import serve

    serve(channel)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _watch(worker: int, lifeline: int, lease: int) -> bytes:
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    poll = select.poll()
    for each in (lifeline, signals):
        poll.register(each, select.POLLIN)
    left = LOOK_SECONDS
    while (status := _reap(worker)) is None:
        left = DEADLINE.unpack(os.pread(lease, DEADLINE.size, 0))[0] - time.monotonic()
        ready = dict(poll.poll(1000 * min(max(left, 0), LOOK_SECONDS)))
        # A signal that asks us to end is taken for the worker, since it is we who are the cell's child.
        if (
            left <= 0
            or lifeline in ready
            or (signals in ready and {*os.read(signals, 99)} - {signal.SIGCHLD})
        ):
            os.kill(worker, signal.SIGKILL)
            status = os.waitpid(worker, 0)[1]
            break
    if sys.platform != "linux" or _has_children():
        own = os.getpid()
        kill_all(lambda pid, parent: parent == own or (pid != own and in_session(pid, own)))
        _reap(worker)
    return LEASE_ENDED if left <= 0 else b"%d" % os.waitstatus_to_exitcode(status)


def _reap(worker: int) -> int | None:
    """Collect every child that has ended. Gives the worker's status, if it is among them."""
    found = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            found = ended[1] if ended[0] == worker else found
    return found


def _has_children() -> bool:
    with suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return False
