"""The state of an agent between two of its steps."""

import re
from enum import IntEnum, StrEnum
from functools import lru_cache
from itertools import count

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellmesh.dsl.formats import Format
from cellmesh.dsl.schemas import Schema
from cellmesh.dsl.values import Json, NotJson, checked_double, decode, encode, plain
from cellmesh.executors.machine import MachineState
from cellmesh.executors.replies import COST_DIGITS, Call, Reply


class Source(StrEnum):
    TOOL = "tool"
    SKILL = "skill"
    WORKFLOW = "workflow"


class Offer(Struct, frozen=True, array_like=True):
    """Something that the model may call, by the name that the document gives."""

    source: Source
    name: str
    takes: tuple[str, ...] | None = None
    """The only arguments that a skill may be given, if its schema is closed."""
    types: bytes | None = None
    """A JSON Schema that its arguments must fit before they are judged."""

    def typed(self, schema: Json) -> "Offer":
        """A skill may convert its arguments, as pydantic makes `true` of `"yes"`, and would then be called
        with other values than were judged. Raises `ValueError` if the schema cannot be checked."""
        _checker(types := encode(_without_patterns(schema)))
        return replace(self, types=types)


class Stage(IntEnum):
    """What a call goes through, in order."""

    GATE = 0
    APPROVAL = 1
    CALL = 2


class Invocation(Struct, frozen=True, omit_defaults=True):
    """A call that the model may make. What is judged and what is performed are both these arguments."""

    index: int
    """In the paths of its gate, its approval and itself."""
    offer: Offer
    arguments: Json


class Usage(Struct, frozen=True, omit_defaults=True):
    input_tokens: int = 0
    output_tokens: int = 0
    turns: int = 0
    tool_calls: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def adding(self, reply: Reply) -> "Usage":
        cost = self.cost if reply.cost is None else round((self.cost or 0) + reply.cost, COST_DIGITS)
        read, written = self.input_tokens + reply.input_tokens, self.output_tokens + reply.output_tokens
        return Usage(read, written, self.turns + 1, self.tool_calls, cost)

    def output(self) -> Json:
        names = ("input_tokens", "output_tokens", "total_tokens", "turns", "tool_calls", "cost")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class Conversation(MachineState, frozen=True):
    messages: tuple[Json, ...]
    """Without the agent's own system message."""
    undescribed: tuple[Offer, ...]
    """Those whose descriptions are still to come. The first is being asked for."""
    offers: dict[str, Offer] = {}
    """By the name that the model knows. Nothing else is ever called."""
    functions: tuple[Json, ...] = ()
    calls: tuple[Call, ...] = ()
    """Those of the last turn whose answers are not among the messages yet."""
    group: tuple[Invocation | str, ...] = ()
    """For the first of them, which go side by side: the call, or its answer once it has one."""
    stage: Stage = Stage.GATE
    usage: Usage = Usage()
    steps: int = 0

    def saying(self, *messages: Json) -> "Conversation":
        return replace(self, messages=(*self.messages, *messages))

    def offering(self, offer: Offer, known_as: str, description: dict[str, Json]) -> "Conversation":
        """Endpoints accept up to 64 ASCII letters, digits, `_` and `-` as a function's name."""
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", known_as)[:60]
        alias, suffixes = stem, count(2)
        while alias in self.offers:
            alias = f"{stem}_{next(suffixes)}"
        function = {"type": "function", "function": {"name": alias, **description}}
        return replace(self, offers={**self.offers, alias: offer}, functions=(*self.functions, function))

    def told_apart(self, calls: list[Call]) -> list[Call]:
        """Models repeat ids, and endpoints refuse a conversation in which an id stands for two calls."""
        if not calls:
            return calls
        answers = (message.get("tool_call_id") for message in self.messages)
        taken, numbers, distinct = {id for id in answers if isinstance(id, str)}, count(self.steps), []
        for call in calls:
            id = call.id
            while id in taken:
                id = f"call{next(numbers):05}"  # Mistral takes only nine letters and digits.
            taken.add(id)
            distinct.append(replace(call, id=id))
        return distinct

    def grouping(self, size: int, format: Format) -> "Conversation":
        """Begin the next calls. The model hears at once of the mistakes that it can mend."""
        indexes = count(self.steps)
        group: list[Invocation | str] = []
        for call in self.calls[:size]:
            if (offer := self.offers.get(call.name)) is None:
                group.append(f"Error: there is no tool {call.name!r} that you may use.")
                continue
            try:
                arguments = _arguments(call, offer, format)
            except NotJson as error:
                group.append(f"Error in the arguments: {error}")
            else:
                group.append(Invocation(next(indexes), offer, arguments))
        return replace(self, group=tuple(group), stage=Stage.GATE, steps=next(indexes))

    def answering(self, answers: dict[int, str]) -> "Conversation":
        """The answers are by index."""
        group = (each if isinstance(each, str) else answers.get(each.index, each) for each in self.group)
        return replace(self, group=tuple(group))

    def telling(self) -> "Conversation":
        """Once every call of the group has its answer."""
        answered = zip(self.calls, self.group, strict=False)
        told = ({"role": "tool", "tool_call_id": call.id, "content": answer} for call, answer in answered)
        return replace(self.saying(*told), calls=self.calls[len(self.group) :], group=())


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def read_json(text: str, format: Format) -> Json:
    """What a model wrote. Raises `NotJson`, which the model is told of."""
    return plain(decode(text, checked_double if format > 1 else None))


def readable(call: Call) -> Call:
    """Servers parse the arguments of earlier calls, and fail a request in which any are not JSON."""
    try:
        decode(call.arguments)
    except NotJson:
        return replace(call, arguments="{}")
    return call


def _arguments(call: Call, offer: Offer, format: Format) -> Json:
    """A tool's cell checks them against its schema. Raises `NotJson`."""
    arguments = read_json(call.arguments or "{}", format)
    if offer.source is not Source.TOOL and not isinstance(arguments, dict):
        raise NotJson("they must be an object")
    if offer.takes is not None and (unknown := [name for name in arguments if name not in offer.takes]):
        raise NotJson(f"there is no argument {unknown[0]!r}")
    if offer.types is not None and (faults := _checker(offer.types).faults(arguments)):
        raise NotJson("; ".join(faults))
    return arguments


@lru_cache(maxsize=256)
def _checker(schema: bytes) -> Schema:
    return Schema(decode(schema), string_formats=False)


def _without_patterns(schema: Json) -> Json:
    """They are written for Python's `re`, and the skill checks them itself."""
    if isinstance(schema, list):
        return list(map(_without_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept = (key for key, value in schema.items() if key != "pattern" or not isinstance(value, str))
    return {key: _without_patterns(schema[key]) for key in kept}
