"""Carrying the steps that are open over to their counterparts."""

from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec.structs import replace

from cellmesh.coordinator.core.children import LocalChild
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.effects import EffectAttempt
from cellmesh.coordinator.core.machine import MachineAttempt
from cellmesh.coordinator.core.migration.documents import Document, same
from cellmesh.coordinator.core.migration.memories import AGENT_STEPS
from cellmesh.coordinator.core.migration.report import Report
from cellmesh.coordinator.core.reports import closing
from cellmesh.coordinator.core.state import Memory, State
from cellmesh.coordinator.core.step import Step
from cellmesh.coordinator.core.waits import Held, Sleeping, Waiting
from cellmesh.dsl.convert import computed
from cellmesh.dsl.deadlines import deadline
from cellmesh.dsl.expr import ExpressionError
from cellmesh.dsl.model import OnFailure
from cellmesh.executors.climb import Climb, ClimbState
from cellmesh.executors.inbox import Inbox, InboxState
from cellmesh.executors.machine import CANCELLED, Captured, Effect, Executor, Fault, Result
from cellmesh.journal.records import Path
from cellmesh.placement.ladder import Requirements

_FIXED = {
    "human_approval": ("approvers", "quorum", "two_person", "proof", "form"),
    "inbox": ("link",),
    "subgraph": ("workflow", "remote"),
    "agent": ("model", "max_turns", *AGENT_STEPS),
    "consensus": ("agents", "judge"),
}
"""The keys that an attempt under way depends on."""
_REPLACED = Result(None, CANCELLED, Fault.STOPPED, "the run was migrated before a cell had the step")


class OpenStep:
    """`state` follows the new document already, which has a counterpart of the step's node."""

    def __init__(self, state: State, step: Step, old: Document, new: Document, report: Report) -> None:
        self._state, self._step, self._report = state, step, report
        self._was, self._node = old.workflow.by_address[step.address], step.node(state)
        self._title, self._doing = new.title(self._node), state.frames.get(step.child)
        before, after = old.request(self._was), new.request(self._node)
        self._changed = [key for key in {**before, **after} if not same(before.get(key), after.get(key))]

    def carry(self, needed: Callable[[Effect, Path], Requirements]) -> None:
        """`needed` is what the step required of a cell."""
        step, doing = self._step, self._doing
        if step.effect is None:
            self._keep_results()
            self._revise()
        if isinstance(doing, EffectAttempt) and doing.placed is None and not step.stopping:
            moved = needed(doing.effect, step.path) != self._state.need(self._node, doing.effect, step.path)
            if moved or (step.effect is None and not step.evaluated):
                self._begin_again(doing)
        elif isinstance(doing, MachineAttempt) and doing.cut_by is None:
            self._go_on(doing)
        if step.effect is None:
            self._timers()
            self._tell()

    def _keep_results(self) -> None:
        state, step, node = self._state, self._step, self._node
        if step.memory or not step.may_repeat(node):
            return
        in_parts = step.may_have_acted and cast(Executor, node.settings).effect() is None
        if in_parts and (node.retry.attempts > 1 or node.on_failure is OnFailure.HOLD):
            self._report.refuse(
                f"{self._title} is open, and has not kept the results that another attempt of it would need: "
                "put `retry` or `on_failure` on the nodes inside it"
            )
        step.memory = step.id
        state.memories.setdefault(step.id, Memory())

    def _revise(self) -> None:
        """An effect that may have happened is only ever repeated as it was."""
        step, node = self._step, self._node
        was, now = (cast(Executor, each.settings).effect() for each in (self._was, node))
        memory = self._state.memories.get(step.memory)
        if not (self._changed and now is not None):
            return
        step.may_have_acted |= memory is not None and step.path in memory.acted
        running = isinstance(self._doing, EffectAttempt) and self._doing.placed is not None
        if was != now and (running or step.may_have_acted):
            self._report.refuse(
                f"{self._title} is running or may have taken effect, so it cannot become another {now.kind}: "
                "migrate once it has ended, or an operator has seen to it"
            )
        elif step.may_have_acted:
            self._report.note(f"{self._title} may have taken effect, so it keeps its arguments")
        elif running:
            step.revised = True
        elif step.evaluated:
            step.evaluated = False
            self._report.note(f"{self._title} gets new arguments for its next attempt")

    def _begin_again(self, attempt: EffectAttempt) -> None:
        state, step = self._state, self._step
        state.close(attempt)
        state.deferred.pop(attempt.path, None)
        state.disarm(step.path, TimerKind.TIMEOUT)
        del state.frames[attempt.id]
        state.records.append(closing(_REPLACED, state.now, step.path, step.attempt))
        step.begin_again(state)

    def _go_on(self, machine: MachineAttempt) -> None:
        state, step, settings, data = self._state, self._step, self._node.settings, machine.data
        fixed = [key for key in _FIXED.get(self._node.type, ()) if key in self._changed]
        fixed += ["body"] * (getattr(settings, "body", self) is None)
        if fixed:
            self._report.refuse(
                f"{self._title} is open, so its `{fixed[0]}` cannot change: migrate once it has ended"
            )
        elif isinstance(settings, Climb) and isinstance(data, ClimbState):
            self._climb(machine, settings, data)
        elif isinstance(settings, Inbox) and isinstance(data, InboxState):
            fresh, then = step.own_names(state), data.names.names
            at_first = {"vars": {**fresh["vars"], **then["vars"]}, "now": then["now"]} if then else {}
            machine.keep(InboxState(Captured({**fresh, **at_first} if settings.match else {})))
            if settings.link:
                step.arguments = {**step.arguments, **settings.offered()}
            for key in {"agent", "context"}.intersection(self._changed):
                self._report.note(f"{self._title} keeps its `{key}` until this wait is over")

    def _climb(self, machine: MachineAttempt, settings: Climb, data: ClimbState) -> None:
        keys = [key for key in data.limits.__struct_fields__ if key in self._changed]
        try:
            if keys:
                limits = computed(settings, partial(self._step.own_names, self._state))
                data = replace(
                    data, limits=replace(data.limits, **{key: getattr(limits, key) for key in keys})
                )
        except ExpressionError:
            self._report.refuse(f"the new `{keys[0]}` of {self._title} fails on this run's data")
        if (most := data.limits.max_iterations) is not None and most <= data.iterations:
            self._report.refuse(f"{self._title} is past its new `max_iterations`: raise that")
        # A score of the old kind cannot be compared with one of the new.
        machine.keep(replace(data, score=None, without_gain=0) if "score" in self._changed else data)
        self._report.note(f"{self._title} goes on with its state")

    def _timers(self) -> None:
        """A deadline stands for as long as its node has a timeout. One that is new counts from now."""
        state, step, node = self._state, self._step, self._node
        if node.remind is None:
            state.disarm(step.path, TimerKind.REMIND)
        if not isinstance(self._doing, MachineAttempt) or self._doing.cut_by is not None:
            return
        if node.remind is not None and self._was.remind is None:
            state.arm(step, TimerKind.REMIND, state.now + node.remind.after)
        if node.timeout is None and state.disarm(step.path, TimerKind.TIMEOUT):
            step.timeout = None
            self._report.note(f"{self._title} no longer has a deadline")
        elif node.timeout is not None and step.timeout is None:
            try:
                step.timeout = deadline("timeout", node.timeout, state.now, partial(step.own_names, state))
            except ExpressionError:
                self._report.refuse(f"the new `timeout` of {self._title} fails on this run's data")
            else:
                state.arm(step, TimerKind.TIMEOUT, step.timeout.at)

    def _tell(self) -> None:
        state, doing = self._state, self._doing
        if isinstance(doing, MachineAttempt):
            doing = state.frames.get(doing.child)
        if isinstance(doing, Sleeping):
            what = "sleeps on until the same moment"
        elif isinstance(doing, Waiting):
            kept = "votes" if self._node.type == "human_approval" else "queued messages"
            until = "" if state.deadline(doing.path) is None else " until its deadline"
            what = f"waits on{until}, and keeps its {kept}"
        elif isinstance(doing, LocalChild):
            what = "waits on for its child run, which keeps its own document"
        elif isinstance(doing, Held):
            what = "stays held until an operator resolves it"
        elif isinstance(doing, EffectAttempt) and doing.placed is not None:
            what = "is running, and finishes this attempt as it began"
        else:
            return
        self._report.note(f"{self._title} {what}")
