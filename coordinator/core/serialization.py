"""The state of a run at rest as bytes, and back. The run's start is not in them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import cbor2
import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from cellmesh.coordinator.core.budgets import Unfunded
from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.effects import EffectAttempt
from cellmesh.coordinator.core.flow import Flow
from cellmesh.coordinator.core.groups import Group
from cellmesh.coordinator.core.iterations import Iterations
from cellmesh.coordinator.core.machine import MachineAttempt
from cellmesh.coordinator.core.remote_children import RemoteChild
from cellmesh.coordinator.core.root import Root
from cellmesh.coordinator.core.state import State, Stored
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.waits import Deferred, Held, Sleeping, Waiting
from cellmesh.dsl.expr import Timestamp
from cellmesh.executors.machine import Captured
from cellmesh.journal.encoding import Malformed

VERSION = 14
"""Raise it with any change to a frame, `Stored` or a machine's state. Older bytes then mean a replay."""

_AnyFrame: TypeAlias = (
    Root
    | Flow
    | Step
    | EffectAttempt
    | MachineAttempt
    | Iterations
    | Group
    | Unfunded
    | Sleeping
    | Deferred
    | Waiting
    | Held
    | LocalChild
    | RemoteChild
)


class _Saved(Struct):
    stored: Stored
    frames: list[_AnyFrame]
    compensated: list[Captured]
    """The names of the pending compensations."""


def dump(state: State) -> bytes:
    """Captured names go in a table of their own, in which a value that many of them hold is written once."""
    table: list[tuple[dict[str, Any], int | None, bool]] = []

    def capture(captured: Captured) -> int:
        names = dict(captured.names)
        now, own_input = names.get("now"), not state.migrations and _is_same(names.get("input"), state.input)
        names |= {key: None for key, left_out in (("now", now), ("input", own_input)) if left_out}
        table.append((names, now and now.nanos, own_input))
        return len(table) - 1

    stored = Stored(**{name: getattr(state, name) for name in Stored.__struct_fields__})
    stored.compensations = {path: replace(each, names={}) for path, each in state.compensations.items()}
    frames: list[Any] = list(state.frames.values())
    saved = _Saved(stored, frames, [Captured(each.names) for each in state.compensations.values()])
    plain = msgspec.to_builtins(saved, builtin_types=(bytes,), enc_hook=capture)
    return cbor2.dumps([VERSION, plain, cbor2.dumps(table, value_sharing=True, string_referencing=True)])


def restored(fresh: State, data: bytes) -> State:
    """`fresh` is the state that the run's start gives. Raises `Malformed`."""
    try:
        version, plain, shared = cbor2.loads(data)
        if version != VERSION:
            raise ValueError(f"it is of version {version}")
        table = [_names(fresh, *row) for row in cbor2.loads(shared)]
        saved = msgspec.convert(
            plain, _Saved, builtin_types=(bytes,), dec_hook=lambda _, at: Captured(table[at])
        )
    except (cbor2.CBORError, ValueError, TypeError, LookupError) as error:
        raise Malformed(f"the saved state cannot be read: {type(error).__name__}") from None
    state = replace(fresh, **asdict(saved.stored), frames={frame.id: frame for frame in saved.frames})
    for (path, each), captured in zip(state.compensations.items(), saved.compensated, strict=True):
        state.compensations[path] = replace(each, names=dict(captured.names))
    state.follow_pins()
    state.heap = sorted(state.timers.values())
    return state


def _is_same(one: object, other: object) -> bool:
    return one is other and isinstance(one, dict | list | str)


def _names(fresh: State, names: dict[str, Any], now: int | None, own_input: bool) -> Mapping[str, Any]:
    if now is not None:
        names["now"] = Timestamp(now)
    if own_input:
        names["input"] = fresh.input
    return names
