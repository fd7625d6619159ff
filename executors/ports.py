"""What an effect is given by its cell, and how it says that it failed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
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
        """The worker checks that the result is JSON and holds no secret, and masks secrets in errors."""

    async def close(self) -> None: ...


class CatalogKind(StrEnum):
    WORKFLOWS = "workflows"
    SKILLS = "skills"
    TOOLS = "tools"
    MODELS = "models"
    CELLS = "cells"
    DATA = "data"


class Host(Protocol):
    """What tools, models and services need of their cell."""

    @property
    def folder(self) -> Path:
        """The cell's data folder. Services keep their files under `services/` in it."""

    @property
    def store_file(self) -> Path | None:
        """The store's SQLite file, which no statement may open."""

    @property
    def secrets(self) -> Mapping[str, str]: ...

    @property
    def levels(self) -> Sequence[str]:
        """The mesh's clearance levels, lowest first."""

    async def send(self, tenant: str, agent: str, message: Json, message_id: str, context: Context) -> None:
        """Add to an inbox. A repeated id is dropped; one with another body raises `Rejected`."""

    async def catalog(self, tenant: str, kind: CatalogKind) -> list[Json]:
        """The tenant's workflows, or what the live cells have. Each item is a map with a `name`."""

    def sign(self, data: bytes) -> tuple[str, bytes]:
        """The id of the cell's key and its signature, under a label that nothing else is signed with."""

    async def verify(self, key: str, data: bytes, signature: bytes) -> bool:
        """Whether `sign` gave this, on any cell whose key the mesh trusts."""
