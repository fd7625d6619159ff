"""A real PostgreSQL on loopback."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.needs import free_port, program


@contextmanager
def postgres():
    """Yields the address of its superuser, `admin`."""
    initdb = Path(program("initdb", "run .ci/servers")).resolve()
    # PostgreSQL refuses to run as root.
    user = 65534 if os.geteuid() == 0 else None
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, user, -1)
        quiet = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(
            [initdb, "-D", "data", "-U", "admin", "-A", "trust", "-E", "UTF8", "-N"], check=True, **quiet
        )
        command = [
            initdb.with_name("postgres"),
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(port),
            "-k",
            folder,
        ]
        with subprocess.Popen(command, **quiet) as server:
            try:
                yield _ready(f"postgresql://admin@127.0.0.1:{port}/postgres")
            finally:
                server.send_signal(signal.SIGQUIT)


def _ready(address):
    deadline = time.monotonic() + 60
    while True:
        try:
            psycopg.connect(address).close()
            return address
        except psycopg.OperationalError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
