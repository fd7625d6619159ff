"""Reads, made on the event loop: in WAL mode they wait for no writer, and cost less than a thread hop."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from cellmesh.journal.store.contract import Item, Page, StoreError
from cellmesh.journal.store.sqlite.database import (
    REVISION,
    connect_read_only,
    connect_reader,
    explained,
    under,
)

PAGE_BYTES = 2 * 1024 * 1024
ITEMS = "SELECT key, value, created, modified FROM items"
_UNDER = f"{ITEMS} WHERE {under('?')} ORDER BY key"
_PAST = "key > ? AND key < ? || x'ff'"


def _written_at(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


class Reader:
    def __init__(self, path: Path, read_only: bool = False) -> None:
        self._path = path
        self._unlocked = _written_at(path) if read_only and not Path(f"{path}-shm").exists() else None
        """When the file was written, if no lock of ours can keep a later writer from changing it."""
        self._connection = (connect_read_only if read_only else connect_reader)(path)

    def rows(self, query: str, *values: int | str) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise explained(self._path, error) from error
        finally:
            self._require_unchanged()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Reads inside see one revision. Nothing inside may await."""
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                yield
        except sqlite3.Error as error:
            raise explained(self._path, error) from error
        finally:
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if self._unlocked is not None and _written_at(self._path) != self._unlocked:
            raise StoreError(f"the read-only store {self._path} has changed since it was opened: repeat this")

    def revision(self) -> int:
        return int(self.rows(REVISION)[0][0])

    def get(self, key: str) -> Item | None:
        rows = self.rows(f"{ITEMS} WHERE key = ?", key)
        return Item(*rows[0]) if rows else None

    def everything(self, prefix: str) -> list[Item]:
        return [Item(*row) for row in self.rows(_UNDER, prefix, prefix)]

    def page(self, prefix: str, after: str | None, limit: int, reverse: bool) -> Page:
        # One bound on each side, so that the index is entered at `after` and not at the prefix.
        if after is None or (after < prefix and not reverse):
            where, values = under("?"), [prefix, prefix]
        elif reverse:
            where, values = "key >= ? AND key < min(?, ? || x'ff')", [prefix, after, prefix]
        else:
            where, values = _PAST, [after, prefix]
        query = f"{ITEMS} WHERE {where} ORDER BY key {'DESC' if reverse else 'ASC'}"
        with self.snapshot():
            return self._page(query, values, limit, self.revision())

    def pages(self, prefixes: Sequence[str], limit: int, after: str | None = None) -> list[Page]:
        query = _UNDER if after is None else f"{ITEMS} WHERE {_PAST} ORDER BY key"
        with self.snapshot():
            revision = self.revision()
            return [self._page(query, [each + (after or ""), each], limit, revision) for each in prefixes]

    def _page(self, query: str, values: list[str], limit: int, revision: int) -> Page:
        items: list[Item] = []
        size = 0
        with closing(self._connection.execute(query, values)) as rows:
            for row in rows:
                if items and (len(items) >= limit or size >= PAGE_BYTES):
                    return Page(items, revision, more=True)
                items.append(Item(*row))
                size += len(items[-1].value)
        return Page(items, revision, more=False)

    def close(self) -> None:
        self._connection.close()
