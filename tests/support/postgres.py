"""A real PostgreSQL and a real PgBouncer on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.support.needs import free_port, program


@contextmanager
def postgres():
    """Yields the address of its superuser, `admin`."""
    initdb = Path(program("initdb", "run .ci/servers")).resolve()
    port = free_port()
    with _workplace() as (folder, quiet):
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


@contextmanager
def pgbouncer(address):
    """Yields the address of a pool in transaction mode, whose clients all share one session of the server."""
    pooler, server, port = program("pgbouncer", "run .ci/servers"), urlsplit(address), free_port()
    with _workplace() as (folder, quiet):
        Path(folder, "users").write_text(f'"{server.username}" ""\n')
        Path(folder, "pool.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        with subprocess.Popen([shutil.copy(pooler, folder), "pool.ini"], **quiet) as process:
            try:
                yield _ready(address.replace(f":{server.port}/", f":{port}/"))
            finally:
                process.kill()


@contextmanager
def _workplace():
    """A folder, and how to start a program in it. Neither server will run as root."""
    user = 65534 if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, user, -1)
        yield (
            folder,
            {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
        )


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
