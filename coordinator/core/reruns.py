"""What a rerun does as a step begins: set the old run's outside variables, and guard against a repeat.

A step that the old run completed may get other arguments. If its node is unchanged and has read the same
data, only the run's id, the time or the rules for numbers differ, and the old result stands. If it was edited
or has read other data, either choice may be wrong, so an operator makes it.

A step that the old run left unfinished goes on under its old effect key. One key means one request, so if
it may have taken effect and now asks for something else, that is for an operator too.
"""

from contextlib import suppress
from typing import NamedTuple, cast

from msgspec.structs import replace

from cellmesh.coordinator.core.fingerprints import Fingerprints
from cellmesh.coordinator.core.migration.documents import indexed
from cellmesh.coordinator.core.requests import Action
from cellmesh.coordinator.core.state import Frame, State
from cellmesh.coordinator.core.step_base import StepBase
from cellmesh.coordinator.core.substitutes import (
    ANY_DATA,
    GUARDED,
    Kept,
    Moment,
    Reuse,
    Unfinished,
    callee,
    enclosing,
)
from cellmesh.coordinator.core.variables import set_variables
from cellmesh.dsl.model import OnCrash
from cellmesh.dsl.values import Json, encode
from cellmesh.executors.details import ChildDetail
from cellmesh.executors.machine import Declined, Effect, EffectKind, Executor, Result, failure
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
    executor = cast(Executor, step.node(state).settings)
    asked = effect or executor.remote_child()
    if asked is not None:
        _inherit(state, step, reuse, asked)
    if reuse.rulings.get(step.path) is not None:
        return None
    if executor.takes_items and reuse.has_other_items(step.path, step.arguments):
        error = (
            f"the run {reuse.old} went over other items here. Results are matched by position, so an item "
            "that has moved may be done twice: `retry` goes on all the same"
        )
        return _mismatch(reuse, step, error, (Action.RETRY, Action.FAIL))
    kept = reuse.result(step.path)
    if asked is None or (kept is not None and reuse.matches(kept, asked, step.arguments)):
        return None
    if kept is None or _is_edited_turn(state, step, reuse, kept):
        return _unknown_outcome(state, step, reuse, asked) or _new_turn(state, step, reuse)
    if stands(state, step, asked, step.arguments):
        reuse.rulings[step.path] = True
        return None
    other = _other_callee(kept, asked)
    error = (
        f"the run {reuse.old} completed this step {other or 'with other arguments'}: `skip` takes its "
        f"result, and `retry` does the step again {'as it is now' if other else 'with the new arguments'}"
    )
    return _mismatch(reuse, step, error, (Action.RETRY, Action.SKIP, Action.FAIL))


def settle(state: State, step: StepBase, action: Action) -> bool:
    """True if the operator's action answers a `Mismatch`, and the step is to go on."""
    reuse = state.substitutes
    if not isinstance(reuse, Reuse) or reuse.rulings.get(step.path, False) is not None:
        return False
    takes_result = action is Action.SKIP and reuse.result(step.path) is not None
    if not (takes_result or action is Action.RETRY):
        del reuse.rulings[step.path]
        return False
    reuse.rulings[step.path] = takes_result
    return True


def _inherit(state: State, step: StepBase, reuse: Reuse, asked: Effect | ChildDetail) -> None:
    """Make this another attempt of the old run's step, if it asks for the same."""
    if (old := reuse.unfinished(step.path)) is not None:
        same = reuse.matches(old, asked, step.arguments)
        if not (same or old.unknown) and step.effect is None:  # Nobody is asked, so err towards one effect.
            same = old.data == made_from(state, step, reuse.fingerprints)[1]
        step.inherited_key = old.key if same else None
        # A model that is told of a plain failure would make its call again, under a new key.
        step.may_have_acted |= old.unknown and (same or step.effect is not None)


def _other_callee(old: Kept | Unfinished, asked: Effect | ChildDetail) -> str | None:
    if old.callee in ("", now := callee(asked)):
        return None
    return f"by calling {old.callee}, and it now calls {now}"


def _unknown_outcome(
    state: State, step: StepBase, reuse: Reuse, asked: Effect | ChildDetail
) -> Mismatch | None:
    """Its words are journalled, and a replay must arrive at the same."""
    if (old := reuse.unfinished(step.path)) is None or not old.unknown:
        return None
    node = step.node(state)
    if step.inherited_key is None:
        why = "with other arguments" if old.request else "under a key that cannot be used again"
        why = _other_callee(old, asked) or why
        how = f"{why}: look whether it did, since `retry` does it under a new effect key"
    elif node.on_crash is OnCrash.HOLD:
        how = "and has `on_crash: hold`: look whether it did. `retry` does it under the same effect key"
    else:
        return None
    overridable = step.effect is None and cast(Executor, node.settings).overridable
    actions = tuple(Action) if overridable else (Action.RETRY, Action.FAIL)
    return _mismatch(reuse, step, f"this step may have taken effect before the rerun, {how}", actions)


def _new_turn(state: State, step: StepBase, reuse: Reuse) -> Mismatch | None:
    """Calls are matched by position, and a model that is asked anew may put the same call elsewhere."""
    if step.effect is None or step.effect.kind is not EffectKind.MODEL:
        return None
    agent = _owner(state, step).path
    call = reuse.unknown_inside(agent)
    if call is None or (call.path[len(agent) - 1][1] or 0) < (step.path[-2][1] or 0):
        return None
    if any(ruling is False and agent in enclosing(path) for path, ruling in reuse.rulings.items()):
        return None
    error = (
        f"the call {path_text(call.path)} may have taken effect before the rerun: look whether it did, "
        "since `retry` asks the model anew, which may make that call again under a new effect key"
    )
    return _mismatch(reuse, step, error, (Action.RETRY, Action.FAIL))


def _mismatch(reuse: Reuse, step: StepBase, error: str, actions: tuple[Action, ...]) -> Mismatch:
    reuse.rulings[step.path] = None
    return Mismatch(replace(failure(error), node=path_text(step.path)), actions)


def _is_edited_turn(state: State, step: StepBase, reuse: Reuse, kept: Kept) -> bool:
    """To ask a model again repeats nothing by itself. The calls that it then asks for are reviewed."""
    if step.effect is None or step.effect.kind is not EffectKind.MODEL:
        return False
    return kept.definition not in ("", reuse.fingerprints.definition(state.workflow, step.node(state)))


def _owner(state: State, step: StepBase) -> StepBase:
    """The step itself, or for an effect of a machine the step of that machine."""
    frame: Frame = step
    while not isinstance(frame, StepBase) or frame.effect is not None:
        frame = state.frames[frame.parent]
    return frame
