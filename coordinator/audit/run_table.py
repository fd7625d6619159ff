"""The table of a period's runs, written a row at a time."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from cellmesh.coordinator.audit.controls.names import timestamp
from cellmesh.coordinator.audit.review import Row
from cellmesh.coordinator.audit.summary import utc
from cellmesh.dsl.expr.kinds import Unknown

COLUMNS = tuple(name for name in Row.__struct_fields__ if name != "columns")
MAX_CELL = 32_000
"""Characters. Excel puts the rest of a longer cell on the rows below."""

_TIMES = ("started", "ended", "ended_after", "ended_before")
# A spreadsheet in a locale with decimal commas starts a cell at each semicolon, whatever the quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_CHANGED = re.compile(
    r"(?![1-9][0-9]{0,10}$)[ (]*[0-9.$€£][0-9 .,:/etz%+\-)]*([ap]m)?"
    rf"|(?=[^0-9]*[0-9])[0-9 ./\-]*{_MONTH}[0-9 .,:/\-]*([ap]m)?"
    r"|true|false|#[a-z/0]+[!?]?|'.*",
    re.IGNORECASE | re.DOTALL,
)
"""Taken for a number, a date, a truth value or an error, or else robbed of its own apostrophe."""


class JsonTable:
    """A list with a map for each run. A value that is not known is null, with its reason in `unknown`."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._has_columns, self._separator = bool(columns), b"\n"

    def begin(self) -> bytes:
        return b"["

    def row(self, row: Row) -> bytes:
        fields: dict[str, Any] = asdict(row) | {name: _iso(getattr(row, name)) for name in _TIMES}
        own = fields.pop("columns")
        if self._has_columns:
            unknown = {name: value.reason for name, value in own.items() if isinstance(value, Unknown)}
            fields |= own | dict.fromkeys(unknown) | {"unknown": unknown}
        separator, self._separator = self._separator, b",\n"
        return separator + msgspec.json.encode(fields)

    def end(self) -> bytes:
        return b"\n]\n"


class CsvTable:
    """For spreadsheets. Text that one would take for a formula, a number or a date gets an apostrophe."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer)

    def begin(self) -> bytes:
        """Without the byte order mark, Excel reads the file in a local code page."""
        return "\ufeff".encode() + self._line([*COLUMNS, *map(_as_text, self._columns)])

    def row(self, row: Row) -> bytes:
        cells = [_fixed(name, getattr(row, name)) for name in COLUMNS]
        return self._line(cells + [_own(row.columns.get(name)) for name in self._columns])

    def end(self) -> bytes:
        return b""

    def _line(self, cells: list[str]) -> bytes:
        self._buffer.truncate(self._buffer.seek(0))
        self._writer.writerow(cells)
        return self._buffer.getvalue().encode()


def plain(value: Any) -> str:
    """One of the auditor's own values, for people."""
    if isinstance(value, Unknown):
        return f"(not known: {value.reason})"
    return "" if value is None else value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _iso(milliseconds: int | None) -> str | None:
    return None if milliseconds is None else str(timestamp(milliseconds))


def _fixed(name: str, value: Any) -> str:
    if not value:
        return ""
    if name in _TIMES:
        return utc(value)
    return _as_text(value if isinstance(value, str) else " | ".join(value))


def _own(value: Any) -> str:
    return plain(value) if isinstance(value, int | float) else _as_text(plain(value))


def _as_text(text: str) -> str:
    if _CHANGED.fullmatch(text := text[: MAX_CELL + 1]):
        text = f"'{text}"
    text = _FORMULA.sub(r"\1'", text).replace("\0", "\\x00")
    return text if len(text) <= MAX_CELL else text[:MAX_CELL] + "…"
