"""The `cellmesh` command in a process of its own, forked from one that has done the imports.

Imports are most of what a short command costs. `Cli.spawn`, the docs' examples and the tests of an
installation start a fresh interpreter.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED = [
    "cellmesh.cli",
    "cellmesh.cell.runtime.cell",
    "cellmesh.cell.service.local_client",
    "cellmesh.coordinator.audit.replay",
    "cellmesh.dsl.schema_check",
    __name__,
]
READ_AT_START = ("PYTHON", "LC_", "LANG", "TZ")
"""An interpreter that is already running does not notice these variables."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOADED)


def run(command, folder, env, stdin, timeout):
    """Like `subprocess.run`, with text in and out."""
    os.umask(umask := os.umask(0o077))
    with tempfile.TemporaryDirectory() as streams:
        files = [Path(streams, name) for name in ("in", "out", "err")]
        for file, text in zip(files, (stdin, "", ""), strict=True):
            file.write_text(text, encoding="utf-8")
        process = _context.Process(target=_main, args=(command, folder.absolute(), env, umask, files))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(command, timeout)
        said = [file.read_text(encoding="utf-8") for file in files[1:]]
    return subprocess.CompletedProcess(command, process.exitcode, *said)


def _main(command, folder, env, umask, files):
    from cellmesh.__main__ import main

    os.chdir(folder)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    for number, file in enumerate(files):
        os.dup2(os.open(file, os.O_RDWR | os.O_APPEND), number)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.argv = command
    main()
