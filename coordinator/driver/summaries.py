"""The index record of a run: what is needed to list it and to choose its coordinator. No payloads."""

from typing import Literal

import msgspec
from msgspec import Struct

from cellmesh.coordinator.core.origin import DEFAULT_TENANT, Status
from cellmesh.coordinator.driver import keys
from cellmesh.journal.store.contract import Delete, Put, Store, StoreError, Write
from cellmesh.placement.ladder import Requirements


class Summary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Literal[1]
    id: str
    workflow: str
    status: Status
    started: int
    ended: int | None = None
    tenant: str = DEFAULT_TENANT
    caller: str | None = None
    initiator: str | None = None
    label: str | None = None
    correlation: str | None = None
    start_key: str | None = None
    """The store key that makes its start idempotent."""
    parent: str | None = None
    root: str | None = None
    """The topmost run above a child."""
    need: Requirements = Requirements()
    """Of its coordinator, and of any cell that serves its payloads."""
    offers: tuple[str, ...] = ()
    """What its steps may ask for. Dropped at the seal."""
    due: int | None = None
    """The next deadline, while it is parked."""
    hold: str | None = None
    """Why no cell takes the run until an operator resumes it."""


def decode(data: bytes) -> Summary:
    try:
        return msgspec.json.decode(data, type=Summary)
    except ValueError as error:
        raise StoreError(f"the record of a run is damaged, or from a newer cellmesh: {error}") from None


async def read(store: Store, run: str) -> tuple[Summary, int] | None:
    """With the revision of its last change."""
    item = await store.get(keys.summary(run))
    return None if item is None else (decode(item.value), item.modified)


def writes(old: Summary | None, new: Summary) -> list[Write]:
    """Every change to a summary goes through here, so that its indexes change in the same commit."""
    changes: list[Write] = [Put(keys.summary(new.id), msgspec.json.encode(new))]
    before = None if old is None else old.due
    if before != new.due:
        if before is not None:
            changes.append(Delete(keys.due(before, new.id)))
        if new.due is not None:
            changes.append(Put(keys.due(new.due, new.id), b""))
    return changes
