"""Calling a skill with no cell."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any

from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.functions import marks
from cellmesh.executors.functions.marks import Lifespan
from cellmesh.executors.ports import Context, Heartbeat, Note


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordingContext(Context):
    """A skill's `Context`, which also keeps what the skill reports."""

    heartbeats: list[Json] = field(default_factory=list)
    """The details of each heartbeat, in order."""


@contextmanager
def context(
    *,
    run: str = "test",
    node: str = "step",
    attempt: int = 1,
    effect_key: str | None = None,
    tenant: str = DEFAULT_TENANT,
    workflow: str = "test",
    clearance: str | None = None,
    secrets: Mapping[str, str] | None = None,
    last_heartbeat: Json = None,
    lifespans: Mapping[Lifespan[Any], object] | None = None,
) -> Iterator[RecordingContext]:
    """Inside the `with` block, `cellmesh.context()` gives this context, so a skill can be called directly.

    `run`, `node`, `attempt`, `effect_key`, `tenant`, `workflow`, `clearance`, `secrets` and `last_heartbeat`
    are its fields. `lifespans` gives each lifespan's `value`; none is opened. Its folder ends with the block.
    """
    heartbeats: list[Json] = []

    def send(note: Note) -> None:
        if isinstance(note, Heartbeat):
            heartbeats.append(decode(note.details or b"null"))

    for each in lifespans or ():
        if not isinstance(each, Lifespan):
            raise TypeError(f"{each!r} is not a lifespan: give the function that `cellmesh.lifespan` marks")
    values: dict[object, object] = {each.function: value for each, value in (lifespans or {}).items()}
    with TemporaryDirectory(prefix="cellmesh-") as scratch:
        made = RecordingContext(
            run=run,
            node=node,
            attempt=attempt,
            cell="test",
            effect_key=effect_key or f"{run}-{node}",
            tenant=tenant,
            workflow=workflow,
            clearance=clearance,
            secrets=dict(secrets or {}),
            cancelled=Event(),
            last_heartbeat=last_heartbeat,
            scratch=scratch,
            send=send,
            heartbeats=heartbeats,
        )
        token = marks.current.set((lambda: made, values))
        try:
            yield made
        finally:
            marks.current.reset(token)
