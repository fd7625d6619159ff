"""Variables that are set from outside a run: by a client, or by a child."""

from collections.abc import Collection, Iterator

from msgspec.json import encode

from cellmesh.coordinator.core.state import State
from cellmesh.coordinator.core.tally import GraphProgress
from cellmesh.coordinator.core.waits import payload_of
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node
from cellmesh.dsl.variables import ALL, Variables
from cellmesh.executors.machine import Declined
from cellmesh.journal.records import Record


def set_variables(
    state: State, record: Record, child: Node | None = None, live: Collection[str] = ()
) -> None:
    """`child` is the node whose child sends them, and `live` the names that it may set."""
    values = payload_of(record)
    if not isinstance(values, dict) or (child is not None and not set(values) <= set(live)):
        raise Declined("these variables cannot be set from outside the run")
    old = state.vars
    changed = [name for name in values if name not in old or encode(old[name]) != encode(values[name])]
    for control, held in _held(state) if changed and state.origin.format > 1 else ():
        for name in (name for name in changed if name in held or ALL in held):
            if child is None:
                raise Declined(
                    f"the variable {quoted(name)} cannot change, because {quoted(control.id)} bases its "
                    "decision on it: cancel the run, and start one with the new value"
                )
            if control is not child:
                values.pop(name, None)  # A child goes on, and so do its other variables.
    state.accept(record)
    state.vars = {**old, **values}


def _held(state: State) -> Iterator[tuple[Node, set[str | None]]]:
    """An open or passed control holds all that it reads. Until it fails, any holds what was read for it."""
    variables, graphs = Variables(state.workflow), state.workflow.graphs
    begun: set[Node] = set()
    failed: set[Node] = set()
    for frame in state.frames.values():
        if isinstance(frame, GraphProgress):
            nodes = graphs[frame.address].nodes
            begun.update(nodes[name] for name, skipped in frame.called.items() if not skipped)
            failed.update(nodes[name] for name in frame.failed)
    for control in variables.controls():
        basis = variables.basis(control)
        if state.controls.get(control.address):
            yield control, set[str | None](basis.copies).union(*basis.read_by.values())
        elif control not in failed:
            early = (names for node, names in basis.read_by.items() if node in begun and node is not control)
            yield control, set[str | None]().union(*early)
