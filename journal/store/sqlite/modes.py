"""Who may open the store's files. They hold payloads, and whoever can lock one can stall the mesh."""

import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

_creating = threading.Lock()


def create(file: Path, mode: int = 0o600) -> None:
    """Unless it exists. SQLite would make it readable by all. It gives the WAL the mode of the file."""
    # Closing a descriptor drops the process's locks on the file, so no thread may connect before that.
    with _creating, suppress(FileExistsError):
        os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
        file.chmod(mode)


def restrict(*paths: Path) -> None:
    """Close files to other users. A group that may write was given the store on purpose, and keeps it."""
    for path in paths:
        # It may be absent, or another user's.
        with suppress(OSError):
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & stat.S_IRWXO:
                path.chmod(mode & ~(stat.S_IRWXO if mode & stat.S_IWGRP else stat.S_IRWXO | stat.S_IRWXG))
