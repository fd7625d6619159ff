"""The settings of nodes, and what a run may do."""

import pytest

import cellmesh
from cellmesh.cell.client import requests
from cellmesh.coordinator.core import pace, step
from cellmesh.coordinator.core.reports import closing
from cellmesh.dsl.faults import DocumentError
from cellmesh.dsl.load import load_data
from cellmesh.dsl.model import MAX_CASE
from cellmesh.dsl.values import MAX_COMPUTED_BYTES
from cellmesh.executors import agent, climb, consensus, human_approval, inbox, parallel, subgraph
from cellmesh.executors.machine import ERROR, Fault, Result
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.records import Kind, Record
from tests.limits.stated import async_edge, edge, stated
from tests.support.documents import document, skill
from tests.support.plays import KEYS, Play, at
from tests.support.runs import opened

BODY = {"nodes": {"inner": {"type": "parallel"}}}
AGENT = {"type": "agent", "model": "default", "prompt": "Hello"}


def loaded(**node):
    return load_data(document({"a": node}), NODE_TYPES)


class Failed(Exception):
    pass


def played(given, **node):
    return play_out(loaded(**node), given)


def play_out(workflow, given=None):
    """Raises the error of the run, if it fails without any effect."""
    play = Play(workflow, given)
    last = play.writer.read(KEYS.trust)[-1].record
    if (last.kind, last.outcome) == (Kind.SEAL, "failed"):
        raise Failed(last.payload)
    return play


@stated("Items of a `parallel`", parallel.MAX_ITEMS)
def test_items(most):
    with pytest.raises(Failed, match="past the limit"):
        played([0] * (most + 1), type="parallel", over="input", body=BODY)


@stated("`max_concurrency`", parallel.MAX_CONCURRENCY)
def test_max_concurrency(most):
    def load(n):
        loaded(type="parallel", over="input", body=BODY, max_concurrency=n)

    edge(load, most, DocumentError, "max_concurrency")


@stated("`max_iterations`", climb.MAX_ITERATIONS)
def test_max_iterations(most):
    def load(n):
        loaded(type="climb", until="false", body=BODY, max_iterations=n)

    edge(load, most, DocumentError, "max_iterations")


@stated("Passes in a row that do not wait", pace.MAX_IDLE_PASSES)
def test_idle_passes(most):
    def run(idle):
        stuck = {"nodes": {"inner": {"type": "parallel", "delay": "2001-01-01T00:00:00Z"}}}
        play = Play(loaded(type="climb", until=f"iteration == {idle + 2}", body=stuck))
        while timer := play.core.first_timer():
            play.core.apply(timer.record(play.now))
            while play.core.advance():
                pass
        if play.core.ending.error:
            raise Failed(play.core.ending.error)

    edge(run, most, Failed, "did not wait")


@stated("Answers of a `consensus`", consensus.MAX_ANSWERS)
def test_answers(most):
    edge(lambda n: played([1] * n, type="consensus", answers="${{ input }}"), most, Failed, "answers")


@stated("The `case` of an edge", MAX_CASE)
def test_case(most):
    def outcome(size, longer=0):
        nodes = {"a": {"type": "conditional", "switch": "input"}, "b": {"type": "parallel"}}
        edges = [{"from": "a", "to": "b", "case": "x" * size}]
        workflow = load_data(document(nodes) | {"edges": edges}, NODE_TYPES)
        entries = play_out(workflow, "x" * (size + longer)).writer.read(KEYS.trust)
        return next(each.record.outcome for each in entries if each.kind is Kind.COMPLETED)

    assert (outcome(most), outcome(most, 1)) == ("x" * most, "default")
    edge(outcome, most, DocumentError, "the case has 256 characters")


@stated("Approvers", human_approval.MAX_APPROVERS)
def test_approvers(most):
    def load(count):
        loaded(type="human_approval", approvers=[f"p{n}" for n in range(count)])

    edge(load, most, DocumentError, "give them a role")


async def voting(bench, **ballot):
    bench.home.enroll(Purpose.PERSON, "clerk")
    run = await bench.start("nodes: {a: {type: human_approval, approvers: [clerk], form: {type: object}}}")
    await bench.step(run, "approval")
    await bench.client.approve(run, bench.home.person_identity("clerk"), **ballot)


@stated("A vote's comment", requests.MAX_COMMENT)
async def test_comment(most, tmp_path):
    async with opened(tmp_path) as bench:
        await async_edge(lambda n: voting(bench, comment="x" * n), most, cellmesh.Invalid, "comment")


@stated("A vote's comment and answers", human_approval.MAX_REMARKS)
async def test_remarks(most, tmp_path):
    frame = len('{"comment":"","answers":{"a":""}}')
    async with opened(tmp_path) as bench:
        await async_edge(
            lambda n: voting(bench, answers={"a": "x" * (n - frame)}),
            most,
            cellmesh.ClientError,
            "may take up to",
        )


@stated("The `agent` of an inbox", inbox.MAX_AGENT)
def test_inbox_agent(most):
    edge(lambda n: played("x" * n, type="inbox", agent="${{ input }}"), most, Failed, "`agent` must be")


@stated("A child's `label` or `correlation`", subgraph.MAX_TAG)
@pytest.mark.parametrize("key", ["label", "correlation"])
def test_child_tags(most, key):
    child = {"type": "subgraph", "remote": "far", "workflow": "w", key: "${{ input }}"}
    edge(lambda n: played("x" * n, **child), most, Failed, f"`{key}` must be")


@stated("Tools, skills and workflows of an agent", agent.MAX_TOOLS)
def test_agent_tools(most):
    edge(
        lambda count: loaded(**AGENT, tools=[f"s.t{n}" for n in range(count)]), most, DocumentError, "at most"
    )


@stated("`max_turns`", agent.MAX_TURNS)
def test_max_turns(most):
    edge(lambda n: loaded(**AGENT, max_turns=n), most, DocumentError, "max_turns")


@stated("Tool calls in one turn", agent.MAX_CALLS_PER_TURN)
async def test_calls(most, tmp_path):
    text = "nodes: {a: {type: agent, model: default, prompt: Hello, tools: [s.t]}}"
    tools = {"s.t": [{"output": {"description": "", "parameters": {}}}]}

    async def run(count):
        turns = [{"output": {"calls": [{"name": "s_t", "arguments": {}}] * count}}, {"output": "done"}]
        ended = await bench.client.wait(
            await bench.start(text, mock={"models": {"default": turns}, "tools": tools})
        )
        if ended.error:
            raise Failed(ended.error)

    async with opened(tmp_path) as bench:
        await async_edge(run, most, Failed, "tool calls in one turn")


@stated("Attempts in a run", step.MAX_ATTEMPTS, lowered=10)
def test_attempts(most, monkeypatch):
    def run(count):
        play_out(load_data(document({f"n{n}": {"type": "parallel"} for n in range(count)}), NODE_TYPES))

    monkeypatch.setattr(step, "MAX_ATTEMPTS", most)
    edge(run, most, Failed, "attempts")


@stated("Times that a step is lost with its cell", step.MAX_LOSSES)
def test_losses(most):
    play, lost = Play(loaded(**skill())), Result(outcome=ERROR, fault=Fault.LOST)
    for attempt in range(1, most + 1):
        play.apply(Record(Kind.EXECUTING, play.now, at("a"), attempt, cell="east"))
        play.apply(closing(lost, play.now, at("a"), attempt, "east"))
        if timer := play.core.first_timer():
            play.now = timer.deadline
            play.apply(timer.record(play.now))
    held = [each.record for each in play.writer.read(KEYS.trust) if each.kind is Kind.HELD]
    assert [each.attempt for each in held] == [most]


@stated("Results that a rerun reuses", MAX_COMPUTED_BYTES, lowered=10_000)
async def test_rerun(most, tmp_path, monkeypatch):
    monkeypatch.setattr("cellmesh.coordinator.core.substitutes.MAX_COMPUTED_BYTES", most)

    def half():
        return "x" * (most // 2)

    text = """
        metadata: {name: flow, output: 1}
        nodes: {a: {type: skill, skill: half}, b: {type: skill, skill: half}}
    """
    async with opened(tmp_path, [half]) as bench:
        run = await bench.client.wait(await bench.start(text))
        with pytest.raises(cellmesh.ClientError, match="results to reuse are too large"):
            await bench.client.rerun(run.id)
