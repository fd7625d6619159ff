"""What a rerun does as a step begins: set the old run's outside variables, and guard against a repeat.

A step that the old run completed may get other arguments. If its node is unchanged and has read the same
data, only the run's id, the time or the rules for numbers differ, and the old result stands. If it has read
other data, either choice may be wrong, so an operator makes it.
"""

from contextlib import suppress
from typing import NamedTuple, cast

from msgspec.structs import replace

from cellmesh.coordinator.core.fingerprints import Fingerprints
from cellmesh.coordinator.core.migration.documents import indexed
from cellmesh.coordinator.core.requests import Action
from cellmesh.coordinator.core.state import Frame, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.coordinator.core.substitutes import ANY_DATA, GUARDED, Kept, Moment, Reuse
from cellmesh.coordinator.core.variables import set_variables
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined, Effect, Executor, Result, failure
from cellmesh.journal.records import Kind, Record, path_text


class Mismatch(NamedTuple):
    """An incident in place of an attempt that may repeat an effect."""

    cause: Result
    actions: tuple[Action, ...]


def carry_variables(state: State, step: StepBase, moment: Moment) -> None:
    if isinstance(reuse := state.substitutes, Reuse):
        for values in reuse.variables_due(step.path, moment):
            if any(name not in state.vars or state.vars[name] != values[name] for name in values):
                with suppress(Declined):  # A control of this run has read it.
                    set_variables(state, Record(Kind.VARIABLE, state.now, payload=encode(values)))


def made_from(state: State, step: StepBase, prints: Fingerprints) -> tuple[str, str]:
    """The fingerprints of a step's definition, and of the data that it reads."""
    owner = _owner(state, step)
    node = owner.node(state)
    return prints.definition(state.workflow, node), prints.data(node, owner.own_names(state))


def stands(state: State, step: StepBase, asked: Effect | ChildDetail, arguments: Json) -> bool:
    """Whether the old result answers the step."""
    reuse = state.substitutes
    if not isinstance(reuse, Reuse) or (kept := reuse.result(step.path)) is None:
        return False
    if reuse.matches(kept, asked, arguments):
        return True
    owner = _owner(state, step)
    if reuse.table.format < GUARDED or owner.path in reuse.acted:  # An agent took a new turn.
        return False
    if owner.node(state).settings.checks():  # Its calls were judged anew, perhaps in another way.
        return False
    definition, data = made_from(state, step, reuse.fingerprints)
    return kept.definition == definition and kept.data in (data, ANY_DATA)


def passes_over(state: State, step: StepBase) -> bool:
    """Whether the old run did not have the step when it came by. No table excuses a control or a decision."""
    if not isinstance(reuse := state.substitutes, Reuse) or not reuse.passes_over(step.path):
        return False
    node = step.node(state)
    decides = node.settings.outcomes().needs_case or node.settings.merge()
    return not (step.document or decides or indexed(state.workflow).has_control(node))


def review(state: State, step: StepBase, effect: Effect | None) -> Mismatch | None:
    """For an attempt whose arguments are known."""
    if state.on_intent is not None:
        state.on_intent(state, step)
    reuse = state.substitutes
    if not isinstance(reuse, Reuse) or reuse.table.format < GUARDED:
        return None
    carry_variables(state, step, Moment.AFTER)
    if reuse.rulings.get(step.path) is not None:
        return None
    executor = cast(Executor, step.node(state).settings)
    if executor.takes_items and reuse.has_other_items(step.path, step.arguments):
        error = (
            f"the run {reuse.old} went over other items here. Results are matched by position, so an item "
            "that has moved may be done twice: `retry` goes on all the same"
        )
        return _mismatch(reuse, step, error, (Action.RETRY, Action.FAIL))
    asked = effect or executor.remote_child()
    if asked is None or (kept := reuse.result(step.path)) is None:
        return None
    if reuse.matches(kept, asked, step.arguments) or _was_changed(state, step, reuse, kept):
        return None
    if stands(state, step, asked, step.arguments):
        reuse.rulings[step.path] = True
        return None
    error = (
        f"the run {reuse.old} completed this step with other arguments: "
        "`skip` takes its result, and `retry` does the step again with the new arguments"
    )
    return _mismatch(reuse, step, error, (Action.RETRY, Action.SKIP, Action.FAIL))


def settle(state: State, step: StepBase, action: Action) -> bool:
    """True if the operator's action answers a `Mismatch`, and the step is to go on."""
    reuse = state.substitutes
    if not isinstance(reuse, Reuse) or reuse.rulings.get(step.path, False) is not None:
        return False
    if action is Action.FAIL:
        del reuse.rulings[step.path]
        return False
    reuse.rulings[step.path] = action is Action.SKIP
    return True


def _mismatch(reuse: Reuse, step: StepBase, error: str, actions: tuple[Action, ...]) -> Mismatch:
    reuse.rulings[step.path] = None
    return Mismatch(replace(failure(error), node=path_text(step.path)), actions)


def _was_changed(state: State, step: StepBase, reuse: Reuse, kept: Kept) -> bool:
    return kept.definition not in ("", reuse.fingerprints.definition(state.workflow, step.node(state)))


def _owner(state: State, step: StepBase) -> StepBase:
    """The step itself, or for an effect of a machine the step of that machine."""
    frame: Frame = step
    while not isinstance(frame, StepBase) or frame.effect is not None:
        frame = state.frames[frame.parent]
    return frame
