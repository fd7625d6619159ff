"""`agent`: a model that may call tools, skills and workflows. Each turn and each call is a step."""

import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, cast

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from cellmesh.dsl.expr import ExpressionError, Template
from cellmesh.dsl.faults import quoted, suggestion
from cellmesh.dsl.model import ERROR, TIMEOUT, Budget, Node, OfType, Outcomes, Sees
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, NotJson
from cellmesh.executors.agent_calls import (
    CALL,
    CallApproval,
    CallChecks,
    CallGate,
    WorkflowCall,
    matches,
    objection,
    told,
)
from cellmesh.executors.conversation import (
    Conversation,
    Invocation,
    Offer,
    Source,
    Stage,
    as_text,
    read_json,
    readable,
)
from cellmesh.executors.machine import (
    EXHAUSTED,
    OVER_BUDGET,
    REFUSED,
    Answer,
    Declined,
    Effect,
    EffectKind,
    Executor,
    Fault,
    Inline,
    Names,
    Next,
    Perform,
    Result,
    Together,
    Turn,
    failure,
)
from cellmesh.executors.replies import Reply
from cellmesh.executors.skill import RequiredCode
from cellmesh.executors.tool import DESCRIBE, name_faults

MAX_TURNS = 200
MAX_TOOLS = 128
MAX_CALLS_PER_TURN = 64

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
_ROLES = ("user", "assistant", "tool", "system", "developer")
_OWN_STEPS = ("approve", "gate", *EffectKind)
_OF_A_CALL = Sees((CALL,))


class Agent(Executor, frozen=True, kw_only=True):
    """Ask a model, and make the calls that it asks for."""

    inline: ClassVar[bool] = True
    passes_results_on: ClassVar[bool] = True

    model: str
    prompt: Template | None = None
    system: Template | None = None
    messages: Annotated[
        Template | None, Meta(description="Earlier turns, as an agent's output has them.")
    ] = None
    tools: tuple[str, ...] = ()
    skills: tuple[Annotated[str, Meta(min_length=1, max_length=255)], ...] = ()
    code: RequiredCode = ()
    workflows: tuple[Annotated[Node, OfType("subgraph", WorkflowCall, "workflow"), _OF_A_CALL], ...] = ()
    max_concurrency: Annotated[
        int, Meta(ge=1, le=MAX_CALLS_PER_TURN, description="Calls of one turn that run side by side.")
    ] = 1
    gate: Annotated[Node | None, OfType("gate", CallGate), _OF_A_CALL] = None
    approve: Annotated[Node | None, OfType("human_approval", CallApproval), _OF_A_CALL] = None
    output_schema: Schema | None = None
    max_turns: int = 10
    max_tokens: int | None = None
    """What the model may write, over all turns."""
    budget: Budget = Budget()

    def faults(self) -> Iterator[tuple[str, str]]:
        if self.prompt is None and self.messages is None:
            yield "prompt", "an agent needs 'prompt', 'messages' or both"
        if not 1 <= self.max_turns <= MAX_TURNS:
            yield "max_turns", f"`max_turns` must be from 1 to {MAX_TURNS}"
        if self.max_tokens is not None and self.max_tokens < 1:
            yield "max_tokens", "`max_tokens` must be at least 1"
        if self.code and not self.skills:
            yield "code", "`code` is for the agent's `skills`, and it has none"
        names = [*self.tools, *self.skills, *(node.id for node in self.workflows)]
        if len(names) > MAX_TOOLS:
            yield "tools", f"an agent takes at most {MAX_TOOLS} tools, skills and workflows"
            return
        for name in self.tools:
            yield from name_faults("tools", name)
        yield from self._workflow_faults()
        for node in self._controls():
            for pattern in cast(CallGate | CallApproval, node.settings).calls:
                if not any(matches((pattern,), name) for name in names):
                    hint = suggestion(pattern, names) or "name one of its `tools`, `skills` or `workflows`"
                    yield node.id, f"{quoted(pattern)} in `calls` matches nothing that it may call: {hint}"

    def outcomes(self) -> Outcomes:
        return Outcomes(bad=(EXHAUSTED,))

    def checks(self) -> CallChecks | None:
        return CallChecks(nodes=controls) if (controls := self._controls()) else None

    def supplied(self, output: Json) -> Json:
        """An operator gives the whole output, or the answer alone."""
        if self.output_schema is None:
            return output
        faults = self.output_schema.faults(output)
        if isinstance(output, dict) and "value" in output:
            if not (of_value := self.output_schema.faults(output["value"])):
                return {"text": as_text(output["value"]), **output}
            if faults or output.keys() >= {"text", "value"}:
                faults = of_value
        if faults:
            raise Declined(f"the answer does not fit the agent's `output_schema`: {'; '.join(faults)}")
        return {"text": as_text(output), "value": output}

    def required_code(self) -> tuple[str, ...]:
        return self.code

    def spending_limit(self) -> Budget:
        return self.budget

    def needs(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.MODEL, self.model), *map(_effect, self._described()))

    def arguments(self, given: Json, names: Names) -> Json:
        asked = {"system": None if self.system is None else self.system.render(names)}
        if self.messages is not None:
            asked["messages"] = _checked(self.messages.render(names))
        if self.prompt is not None:
            asked["prompt"] = self.prompt.render(names)
        elif not asked["messages"]:
            raise ExpressionError("`messages` is empty and there is no `prompt`, so there is nothing to ask")
        return asked

    def start(self, turn: Turn) -> Result | Next:
        state = Conversation(tuple(turn.arguments.get("messages", ())), self._described())
        if "prompt" in turn.arguments:
            if turn.arguments["prompt"] is None and turn.workflow.format > 1:
                return failure("`prompt` is null, so there is nothing to ask: check the value that it reads")
            state = state.saying({"role": "user", "content": as_text(turn.arguments["prompt"])})
        for node in self.workflows:
            workflow = turn.workflow.subgraphs[node.id]
            inputs = workflow.inputs and workflow.inputs.source
            schema = {"type": "object", "properties": {}} | (inputs if isinstance(inputs, dict) else {})
            if "object" not in schema["type"]:
                return failure(f"a model cannot call {workflow.name}: its `inputs` must be of type object")
            description = {"description": workflow.description, "parameters": schema}
            state = state.offering(Offer(Source.WORKFLOW, node.id), workflow.name, description)
        return self._next(turn, state)

    def resume(self, turn: Turn, state: Conversation, answer: Answer) -> Result | Next:
        results = answer if isinstance(answer, list) else [answer]
        if state.undescribed:
            return self._learn(turn, state, results[0])
        return self._staged(turn, state, results) if state.group else self._replied(turn, state, results[0])

    def _workflow_faults(self) -> Iterator[tuple[str, str]]:
        names = [node.id for node in self.workflows]
        for name in dict.fromkeys(names):
            if names.count(name) > 1:
                yield "workflows", f"{quoted(name)} is in `workflows` twice"
            if name in _OWN_STEPS:
                yield "workflows", f"an agent has a step {quoted(name)} of its own: rename the workflow"

    def _controls(self) -> tuple[Node, ...]:
        return tuple(node for node in (self.gate, self.approve) if node is not None)

    def _described(self) -> tuple[Offer, ...]:
        """What only a cell can describe."""
        tools = (Offer(Source.TOOL, name) for name in self.tools)
        return tuple(dict.fromkeys((*tools, *(Offer(Source.SKILL, name) for name in self.skills))))

    def _next(self, turn: Turn, state: Conversation) -> Result | Next:
        """Ask for a description, take calls a stage further, or else give the model its turn."""
        if state.undescribed:
            offer = state.undescribed[0]
            return _performing(state, _effect(offer, DESCRIBE), {} if offer.source is Source.TOOL else None)
        while state.calls:
            state = state if state.group else state.grouping(self.max_concurrency, turn.workflow.format)
            if steps := [self._step(turn, state.stage, each) for each in self._due(state)]:
                alone = steps[0] if len(steps) == 1 else None
                return Next(state, alone if isinstance(alone, Perform) else Together(tuple(steps)))
            state = _past_stage(state)
        return self._ask(turn, state)

    def _due(self, state: Conversation) -> list[Invocation]:
        """The calls of the group that have a step at its stage."""
        unanswered = [each for each in state.group if isinstance(each, Invocation)]
        if state.stage is Stage.CALL:
            return unanswered
        control = self.gate if state.stage is Stage.GATE else self.approve
        return [each for each in unanswered if control is not None and _covers(control, each.offer)]

    def _step(self, turn: Turn, stage: Stage, call: Invocation) -> Perform | Inline:
        offer, names = call.offer, {CALL: {"name": call.offer.name, "arguments": call.arguments}}
        if stage is Stage.GATE:
            return Inline(call.index, cast(Node, self.gate), names)
        if stage is Stage.APPROVAL:
            node = cast(Node, self.approve)
            return Inline(
                call.index, node, names, cast(CallApproval, node.settings).wanted({**turn.names, **names})
            )
        if offer.source is Source.WORKFLOW:
            return Inline(call.index, next(node for node in self.workflows if node.id == offer.name), names)
        return Perform(call.index, _effect(offer), call.arguments)

    def _staged(self, turn: Turn, state: Conversation, results: list[Result]) -> Result | Next:
        answers: dict[int, str] = {}
        for call, result in zip(self._due(state), results, strict=True):
            if state.stage is not Stage.CALL:
                answers |= {call.index: objection(result)} if result.fault else {}
            elif (answer := told(call.offer.source, result)) is None:
                return _failing(state, result.error, result)
            else:
                answers[call.index] = answer
        if state.stage is Stage.CALL:
            state = replace(
                state, usage=replace(state.usage, tool_calls=state.usage.tool_calls + len(results))
            )
        return self._next(turn, _past_stage(state.answering(answers)))

    def _learn(self, turn: Turn, state: Conversation, result: Result) -> Result | Next:
        offer, state = state.undescribed[0], replace(state, undescribed=state.undescribed[1:])
        if result.outcome == REFUSED:
            return self._next(turn, state)
        if result.fault is not None:
            return _failing(state, result.error, result)
        if offer.source is Source.SKILL:
            schema = result.output["parameters"]
            if schema.get("additionalProperties") is False:
                offer = replace(offer, takes=tuple(schema["properties"]))
            if any(_covers(control, offer) for control in self._controls()):
                try:
                    offer = offer.typed(schema)
                except ValueError as error:
                    why = f"the arguments of {offer.name!r} cannot be checked before they are judged: {error}"
                    return _failing(state, why)
        return self._next(turn, state.offering(offer, offer.name, result.output))

    def _input(self, turn: Turn, state: Conversation) -> dict[str, Json]:
        tools = {"tools": list(state.functions)} if state.functions else {}
        return {"messages": [*self._system(turn), *state.messages], **tools}

    def _ask(self, turn: Turn, state: Conversation) -> Result | Next:
        request = self._input(turn, state)
        if (left := self._tokens_left(state)) == 0:
            return _failing(state, f"the model gave no answer within max_tokens ({self.max_tokens})")
        if left is not None:
            request["max_tokens"] = left  # The provider works out the request's own limit from this.
        if self.output_schema is not None and turn.workflow.format > 1:
            request["output_schema"] = self.output_schema.source
        return _performing(state, Effect(EffectKind.MODEL, self.model), request)

    def _system(self, turn: Turn) -> list[Json]:
        parts = [] if turn.arguments["system"] is None else [as_text(turn.arguments["system"])]
        if self.output_schema is not None:
            schema = as_text(self.output_schema.source)
            parts.append(f"Give your final answer as JSON alone, to this schema: {schema}")
        return [{"role": "system", "content": "\n\n".join(parts)}] if parts else []

    def _replied(self, turn: Turn, state: Conversation, result: Result) -> Result | Next:
        if result.fault is not None:
            return _failing(state, result.error, result)
        try:
            reply = msgspec.convert(result.output, Reply)
        except msgspec.ValidationError as error:
            return _failing(state, f"the output of a model's turn is not a reply: {error}")
        if mend := turn.workflow.format > 1:
            reply = replace(reply, calls=state.told_apart(reply.calls))
        said = replace(reply, calls=list(map(readable, reply.calls))) if mend else reply
        state = replace(state.saying(said.echoed()), usage=(usage := state.usage.adding(reply)))
        value, unfinished = self._read(turn, reply)
        if not unfinished:
            output = {"text": reply.text, "value": value, "usage": usage.output()}
            if turn.workflow.format > 1:
                output["messages"] = list(state.messages)
            return Result(output, tokens=usage.total_tokens)
        if usage.turns == self.max_turns:
            error_text = f"the model gave no answer within max_turns ({self.max_turns}): {unfinished}"
            return _failing(state, error_text)
        if not reply.calls:
            again = {"role": "user", "content": f"Answer again with JSON alone: {unfinished}"}
            return self._ask(turn, state.saying(again))
        # A call whose result no turn will read is an effect for nothing.
        if self._tokens_left(state) == 0:
            return self._ask(turn, state)
        if (short := turn.shortfall(self.model, self._input(turn, state))) is not None:
            return _failing(state, short.error, short)
        if len(reply.calls) > MAX_CALLS_PER_TURN:
            return _failing(
                state, f"the model asked for more than {MAX_CALLS_PER_TURN} tool calls in one turn"
            )
        return self._next(turn, replace(state, calls=tuple(reply.calls)))

    def _tokens_left(self, state: Conversation) -> int | None:
        return None if self.max_tokens is None else max(0, self.max_tokens - state.usage.output_tokens)

    def _read(self, turn: Turn, reply: Reply) -> tuple[Json, str]:
        """The answer's value, and what is wrong with it."""
        if reply.calls:
            return None, "it still asked for tools"
        if self.output_schema is None:
            return None, ""
        fenced = _FENCED.fullmatch(reply.text.strip())
        try:
            value = read_json(fenced[1] if fenced else reply.text, turn.workflow.format)
        except NotJson as error:
            return None, f"the answer is {error}"
        faults = "; ".join(self.output_schema.faults(value))
        return value, faults and f"the answer does not fit the schema: {faults}"


def _covers(control: Node, offer: Offer) -> bool:
    return matches(cast(CallGate | CallApproval, control.settings).calls, offer.name)


def _effect(offer: Offer, op: str = "") -> Effect:
    return Effect(EffectKind(offer.source.value), offer.name, op)


def _performing(state: Conversation, effect: Effect, arguments: Json) -> Next:
    return Next(replace(state, steps=state.steps + 1), Perform(state.steps, effect, arguments))


def _past_stage(state: Conversation) -> Conversation:
    return state.telling() if state.stage is Stage.CALL else replace(state, stage=Stage(state.stage + 1))


def _failing(state: Conversation, error: str, cause: Result | None = None) -> Result:
    """The step that failed has used its retries, so the node as a whole must not be tried again."""
    types = cause.types if cause else ()
    outcome = EXHAUSTED if OVER_BUDGET in types else TIMEOUT if cause and cause.outcome == TIMEOUT else ERROR
    return Result(None, outcome, Fault.REJECTED, error, tokens=state.usage.total_tokens, types=types)


def _checked(messages: Json) -> list[Json]:
    """Null is no messages, as the state of a chat is before its first turn."""
    if not isinstance(messages, list | None):
        raise ExpressionError("`messages` must be a list, such as the `messages` of an agent's output")
    for number, message in enumerate(messages or (), 1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ExpressionError(
                f"item {number} of `messages` must be a map whose `role` is one of {', '.join(_ROLES)}"
            )
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            raise ExpressionError(f"item {number} of `messages` needs `content`: text, or a list of parts")
    return messages or []
