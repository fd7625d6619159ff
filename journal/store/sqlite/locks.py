"""A lock file for each lease, which the system lets go of when its holder dies.

The files are empty SQLite databases. SQLite's locks work on every system, hold between two stores of one
process, and are not inherited by a forked child, which would keep a dead parent's lease alive.
"""

import sqlite3
import stat
from contextlib import closing, suppress
from pathlib import Path

from cellmesh.journal.store.sqlite import modes
from cellmesh.journal.store.sqlite.database import is_busy


class LeaseLocks:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._folder = store.with_name(f"{store.name}-leases")
        self._held: dict[int, sqlite3.Connection] = {}

    def hold(self, lease: int) -> None:
        mode = stat.S_IMODE(self._store.stat().st_mode)
        with suppress(FileExistsError):
            self._folder.mkdir(0o700)
            if mode & stat.S_IWGRP:
                self._folder.chmod(0o2770)
        modes.create(self._folder / str(lease), mode)
        self._held[lease] = lock = sqlite3.connect(self._folder / str(lease), isolation_level=None)
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")

    def is_ours(self, lease: int) -> bool:
        return lease in self._held

    def is_abandoned(self, lease: int) -> bool:
        file = self._folder / str(lease)
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            # A file that cannot be opened says nothing about its holder, whose lease is left to expire.
            return not is_busy(error) and not file.exists()
        return True

    def remove(self, lease: int) -> None:
        if lock := self._held.pop(lease, None):
            lock.close()
        with suppress(OSError):
            (self._folder / str(lease)).unlink()

    def close(self) -> None:
        for lease in list(self._held):
            self.remove(lease)
