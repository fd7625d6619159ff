"""A statement, and its rows as JSON."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from cellmesh.dsl.values import MAX_BYTES, Json, NotJson, encode, plain
from cellmesh.executors.effects.config import Database
from cellmesh.executors.effects.services.calls import Arguments
from cellmesh.executors.ports import Rejected

_INERT = r"'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?(?:\*/|\Z)"
_MARK = r"(?P<opens>\bin\s*\(\s*)?(?P<mark>{})(?P<closes>\s*\))?"
_SQLITE = re.compile(_INERT + "|" + _MARK.format(r"\?(?P<number>\d*)|[:@$](?P<name>\w+)"), re.I | re.S)
_POSTGRES = re.compile("%%|" + _MARK.format(r"%(?P<number>)[sbt]|%\((?P<name>[^)%]+)\)[sbt]"), re.I)
"""psycopg finds its parameters in quotes and comments too."""


class Statement(Arguments, frozen=True, kw_only=True):
    sql: str
    params: dict[str, Any] | list[Any] | None = None

    def check_lists(self, what: str, postgres: bool) -> None:
        """A list is bound as one value, so `in (?)` would match no row, and `not in (?)` every one."""
        params = self.params or []
        values: dict[Any, Any] = params if isinstance(params, dict) else dict(enumerate(params, 1))
        if not any(isinstance(value, list) for value in values.values()):
            return
        numbers: dict[str, int] = {}
        last = 0
        for found in (_POSTGRES if postgres else _SQLITE).finditer(self.sql):
            if (mark := found["mark"]) is None:
                continue
            number = (
                int(found["number"][:9] or 0) if found["name"] is None else numbers.setdefault(mark, last + 1)
            )
            number = number or last + 1
            last = max(last, number)
            value = values.get(found["name"] if isinstance(params, dict) else number)
            if found["opens"] and found["closes"] and isinstance(value, list):
                form = f"= any({mark})" if postgres else f"in (select value from json_each({mark}))"
                raise Rejected(f"{what} would take the list in `in ({mark})` as one value: write `{form}`")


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
