"""However an exception is wrapped, grouped, annotated or malformed, it keeps its meaning."""

import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime

import pytest

from cellmesh import Rejected, Transient, Uncertain
from cellmesh.executors.functions.failures import MAX_TEXT
from tests.support.hosted import call, skill_of


def failure_of(error):
    def fail():
        raise error

    return call(fail)


def linked(error, cause=None, context=None):
    error.__cause__, error.__context__ = cause, context
    return error


def group(*errors):
    return BaseExceptionGroup("several", errors)


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (group(group(Rejected("no"))), "rejected", "no"),
        (group(OSError("down"), Rejected("no"), Uncertain("paid?")), "uncertain", "paid?"),
        (group(Transient("busy"), asyncio.CancelledError(), Rejected("no")), "rejected", "no"),
        (group(OSError("down"), KeyError()), "transient", "OSError: down (test_failures.py, line 19); and 1"),
        (linked(RuntimeError("task failed"), Rejected("no")), "rejected", "line 19), after: no"),
        (RuntimeError(Uncertain("paid?")), "uncertain", "RuntimeError: paid?"),
        (linked(OSError("in cleanup"), context=Uncertain("paid?")), "uncertain", "after: paid?"),
        (linked(OSError("in a fallback"), context=Rejected("no")), "transient", "OSError: in a fallback"),
        (linked(Rejected("not paid"), Uncertain("paid?")), "rejected", "not paid"),
        (asyncio.CancelledError(), "cancelled", "CancelledError"),
        (SystemExit(3), "transient", "SystemExit: 3"),
        (SyntaxError("bad", ("a.py", 1, 1, "x x")), "transient", "SyntaxError: bad"),
    ],
)
def test_the_meaning_is_found_inside_wrappers_and_groups(error, kind, text):
    failure = failure_of(error)
    assert failure.kind == kind and text in failure.message


def refuse(*_):
    raise RuntimeError("broken")


@dataclass(frozen=True)
class Frozen(Exception):
    code: int = 1


ODDITIES = [
    {"__str__": refuse, "__repr__": refuse},
    {"__str__": lambda _: 5},
    {"__str__": lambda _: "\ud800" + "x" * 10**6},
    {"__init__": lambda _: None},
    {"__bool__": refuse, "__eq__": refuse, "__hash__": None},
    {"__getattr__": refuse},
    {"__getattribute__": refuse},
    {"__notes__": 5, "args": 5, "__cause__": 5, "__traceback__": 5, "__module__": None},
]


@pytest.mark.parametrize("oddity", ODDITIES, ids=lambda oddity: next(iter(oddity)))
@pytest.mark.parametrize(
    ("base", "kind"), [(Uncertain, "uncertain"), (Transient, "transient"), (Frozen, "transient")]
)
def test_a_malformed_exception_keeps_its_meaning_also_in_a_group(oddity, base, kind):
    odd = type("Odd", (base,), oddity)
    for error in (odd(), group(odd())):
        failure = failure_of(error)
        assert failure.kind == kind
        assert 0 < len(failure.message.encode()) <= MAX_TEXT >= len(failure.traceback.encode())


def test_causes_may_be_circular_or_very_many():
    first = error = linked(OSError("first"), context=Uncertain("paid?"))
    for _ in range(3000):
        error = linked(OSError("again"), error)
    first.__cause__ = error
    assert failure_of(error).kind == "uncertain"


@pytest.mark.parametrize(
    ("given", "milliseconds"),
    [
        *[(each, 2000) for each in (2, "2", b" 2 ", Decimal(2), timedelta(seconds=2))],
        *[(each, 0) for each in (None, "soon", "a: b", -1, float("nan"), [], datetime(2001, 1, 1))],
        (float("inf"), 10**12),
    ],
)
def test_retry_after_takes_whatever_a_header_may_give(given, milliseconds):
    assert failure_of(group(Transient("busy", retry_after=given))).retry_after == milliseconds


def test_retry_after_takes_a_date():
    header = format_datetime(datetime.now(UTC) + timedelta(hours=2), usegmt=True)
    assert 3_600_000 < failure_of(Transient("busy", retry_after=header)).retry_after <= 7_200_000


async def test_an_error_in_a_library_points_at_the_users_line_and_keeps_its_notes():
    async def parse():
        try:
            json.loads("{")
        except ValueError as error:
            error.add_note("in row 7")
            raise error from KeyError("the cause")

    async def fan_out():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(parse())

    failure = await asyncio.create_task(skill_of(fan_out).call_async({}, None))
    assert failure.message.startswith("json.decoder.JSONDecodeError: Expecting")
    assert failure.message.endswith(f"(test_failures.py, line {parse.__code__.co_firstlineno + 2}); in row 7")
    assert "KeyError: 'the cause'" in failure.traceback and "hosting.py" not in failure.traceback
