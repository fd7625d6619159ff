"""Copying the write-ahead log into the file, with every writer kept out.

SQLite's own checkpoint runs after a commit has given up the write lock. Before 3.51.3, a commit of another
connection that restarts the log just then makes later checkpoints skip frames: the WAL-reset bug. So the
automatic checkpoint is off, and one connection holds the write lock while a second makes the checkpoint.

The checkpoint on close needs no such care. SQLite makes it only under an exclusive lock on the file, which
it gets only when no other connection is open.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from cellmesh.journal.store.sqlite.database import WAL_BYTES, connect_reader, writing

LOOK_EVERY_BYTES = WAL_BYTES // 8
"""Looking at the log's size after every commit would cost a lone run 5% of its speed."""
TRANSACTION_BYTES = 32 * 1024
"""Roughly what a transaction adds to the log besides its values."""
WAIT_SECONDS = 0.5
"""For the write lock. With no wait, busy peers could keep every checkpoint out."""


class Checkpoints:
    """For whoever has the use of the writer's connection."""

    def __init__(self, path: Path, writer: sqlite3.Connection) -> None:
        self._path, self._wal, self._writer = path, Path(f"{path}-wal"), writer
        self.written = LOOK_EVERY_BYTES
        """Bytes since the last look. The first is due at once, since a command may write only once."""

    def note(self, size: int = 0) -> None:
        """A transaction, with values of this size."""
        self.written += TRANSACTION_BYTES + size

    def is_due(self) -> bool:
        if self.written < LOOK_EVERY_BYTES:
            return False
        with suppress(OSError):
            if self._wal.stat().st_size > WAL_BYTES:
                return True
            self.written = 0
        return False

    def make_if_due(self) -> None:
        """On the writer thread. A checkpoint that fails is tried again."""
        if not self.is_due():
            return
        with suppress(sqlite3.Error, OSError):
            with closing(connect_reader(self._path)) as second, writing(self._writer, WAIT_SECONDS):
                second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            self.written = 0
