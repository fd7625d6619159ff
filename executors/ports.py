"""What an effect is given by its cell, and how it says that it failed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Protocol

from cellmesh.dsl.values import Json
from cellmesh.executors.machine import Effect


class Transient(Exception):
    """The step failed and trying again may help. Any other exception of a skill counts as this."""

    def __init__(self, message: str = "", *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """Seconds to wait at least."""


class Rejected(Exception):
    """The step failed and trying again would not help."""


class Uncertain(Exception):
    """The effect may have happened. It is tried again only under `on_crash: rerun`."""


class Denied(Exception):
    """Policy forbids the effect, which was not started. The outcome is `refused`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """The attempt that an effect belongs to."""

    run: str
    node: str
    attempt: int
    cell: str
    effect_key: str
    """The same for every attempt of a step. Give it to the other side as an idempotency key."""
    tenant: str
    workflow: str
    clearance: str | None
    """The level that the step needs, by its own placement and the data that it reads."""
    secrets: Mapping[str, str] = field(repr=False)
    cancelled: Event = field(repr=False)
    """Set when the attempt should stop. A sync skill polls it or waits on it; an async one is cancelled."""


class Provider(Protocol):
    """Performs the effects of one kind on a cell."""

    def offers(self) -> Collection[str]:
        """The names that it serves. `SERVER.*` stands for every name that starts with `SERVER.`."""

    async def perform(self, effect: Effect, arguments: Json, context: Context) -> object:
        """The worker checks that the result is JSON, and masks the cell's secrets in it and in errors."""

    async def close(self) -> None: ...
