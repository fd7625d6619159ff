"""Lines: where runs wait for one of a limited number of slots, and the keys that hold them.

A run joins a line in the commit that makes it, and gives its slots back in the commit that seals it.
Either commit stirs the line, and whichever cell sees that admits whoever is next.
"""

import time

from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.store.contract import Delete, Put, Write

WAITING = "line/"
SLOTS = "slot/"
STIRRED = "stirred/"


class Line(Struct, frozen=True, array_like=True):
    name: str
    limit: int


def of_workflow(tenant: str, workflow: Workflow, given: Json) -> tuple[Line, ...]:
    if (concurrency := workflow.concurrency) is None:
        return ()
    try:
        key = [concurrency.key_of(given)]
    except ExpressionError:  # A client's start is refused for this. A child's cannot be, and stays limited.
        key = []
    return (Line(keys.tag(tenant, workflow.name, _ordered(key)), concurrency.limit),)


def _ordered(value: Json) -> Json:
    """Equal keys must be written alike."""
    if isinstance(value, dict):
        return {name: _ordered(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [_ordered(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def waiting(line: str) -> str:
    return f"{WAITING}{line}/"


def slots(line: str) -> str:
    return f"{SLOTS}{line}/"


def shelf(run: str) -> str:
    """Where the start of a waiting run is kept. In its mailbox, every sweep would come across it."""
    return f"shelf/{run}/"


def place(line: Line, run: str) -> str:
    """The key of a run that joins a line now."""
    return f"{waiting(line.name)}{time.time_ns():020d}/{run}"


def name_of(place: str) -> str:
    return place.split("/")[1]


def run_of(key: str) -> str:
    return key.rpartition("/")[2]


def moves(
    run: str, lines: tuple[Line, ...], before: str | None, after: str | None, ended: bool
) -> list[Write]:
    """What follows from a change to the run's place, or from its end."""
    writes: list[Write] = []
    stirred = set()
    if before != after:
        if before is not None:
            writes.append(Delete(before))
        if after is not None:
            writes.append(Put(after, b""))
            stirred.add(name_of(after))
    if ended:
        writes += [Delete(slots(line.name) + run) for line in lines]
        stirred.update(line.name for line in lines)
    return [*writes, *(Put(STIRRED + name, b"") for name in sorted(stirred))]
