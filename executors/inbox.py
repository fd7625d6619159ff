"""`inbox`: wait for a message."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta, field

from cellmesh.dsl.expr import Expression, ExpressionError, Template
from cellmesh.dsl.model import DEFAULT, ERROR, OK, TIMEOUT, Outcomes, Sees
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, decode
from cellmesh.executors.details import InboxWait, LinkWait
from cellmesh.executors.forms import filled_in
from cellmesh.executors.machine import (
    Captured,
    Declined,
    Executor,
    MachineState,
    Names,
    Next,
    Result,
    Subscription,
    Turn,
    Wait,
    bad_expression,
)
from cellmesh.journal.records import Kind, Record

MAX_AGENT = 255


class InboxState(MachineState, frozen=True):
    names: Captured
    """What `match` reads, as it was when the wait began."""


class Inbox(Executor, frozen=True, kw_only=True):
    """Take a message from an agent's inbox or, with `link`, one that is sent to this step's handle."""

    waits: ClassVar[bool] = True

    agent: Annotated[Template | None, Meta(description="Whose inbox.")] = None
    match: Annotated[Expression | None, Sees(("message",))] = None
    link: bool = False
    choices: tuple[Annotated[str, Meta(min_length=1, max_length=255)], ...] = field(
        default=(), name="outcomes"
    )
    form: Schema | None = None
    context: Annotated[Template | None, Meta(description="What a resume must state, key by key.")] = None

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.link == (self.agent is not None):
            yield "agent", "an inbox needs exactly one of `agent` and `link: true`"
        for key, given in (("outcomes", self.choices), ("form", self.form), ("context", self.context)):
            if given and not self.link:
                yield key, f"`{key}` goes with `link: true`"
        for choice in self.choices:
            if choice in (ERROR, TIMEOUT, DEFAULT):
                yield "outcomes", f"`case: {choice}` has a meaning of its own: name this outcome otherwise"

    def outcomes(self) -> Outcomes:
        return Outcomes(good=self.choices or (OK,))

    def pauses(self) -> bool:
        return True

    def has_handle(self) -> bool:
        return self.link

    def offered(self) -> dict[str, Json]:
        """What the holder of a link may answer."""
        return {"outcomes": list(self.choices), "form": self.form and self.form.source}

    def arguments(self, given: Json, names: Names) -> Json:
        if self.agent is None:
            context = None if self.context is None else self.context.render(names)
            if self.context is not None and not isinstance(context, dict):
                raise ExpressionError("`context` must be a map")
            return {**self.offered(), "context": context}
        agent = self.agent.render(names)
        if not (isinstance(agent, str) and 0 < len(agent) <= MAX_AGENT and agent.isprintable()):
            raise ExpressionError(f"`agent` must be text of 1 to {MAX_AGENT} printable characters")
        return {"agent": agent}

    def supplied(self, output: Json) -> Json:
        return output if self.form is None else filled_in(self.form, output)

    def start(self, turn: Turn) -> Next:
        state = InboxState(Captured({} if self.match is None else turn.names))
        return Next(state, Wait(LinkWait() if self.link else InboxWait(turn.arguments["agent"])))

    def subscription(self, turn: Turn, state: InboxState) -> Subscription | None:
        return None if self.link else Subscription(turn.arguments["agent"], self.match, state.names.names)

    def take(self, turn: Turn, state: InboxState, record: Record) -> Result:
        if record.kind is not Kind.MESSAGE:
            raise Declined("this step waits for a message")
        allowed = self.choices or (OK,)
        outcome = record.outcome or (allowed[0] if len(allowed) == 1 else "")
        if outcome not in allowed:
            raise Declined(f"the outcome must be one of: {', '.join(allowed)}")
        message = decode(record.payload or b"null")
        if self.form is not None:
            message = filled_in(self.form, message)
        try:
            if not Subscription("", self.match, state.names.names).wants(message):
                raise Declined("the message does not satisfy `match`")
        except ExpressionError as error:
            return bad_expression(f"`match` failed: {error}")
        return Result(message, outcome)
