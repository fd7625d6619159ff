"""A statement, and its rows as JSON."""

from collections.abc import Sequence
from typing import Any

import msgspec

from cellmesh.dsl.values import MAX_BYTES, Json, NotJson, encode, plain
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.services.calls import Arguments
from cellmesh.executors.ports import Rejected


class Statement(Arguments, frozen=True, kw_only=True):
    sql: str
    params: dict[str, Any] | list[Any] | None = None


class Rows:
    """Raises before the commit, so a result that cannot be returned changes nothing."""

    def __init__(self, what: str, database: Database) -> None:
        self._what = what
        self._limit = database.max_rows
        self._size = 0
        self.rows: list[Json] = []

    def add(self, columns: Sequence[str], values: Sequence[object]) -> None:
        if len(self.rows) == self._limit:
            raise Rejected(
                f"{self._what} gave more than {self._limit:,} rows: add a LIMIT, or raise `max_rows`"
            )
        row = dict(zip(columns, values, strict=True))
        if len(row) < len(columns):
            raise Rejected(
                f"{self._what} gave two columns of one name ({', '.join(columns)}): rename one with AS"
            )
        try:
            self.rows.append(plain(msgspec.to_builtins(row, enc_hook=str)))
            self._size += len(encode(self.rows[-1])) + 1
        except NotJson as error:
            raise Rejected(f"{self._what} gave a row that cannot be returned: {error}") from None
        if self._size > MAX_BYTES - 100:
            raise Rejected(f"{self._what} gave more than {MAX_BYTES:,} bytes: select less")

    def result(self, changed: int | None) -> Json:
        return {"rows": self.rows} if changed is None else {"rows": self.rows, "changed": max(changed, 0)}


def overdue(what: str, database: Database) -> Rejected:
    return Rejected(f"{what} stopped the statement at its `timeout_seconds` ({database.timeout_seconds:g})")
