"""A mock file, checked against its workflow and turned into the table that a mocked run journals."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, TypeAlias, cast

import msgspec
from msgspec import Meta, Struct

from cellmesh.coordinator.core.substitutes import Canned, MockTable, Trouble, can_be_mocked, effect_name
from cellmesh.coordinator.nesting import Nesting
from cellmesh.dsl.convert import Context, convert
from cellmesh.dsl.data import parse_text
from cellmesh.dsl.expr import Template
from cellmesh.dsl.faults import DocumentError, Findings, Place, TooManyFaults, choices, quoted, suggestion
from cellmesh.dsl.model import Node, OneOrMany, Workflow
from cellmesh.dsl.shapes import shape_of
from cellmesh.dsl.values import Json
from cellmesh.executors.agent import Agent
from cellmesh.executors.machine import Effect, EffectKind, Executor
from cellmesh.executors.tool import DESCRIBE

_DESCRIPTION = Canned({"description": "", "parameters": {"type": "object"}})


class Mock(Struct, frozen=True):
    output: Template | None = None
    outcome: str | None = None
    error: Trouble | None = None
    message: str = ""
    type: str = ""

    def __post_init__(self) -> None:
        if self.type and self.error is None:
            raise ValueError("`type` names the exception of an `error`: add one, such as `error: transient`")
        if self.error is not None and (self.output is not None or self.outcome is not None):
            raise ValueError("a mock with `error` has no `output` or `outcome`: write a list for several")


_Section: TypeAlias = dict[str, Annotated[tuple[Mock, ...], OneOrMany(), Meta(min_length=1)]]


class MockFile(Struct, frozen=True):
    nodes: _Section = {}
    skills: _Section = {}
    tools: _Section = {}
    models: _Section = {}
    services: _Section = {}

    def of(self, kind: EffectKind) -> _Section:
        return cast(_Section, getattr(self, f"{kind}s"))


class _Call(Struct, forbid_unknown_fields=True):
    name: str
    arguments: Json = {}


class _Reply(Struct, forbid_unknown_fields=True):
    """A model's turn, as a mock file writes it."""

    text: str = ""
    calls: list[_Call] = []
    input_tokens: int = 0
    output_tokens: int = 0


def mock_table(text: str, origin: str, workflow: Workflow, real: tuple[EffectKind, ...] = ()) -> MockTable:
    """`origin` names the file in faults. What is `real` needs no mock. Raises `DocumentError`."""
    parsed, findings, table = parse_text(text, origin), Findings(), MockTable(2)
    with suppress(TooManyFaults):
        file = convert(shape_of(MockFile), {} if parsed.data is None else parsed.data, (), Context(findings))
        if not findings:
            nesting = Nesting(workflow)
            nodes, effects = _nodes(file, nesting, findings), _effects(file, nesting, findings, real)
            table = MockTable(2, dict(nodes), dict(effects), real=real)
    if faults := parsed.all_faults(findings):
        raise DocumentError(faults)
    return table


def _nodes(file: MockFile, nesting: Nesting, findings: Findings) -> Iterator[tuple[str, tuple[Canned, ...]]]:
    starting: dict[str, list[Node]] = {}
    for node in nesting.everywhere:
        starting.setdefault(node.id.partition("/")[0], []).append(node)
    for name, sequence in file.nodes.items():
        place = ("nodes", name)
        named = [chain[-1] for chain in nesting.find(name, starting.get(name.partition("/")[0], ()))]
        if not named:
            hint = suggestion(name, starting) if findings.wants_hints() else ""
            findings.add(place, f"the workflow has no node {quoted(name)}", hint, at_key=True)
        elif not (nodes := [node for node in named if can_be_mocked(node)]):
            message = f"{quoted(name)} is a {named[0].type}, which has no effect and waits for nothing"
            findings.add(place, message, "mock the nodes before it or inside it", at_key=True)
        else:
            each = [{*(it.good or ()), *it.bad} for it in (node.settings.outcomes() for node in nodes)]
            yield name, _canned(sequence, place, sorted(set.intersection(*each)), findings)


def _effects(
    file: MockFile, nesting: Nesting, findings: Findings, real: tuple[EffectKind, ...]
) -> Iterator[tuple[str, tuple[Canned, ...]]]:
    used = {effect for node in nesting.everywhere for effect in cast(Executor, node.settings).needs()}
    agents = (node.settings for node in nesting.everywhere if isinstance(node.settings, Agent))
    offered = dict.fromkeys(name for agent in agents for name in agent.skills)
    for kind in EffectKind:
        known = dict.fromkeys(sorted(effect.name for effect in used if effect.kind is kind))
        for name in {EffectKind.TOOL: known, EffectKind.SKILL: offered}.get(kind, ()):
            if kind not in real or name in file.of(kind):
                yield effect_name(Effect(kind, name, DESCRIBE)), (_DESCRIPTION,)
        for name, sequence in file.of(kind).items():
            place = (f"{kind}s", name)
            if name not in known:
                hint = suggestion(name, known) if findings.wants_hints() else ""
                findings.add(place, f"the workflow uses no {kind} {quoted(name)}", hint, at_key=True)
                continue
            canned = _canned(sequence, place, [], findings)
            if kind is EffectKind.MODEL:
                canned = tuple(_turn(each, (*place, index), findings) for index, each in enumerate(canned))
            yield Effect(kind, name).offer, canned


def _canned(
    sequence: tuple[Mock, ...], place: Place, outcomes: list[str], findings: Findings
) -> tuple[Canned, ...]:
    for index, each in enumerate(sequence):
        if each.outcome is not None and each.outcome not in outcomes:
            hint = choices(each.outcome, outcomes) or "`outcome` goes under `nodes`"
            findings.add((*place, index), f"it cannot end as {quoted(each.outcome)}", hint)
        for read in each.output.reads if each.output else ():
            if read.name != "arguments":
                hint = "a mock can read only `arguments`"
                findings.add((*place, index), f"unknown name {quoted(read.name)}", hint)
        for call in each.output.unknown_functions if each.output else ():
            findings.add((*place, index), f"unknown function {quoted(call.name)}")
    return tuple(
        Canned(each.output and each.output.source, each.outcome, each.error, each.message, each.type)
        for each in sequence
    )


def _turn(canned: Canned, place: Place, findings: Findings) -> Canned:
    """Fills in what an endpoint would add. Plain text is an answer that calls no tool."""
    if canned.error is not None:
        return canned
    try:
        reply = msgspec.convert(
            {"text": canned.output} if isinstance(canned.output, str) else canned.output, _Reply
        )
    except msgspec.ValidationError as error:
        findings.add(place, f"a model's output is text, or a map with `text` and `calls`: {error}")
        return canned
    calls = [
        {"id": f"call-{number}", "name": call.name, "arguments": msgspec.json.encode(call.arguments).decode()}
        for number, call in enumerate(reply.calls, 1)
    ]
    return Canned({**msgspec.structs.asdict(reply), "calls": calls})
