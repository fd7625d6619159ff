"""Variables that are set from outside a run: by a client, or by a child."""

from collections.abc import Collection, Iterator

from cellmesh.coordinator.core.state import State
from cellmesh.coordinator.core.waits import payload_of
from cellmesh.dsl.faults import quoted
from cellmesh.dsl.model import Node
from cellmesh.dsl.values import encode
from cellmesh.dsl.variables import ALL, Variables
from cellmesh.executors.machine import Declined
from cellmesh.journal.records import Record


def set_variables(state: State, record: Record, live: Collection[str] | None = None) -> None:
    """`live` are the names that the sender may set, if it is a child."""
    values = payload_of(record)
    if not isinstance(values, dict) or (live is not None and not set(values) <= set(live)):
        raise Declined("these variables cannot be set from outside the run")
    old = state.vars
    changed = [name for name in values if name not in old or encode(old[name]) != encode(values[name])]
    for name, control in _checked(state, changed):
        if live is None:
            raise Declined(
                f"the variable {quoted(name)} cannot change, because {quoted(control.id)} has based its "
                "decision on it: cancel the run, and start one with the new value"
            )
        values.pop(name, None)  # A child goes on, and so do its other variables.
    state.accept(record)
    state.vars = {**old, **values}


def _checked(state: State, names: list[str]) -> Iterator[tuple[str, Node]]:
    """Those of the variables that an open or passed control has read. In format 1 none is held."""
    controls = [address for address, steps in state.controls.items() if steps]
    if state.origin.format > 1 and controls and names:
        variables = Variables(state.workflow)
        for control in (state.workflow.by_address[address] for address in controls):
            read = variables.checked_by(control)
            yield from ((name, control) for name in names if name in read or ALL in read)
