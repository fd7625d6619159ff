"""Time zones. Their rules change by law, so whoever evaluates an expression may say which ones it sees."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta, timezone, tzinfo
from functools import cache, lru_cache
from io import BytesIO

from cellmesh.dsl.expr.errors import ExpressionError, quoted

_OFFSET = re.compile(r"([+-]?)([01]?\d|2[0-3]):([0-5]\d)", re.ASCII)


def installed(name: str) -> bytes | None:
    """The zone's TZif file in the tzdata package. The host's rules and `localtime` differ between cells."""
    return _read(name) if name in _names() else None


def installed_release() -> str:
    """Such as `2025b`. A later one sorts after an earlier."""
    import tzdata  # type: ignore[import-untyped]

    return str(tzdata.IANA_VERSION)


RULES: ContextVar[Callable[[str], bytes | None]] = ContextVar("cellmesh.zones", default=installed)


def time_zone(name: str, source: Callable[[str], bytes | None] | None = None) -> tzinfo:
    if found := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3]))
        return timezone(-offset if found[1] == "-" else offset)
    if (rules := (source or RULES.get())(name)) is None:
        raise ExpressionError(f"{quoted(name)} is not a time zone; write one like 'Europe/Paris' or '+02:00'")
    return parsed(rules)


@lru_cache(1024)
def parsed(rules: bytes) -> tzinfo:
    """Rules may come from a journal, and the standard library's reader in C trusts their indexes."""
    from zoneinfo._zoneinfo import ZoneInfo  # type: ignore[import-not-found]

    zone: tzinfo = ZoneInfo.from_file(_Whole(rules))
    return zone


class _Whole(BytesIO):
    """The reader would look for the last line's end for ever."""

    def read(self, size: int | None = -1, /) -> bytes:
        if len(data := super().read(size)) < (size or 0):
            raise ValueError("the rules are cut short")
        return data


@cache
def _names() -> frozenset[str]:
    from importlib.resources import files

    return frozenset(files("tzdata").joinpath("zones").read_text("utf-8").split())


@cache
def _read(name: str) -> bytes:
    from importlib.resources import files

    return files("tzdata").joinpath(f"zoneinfo/{name}").read_bytes()
