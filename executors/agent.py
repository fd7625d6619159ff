"""`agent`: a model that may call tools. Each turn and each call is a step of its own."""

import re
from collections.abc import Container, Iterator
from itertools import count
from typing import ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from cellmesh.dsl.expr import Template
from cellmesh.dsl.model import ERROR, TIMEOUT
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, NotJson, decode, plain
from cellmesh.executors.machine import (
    REFUSED,
    Effect,
    EffectKind,
    Executor,
    Fault,
    MachineState,
    Names,
    Next,
    Perform,
    Result,
    Turn,
)
from cellmesh.executors.replies import Call, Reply
from cellmesh.executors.tool import DESCRIBE, name_faults

MAX_TURNS = 200
MAX_TOOLS = 128
MAX_CALLS_PER_TURN = 64

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


class Usage(Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    turns: int = 0
    tool_calls: int = 0


class Conversation(MachineState, frozen=True):
    messages: tuple[Json, ...]
    undescribed: tuple[str, ...]
    """Tools whose descriptions are still to come. The first is being asked for."""
    tools: dict[str, str] = {}
    """By the name that the model knows. Nothing else is ever called."""
    functions: tuple[Json, ...] = ()
    calls: tuple[Call, ...] = ()
    """Those of the last turn that have no answer yet. The first is being made."""
    usage: Usage = Usage()
    steps: int = 0

    def performing(self, effect: Effect, arguments: Json) -> Next:
        return Next(replace(self, steps=self.steps + 1), Perform(self.steps, effect, arguments))

    def saying(self, *messages: Json) -> "Conversation":
        return replace(self, messages=(*self.messages, *messages))

    def answering(self, content: str) -> "Conversation":
        told = self.saying({"role": "tool", "tool_call_id": self.calls[0].id, "content": content})
        return replace(told, calls=self.calls[1:])

    def failing(self, error: str, cause: Result | None = None) -> Result:
        """The step that failed has used its retries, so the node as a whole must not be tried again."""
        outcome = TIMEOUT if cause and cause.outcome == TIMEOUT else ERROR
        tokens, types = self.usage.total_tokens, cause.types if cause else ()
        return Result(None, outcome, Fault.REJECTED, error, tokens=tokens, types=types)


class Agent(Executor, frozen=True, kw_only=True):
    inline: ClassVar[bool] = True

    model: str
    prompt: Template
    system: Template | None = None
    tools: tuple[str, ...] = ()
    output_schema: Schema | None = None
    max_turns: int = 10
    max_tokens: int | None = None
    """What the model may write, over all turns."""

    def faults(self) -> Iterator[tuple[str, str]]:
        if not 1 <= self.max_turns <= MAX_TURNS:
            yield "max_turns", f"`max_turns` must be from 1 to {MAX_TURNS}"
        if self.max_tokens is not None and self.max_tokens < 1:
            yield "max_tokens", "`max_tokens` must be at least 1"
        if len(self.tools) > MAX_TOOLS:
            yield "tools", f"an agent takes at most {MAX_TOOLS} tools"
        for name in self.tools:
            yield from name_faults("tools", name)

    def needs(self) -> tuple[Effect, ...]:
        return (Effect(EffectKind.MODEL, self.model), *(Effect(EffectKind.TOOL, name) for name in self.tools))

    def arguments(self, given: Json, names: Names) -> Json:
        system = None if self.system is None else self.system.render(names)
        return {"system": system, "prompt": self.prompt.render(names)}

    def start(self, turn: Turn) -> Result | Next:
        system = [] if turn.arguments["system"] is None else [_text(turn.arguments["system"])]
        if self.output_schema is not None:
            system.append(
                f"Give your final answer as JSON alone, to this schema: {_text(self.output_schema.source)}"
            )
        messages = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        messages.append({"role": "user", "content": _text(turn.arguments["prompt"])})
        return self._next(Conversation(tuple(messages), tuple(dict.fromkeys(self.tools))))

    def resume(self, turn: Turn, state: Conversation, answer: Result) -> Result | Next:
        if state.undescribed:
            return self._described(state, answer)
        return self._called(state, answer) if state.calls else self._replied(state, answer)

    def _next(self, state: Conversation) -> Result | Next:
        """Ask for a tool's description, make a call, or else give the model its turn."""
        if state.undescribed:
            return state.performing(Effect(EffectKind.TOOL, state.undescribed[0], DESCRIBE), {})
        while state.calls:  # The model hears of mistakes that it can mend, and of no others.
            call = state.calls[0]
            if call.name not in state.tools:
                state = state.answering(f"Error: there is no tool {call.name!r} that you may use.")
                continue
            try:
                arguments = plain(decode(call.arguments or "{}"))
                return state.performing(Effect(EffectKind.TOOL, state.tools[call.name]), arguments)
            except NotJson as error:
                state = state.answering(f"Error in the arguments: {error}")
        request: dict[str, Json] = {"messages": list(state.messages)}
        if state.functions:
            request["tools"] = list(state.functions)
        if (left := self._tokens_left(state)) == 0:
            return state.failing(f"the model gave no answer within max_tokens ({self.max_tokens})")
        if left is not None:
            request["max_tokens"] = left  # The provider works out the request's own limit from this.
        return state.performing(Effect(EffectKind.MODEL, self.model), request)

    def _described(self, state: Conversation, result: Result) -> Result | Next:
        name, state = state.undescribed[0], replace(state, undescribed=state.undescribed[1:])
        if result.outcome == REFUSED:
            return self._next(state)
        if result.fault is not None:
            return state.failing(result.error, result)
        alias = _alias(name, state.tools)
        function = {"type": "function", "function": {"name": alias, **result.output}}
        return self._next(
            replace(state, tools={**state.tools, alias: name}, functions=(*state.functions, function))
        )

    def _called(self, state: Conversation, result: Result) -> Result | Next:
        state = replace(state, usage=replace(state.usage, tool_calls=state.usage.tool_calls + 1))
        if result.fault is None:
            return self._next(state.answering(_text(result.output)))
        if result.outcome == REFUSED:
            return self._next(state.answering("Error: policy forbids this call."))
        if result.fault == Fault.REJECTED and result.outcome == ERROR:
            return self._next(state.answering(f"Error: {result.error}"))
        # Told of a call that may have happened, the model would repeat it under a new effect key.
        return state.failing(result.error, result)

    def _replied(self, state: Conversation, result: Result) -> Result | Next:
        if result.fault is not None:
            return state.failing(result.error, result)
        try:
            reply = msgspec.convert(result.output, Reply)
        except msgspec.ValidationError as error:
            return state.failing(f"the output of a model's turn is not a reply: {error}")
        read = state.usage.input_tokens + reply.input_tokens
        written = state.usage.output_tokens + reply.output_tokens
        usage = Usage(read, written, read + written, state.usage.turns + 1, state.usage.tool_calls)
        state = replace(state, usage=usage)
        value, unfinished = (None, "it still asked for tools") if reply.calls else self._read(reply.text)
        if not unfinished:
            output = {"text": reply.text, "value": value, "usage": asdict(usage)}
            return Result(output, tokens=usage.total_tokens)
        if usage.turns == self.max_turns:
            return state.failing(
                f"the model gave no answer within max_turns ({self.max_turns}): {unfinished}"
            )
        if not reply.calls:
            again = {"role": "user", "content": f"Answer again with JSON alone: {unfinished}"}
            return self._next(state.saying(reply.echoed(), again))
        if self._tokens_left(state) == 0:  # A call whose result no turn will read is an effect for nothing.
            return self._next(state)
        if len(reply.calls) > MAX_CALLS_PER_TURN:
            return state.failing(f"the model asked for more than {MAX_CALLS_PER_TURN} tool calls in one turn")
        return self._next(replace(state.saying(reply.echoed()), calls=tuple(reply.calls)))

    def _tokens_left(self, state: Conversation) -> int | None:
        return None if self.max_tokens is None else max(0, self.max_tokens - state.usage.output_tokens)

    def _read(self, text: str) -> tuple[Json, str]:
        """The answer's value, and what is wrong with it."""
        if self.output_schema is None:
            return None, ""
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = plain(decode(fenced[1] if fenced else text))
        except NotJson as error:
            return None, f"the answer is {error}"
        faults = "; ".join(self.output_schema.faults(value))
        return value, faults and f"the answer does not fit the schema: {faults}"


def _alias(name: str, taken: Container[str]) -> str:
    """Endpoints accept up to 64 ASCII letters, digits, `_` and `-` as a function's name."""
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60]
    alias, suffixes = stem, count(2)
    while alias in taken:
        alias = f"{stem}_{next(suffixes)}"
    return alias


def _text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
