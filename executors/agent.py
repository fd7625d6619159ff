"""`agent`: a model that may call tools. Each turn and each call is a step of its own."""

import re
from collections.abc import Generator, Iterator
from itertools import count
from typing import ClassVar, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from cellmesh.dsl.expr import Template
from cellmesh.dsl.model import ERROR, TIMEOUT
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, NotJson, decode, plain
from cellmesh.executors.machine import (
    REFUSED,
    Command,
    Effect,
    EffectKind,
    Executor,
    Fault,
    Machine,
    Names,
    Perform,
    Result,
    Turn,
)
from cellmesh.executors.tool import DESCRIBE, name_faults

MAX_TURNS = 200
MAX_TOOLS = 128
MAX_CALLS_PER_TURN = 64

_T = TypeVar("_T")
_Steps: TypeAlias = Generator[Command, Result, _T]
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


class Call(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    arguments: str
    """As the model wrote them, so perhaps not JSON."""
    extra_content: dict[str, Json] | None = None
    """What an endpoint wants back with the call, such as the signature of the model's reasoning."""

    def echoed(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        extra = {} if self.extra_content is None else {"extra_content": self.extra_content}
        return {"id": self.id, "type": "function", "function": function, **extra}


class Reply(Struct, frozen=True, omit_defaults=True):
    """The output of a model's step. It has text, calls or both."""

    text: str
    calls: list[Call]
    input_tokens: int
    output_tokens: int
    """With the tokens of its reasoning."""
    send_back: dict[str, Json] | None = None
    """The fields of the message that hold the model's reasoning. No reply of format 1 has them."""

    def echoed(self) -> Json:
        """The reply as a message of the next request."""
        calls = {"tool_calls": [call.echoed() for call in self.calls]} if self.calls else {}
        return {"role": "assistant", "content": self.text, **calls, **(self.send_back or {})}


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

    def run(self, turn: Turn) -> Machine:
        return _Conversation(self, turn.arguments).run()


class _Failed(Exception):
    def __init__(self, error: str, outcome: str = ERROR) -> None:
        super().__init__(error)
        self.outcome = TIMEOUT if outcome == TIMEOUT else ERROR


class _Conversation:
    def __init__(self, agent: Agent, opening: Json) -> None:
        self.agent = agent
        self.indexes = count()
        self.tools: dict[str, str] = {}
        """By the name that the model knows. Nothing else is ever called."""
        self.functions: list[Json] = []
        self.usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0, "turns": 0, "tool_calls": 0}
        system = [] if opening["system"] is None else [_text(opening["system"])]
        if agent.output_schema is not None:
            system.append(
                f"Give your final answer as JSON alone, to this schema: {_text(agent.output_schema.source)}"
            )
        self.messages: list[Json] = [{"role": "system", "content": "\n\n".join(system)}] if system else []
        self.messages.append({"role": "user", "content": _text(opening["prompt"])})

    def run(self) -> Machine:
        try:
            yield from self.describe_tools()
            text, value = yield from self.converse()
        except _Failed as failed:
            # The step that failed has used its retries, so the node as a whole must not be tried again.
            return Result(
                None, failed.outcome, Fault.REJECTED, str(failed), tokens=self.usage["total_tokens"]
            )
        return Result({"text": text, "value": value, "usage": self.usage}, tokens=self.usage["total_tokens"])

    def describe_tools(self) -> _Steps[None]:
        for name in dict.fromkeys(self.agent.tools):
            result = yield Perform(next(self.indexes), Effect(EffectKind.TOOL, name, DESCRIBE), {})
            if result.outcome == REFUSED:
                continue
            if result.fault is not None:
                raise _Failed(result.error, result.outcome)
            alias = self.alias(name)
            self.tools[alias] = name
            self.functions.append({"type": "function", "function": {"name": alias, **result.output}})

    def alias(self, name: str) -> str:
        """Endpoints accept up to 64 ASCII letters, digits, `_` and `-` as a function's name."""
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60]
        alias, suffixes = stem, count(2)
        while alias in self.tools:
            alias = f"{stem}_{next(suffixes)}"
        return alias

    def converse(self) -> _Steps[tuple[str, Json]]:
        unfinished = ""
        for turns_left in reversed(range(self.agent.max_turns)):
            reply = yield from self.ask()
            if reply.calls:
                unfinished = "it still asked for tools"
                # A call whose result no turn will read would be an effect for nothing.
                if turns_left and self.tokens_left() != 0:
                    yield from self.call_tools(reply)
                continue
            value, unfinished = self.read(reply.text)
            if not unfinished:
                return reply.text, value
            self.messages.append(reply.echoed())
            self.messages.append({"role": "user", "content": f"Answer again with JSON alone: {unfinished}"})
        raise _Failed(f"the model gave no answer within max_turns ({self.agent.max_turns}): {unfinished}")

    def tokens_left(self) -> int | None:
        limit = self.agent.max_tokens
        return None if limit is None else max(0, limit - self.usage["output_tokens"])

    def ask(self) -> _Steps[Reply]:
        request: dict[str, Json] = {"messages": list(self.messages)}
        if self.functions:
            request["tools"] = self.functions
        if (left := self.tokens_left()) == 0:
            raise _Failed(f"the model gave no answer within max_tokens ({self.agent.max_tokens})")
        if left is not None:
            request["max_tokens"] = left  # The provider works out the request's own limit from this.
        result = yield Perform(next(self.indexes), Effect(EffectKind.MODEL, self.agent.model), request)
        if result.fault is not None:
            raise _Failed(result.error, result.outcome)
        try:
            reply = msgspec.convert(result.output, Reply)
        except msgspec.ValidationError as error:
            raise _Failed(f"the output of a model's turn is not a reply: {error}") from None
        self.usage["turns"] += 1
        self.usage["input_tokens"] += reply.input_tokens
        self.usage["output_tokens"] += reply.output_tokens
        self.usage["total_tokens"] += reply.input_tokens + reply.output_tokens
        return reply

    def call_tools(self, reply: Reply) -> _Steps[None]:
        if len(reply.calls) > MAX_CALLS_PER_TURN:
            raise _Failed(f"the model asked for more than {MAX_CALLS_PER_TURN} tool calls in one turn")
        self.messages.append(reply.echoed())
        for call in reply.calls:
            content = yield from self.call_tool(call)
            self.messages.append({"role": "tool", "tool_call_id": call.id, "content": content})

    def call_tool(self, call: Call) -> _Steps[str]:
        """What the model is told. It hears of mistakes that it can mend, and of no others."""
        if call.name not in self.tools:
            return f"Error: there is no tool {call.name!r} that you may use."
        try:
            arguments = plain(decode(call.arguments or "{}"))
        except NotJson as error:
            return f"Error in the arguments: {error}"
        result = yield Perform(next(self.indexes), Effect(EffectKind.TOOL, self.tools[call.name]), arguments)
        self.usage["tool_calls"] += 1
        if result.fault is None:
            return _text(result.output)
        if result.outcome == REFUSED:
            return "Error: policy forbids this call."
        if result.fault == Fault.REJECTED and result.outcome == ERROR:
            return f"Error: {result.error}"
        # Told of a call that may have happened, the model would repeat it under a new effect key.
        raise _Failed(result.error, result.outcome)

    def read(self, text: str) -> tuple[Json, str]:
        """The answer's value, and what is wrong with it."""
        if self.agent.output_schema is None:
            return None, ""
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = plain(decode(fenced[1] if fenced else text))
        except NotJson as error:
            return None, f"the answer is {error}"
        faults = "; ".join(self.agent.output_schema.faults(value))
        return value, faults and f"the answer does not fit the schema: {faults}"


def _text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
