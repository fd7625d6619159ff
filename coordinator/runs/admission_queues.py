"""Admission queues: where runs wait for one of a limited number of slots, and the keys that hold them.

A run joins a queue in the commit that makes it, and gives its slots back in the commit that seals it.
Either commit marks the queue as changed, and any cell that sees the mark admits the next run.
"""

import time

from msgspec import Struct

from cellmesh.coordinator.runs import keys
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import Workflow
from cellmesh.dsl.values import Json
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.store.contract import Delete, Put, Write

WAITING = "line/"
SLOTS = "slot/"
CHANGED = "stirred/"


class Queue(Struct, frozen=True, array_like=True):
    name: str
    limit: int


def of_workflow(keyring: Keyring, tenant: str, workflow: Workflow, given: Json) -> tuple[Queue, ...]:
    if (concurrency := workflow.concurrency) is None:
        return ()
    try:
        key = [concurrency.key_of(given)]
    except ExpressionError:  # A client's start is refused for this. A child's cannot be, and stays limited.
        key = []
    return (Queue(keyring.tag(keys.tag(tenant, workflow.name, _ordered(key))), concurrency.limit),)


def _ordered(value: Json) -> Json:
    """Equal keys must be written alike."""
    if isinstance(value, dict):
        return {name: _ordered(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return [_ordered(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def waiting(queue: str) -> str:
    return f"{WAITING}{queue}/"


def slots(queue: str) -> str:
    return f"{SLOTS}{queue}/"


def queued_start(run: str) -> str:
    """Where the start of a waiting run is kept. In its mailbox, every sweep would come across it."""
    return f"shelf/{run}/"


def place(queue: Queue, run: str) -> str:
    """The key of a run that joins a queue now."""
    return f"{waiting(queue.name)}{time.time_ns():020d}/{run}"


def name_of(place: str) -> str:
    return place.split("/")[1]


def run_of(key: str) -> str:
    return key.rpartition("/")[2]


def moves(
    run: str, queues: tuple[Queue, ...], before: str | None, after: str | None, ended: bool
) -> list[Write]:
    """What follows from a change to the run's place, or from its end."""
    writes: list[Write] = []
    changed = set()
    if before != after:
        if before is not None:
            writes.append(Delete(before))
        if after is not None:
            writes.append(Put(after, b""))
            changed.add(name_of(after))
    if ended:
        writes += [Delete(slots(queue.name) + run) for queue in queues]
        changed.update(queue.name for queue in queues)
    return [*writes, *(Put(CHANGED + name, b"") for name in sorted(changed))]
