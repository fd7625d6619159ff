"""The `cellmesh` command in a process of its own, forked from one that has done the imports.

Imports are most of what a short command costs. `Cli.spawn`, the README's examples, a cell that is given
variables, and the tests of an installation and of the deployments start a fresh interpreter.
"""

import json
import multiprocessing
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import wait
from multiprocessing.reduction import DupFd
from pathlib import Path

PRELOADED = [
    "cellmesh.cli",
    "cellmesh.cell.runtime.server",
    "cellmesh.cell.service.local_client",
    "cellmesh.coordinator.audit.replay",
    "cellmesh.dsl.schema_check",
    "cellmesh.journal.store.etcd",
    __name__,
    "tests.support.single_threaded",
]
READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ")
"""An interpreter that is already running does not notice these variables."""

STUB = """#!{python} -SI
import json, os, socket, sys
if sys.argv[1:2] in (["cell"], ["dev"]):  # These are sent signals.
    os.execv({program!r}, [{program!r}, *sys.argv[1:]])
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    socket.send_fds(server, [b" "], [0, 1, 2])
    server.sendall(json.dumps([[{program!r}, *sys.argv[1:]], os.getcwd(), dict(os.environ)]).encode())
    server.shutdown(socket.SHUT_WR)
    sys.exit(int(server.recv(10)))
"""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


class Popen:
    """What the tests use of `subprocess.Popen`. `streams` are its first three descriptors."""

    def __init__(self, command, folder, env, streams):
        os.umask(umask := os.umask(0o077))
        given = [_Descriptor(each) for each in streams]
        self.args = command
        self._process = _context.Process(
            target=_main, args=(command, Path(folder).absolute(), env, umask, given)
        )
        self._process.start()
        self.pid, self.sentinel = self._process.pid, self._process.sentinel

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


class _Descriptor:
    """Arrives in the new process as a descriptor of the same file."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detached, (DupFd(self._number),)


def _detached(duplicate):
    return duplicate.detach()


def run(command, folder, env, stdin, timeout):
    """Like `subprocess.run`, with text in and out."""
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("a+", encoding="utf-8")) for _ in range(3)]
        files[0].write(stdin)
        files[0].seek(0)
        process = Popen(command, folder, env, [file.fileno() for file in files])
        stack.callback(process.kill)
        status = process.wait(timeout)
        for file in files:
            file.seek(0)
        return subprocess.CompletedProcess(command, status, files[1].read(), files[2].read())


@contextmanager
def for_a_shell(program):
    """A folder to put on PATH, whose `cellmesh` asks this process to fork the command."""
    with tempfile.TemporaryDirectory() as folder:
        address, stub = f"{folder}/socket", Path(folder, "cellmesh")
        stub.write_text(STUB.format(python=sys.executable, program=program, address=address))
        stub.chmod(0o755)
        with socketserver.ThreadingUnixStreamServer(address, _Request) as server:
            server.started = []
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            try:
                yield folder
            finally:
                server.shutdown()
                for process in server.started:
                    process.kill()


class _Request(socketserver.StreamRequestHandler):
    _lock = threading.Lock()
    """Starting a process polls the others, and only one thread may read a process's status."""

    def handle(self):
        streams = socket.recv_fds(self.request, 1, 3)[1]
        asked = json.load(self.rfile)
        with self._lock:
            process = Popen(*asked, streams)
        self.server.started.append(process)
        for each in streams:
            os.close(each)
        wait([process.sentinel])
        with self._lock:
            self.wfile.write(b"%d" % process.wait())


def _main(command, folder, env, umask, streams):
    from cellmesh.__main__ import main

    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    for number, each in enumerate(streams):
        os.dup2(each, number)
        os.close(each)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.argv = command
    main()
