"""A worker process as its cell sees it: starting it, talking to it, and learning how it ended."""

import asyncio
import codecs
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Protocol

import msgspec
from msgspec import Struct

from cellmesh.cell.worker.process_tree import in_session, kill_all
from cellmesh.cell.worker.protocol import READ_BYTES, Frames, Load, Message, ToCell, framed
from cellmesh.cell.worker.supervisor import LEASE_ENDED
from cellmesh.executors.ports import Output

_PROGRAM = (
    "import sys; fds, sys.path[:], sys.argv[1:] = sys.argv[1:4], sys.argv[4:], []; "
    "from cellmesh.cell.worker.supervisor import main; main(*map(int, fds))"
)
_DRAIN_READS = 16
"""Enough to empty the largest pipe, and few enough that a process which never stops writing is left."""


class Launch(Struct, frozen=True):
    """What every worker of a cell is started with, so that a later one is like the first."""

    environment: Mapping[str, str]
    folder: str
    path: tuple[str, ...]
    lease_file: int


class Listener(Protocol):
    def heard(self, message: ToCell) -> None: ...

    def printed(self, output: Output) -> None: ...

    def exited(self, how: str | None) -> None:
        """It and all that it started have ended. None: because the cell's lease ran out."""


class WorkerProcess:
    def __init__(self, launch: Launch, load: Load, listener: Listener) -> None:
        """Raises `OSError`."""
        self._loop, self._listener = asyncio.get_running_loop(), listener
        with ExitStack() as theirs, ExitStack() as ours:
            self._channel, channel = _pair(ours, theirs)
            self._lifeline, lifeline = _pair(ours, theirs)
            (out, their_out), (err, their_err) = _pipe(ours, theirs), _pipe(ours, theirs)
            given = (channel, lifeline, launch.lease_file)
            # In a session of its own, so that Ctrl-C is for the cell alone.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", _PROGRAM, *map(str, given), *launch.path],
                stdout=their_out,
                stderr=their_err,
                pass_fds=given,
                cwd=launch.folder,
                env=launch.environment,
                start_new_session=True,
            )
            self._files = ours.pop_all()
        self._frames: Frames[ToCell] = Frames(msgspec.msgpack.Decoder(ToCell))
        self._unsent = bytearray(framed(load))
        self._blocked = False
        self._open = True
        self.exiting = False
        """It was told to, and may close its channel before it has."""
        decoder = codecs.getincrementaldecoder("utf-8")
        self._outputs = {out: ("stdout", decoder("replace")), err: ("stderr", decoder("replace"))}
        self._poll = select.poll()
        for pipe in self._outputs:
            self._poll.register(pipe, select.POLLIN)
            self._loop.add_reader(pipe, self.drain_output)
        self._loop.add_reader(self._channel.fileno(), self._receive)
        self._loop.add_reader(self._lifeline.fileno(), self._exited)
        self._flush()

    def send(self, message: Message) -> None:
        """What is sent in one turn of the loop shares a write."""
        if self._open:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._unsent += framed(message)

    def kill(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def drain_output(self) -> None:
        """Give the listener what it has written on its standard output and error so far."""
        for _ in range(_DRAIN_READS):
            if not (ready := self._poll.poll(0)):
                return
            for pipe, _ in ready:
                if not (data := os.read(pipe, READ_BYTES)):
                    self._forget_output(pipe)
                    continue
                source, decoder = self._outputs[pipe]
                self._listener.printed(Output(source, decoder.decode(data)))

    def _forget_output(self, pipe: int) -> None:
        del self._outputs[pipe]
        self._poll.unregister(pipe)
        self._loop.remove_reader(pipe)

    def _flush(self) -> None:
        if not self._open:
            return
        try:
            del self._unsent[: self._channel.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It is ending, and the lifeline will say how.
            self._unsent.clear()
        if self._blocked != bool(self._unsent):
            self._blocked = not self._blocked
            if self._blocked:
                self._loop.add_writer(self._channel.fileno(), self._flush)
            else:
                self._loop.remove_writer(self._channel.fileno())

    def _receive(self) -> bool:
        """False if there is no more to read now."""
        try:
            data = self._channel.recv(READ_BYTES)
            messages = list(self._frames.feed(data))
        except BlockingIOError:
            return False
        except (OSError, ValueError, msgspec.DecodeError):  # A skill may write to any descriptor.
            data, messages = b"", []
        if not data:
            self._close_channel()
            if not self.exiting:
                self.kill()
        for message in messages:
            self._listener.heard(message)
        return bool(data)

    def _close_channel(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._channel.fileno())
            self._loop.remove_writer(self._channel.fileno())

    def _exited(self) -> None:
        said = b""
        with suppress(ConnectionError):
            said = self._lifeline.recv(READ_BYTES)
        self._loop.remove_reader(self._lifeline.fileno())
        if not said:  # Somebody killed the supervisor. Until it is collected, its pid names its session.
            kill_all(lambda pid, _: in_session(pid, self._supervisor.pid))
        code = self._supervisor.wait()
        while self._open and self._receive():
            pass
        self._close_channel()
        self.drain_output()
        for pipe in list(self._outputs):
            self._forget_output(pipe)
        self._files.close()
        self._listener.exited(None if said == LEASE_ENDED else _described(int(said or code)))


def _pair(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, int]:
    own, other = socket.socketpair()
    own.setblocking(False)
    other.setblocking(True)  # Whatever the default timeout of this process is.
    return ours.enter_context(own), theirs.enter_context(other).fileno()


def _pipe(ours: ExitStack, theirs: ExitStack) -> tuple[int, int]:
    own, other = os.pipe()
    ours.callback(os.close, own)
    theirs.callback(os.close, other)
    return own, other


def _described(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: f" ({each.name})" for each in signal.Signals}
    cause = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
    return f"was killed by signal {-code}{names.get(-code, '')}{cause}"
