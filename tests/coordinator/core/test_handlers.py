"""A bad outcome is handled only if its handler runs."""

import json

import pytest

from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from tests.support.cli import Cli
from tests.support.runs import opened, write
from tests.support.skills import COMMON

STEPS = """
nodes:
  a: {type: skill, skill: fail, input: {when: "${{ input.a }}"}}
  b: {type: skill, skill: fail, input: {when: "${{ input.b }}"}}
  alert: {type: skill, skill: echo}
"""
SHARED = STEPS + "edges: [{from: a, to: alert, case: error}, {from: b, to: alert, case: error}]"
JOINED = f"""{STEPS}  either: {{type: join, strategy: any}}
edges:
  - {{from: a, to: either, case: error}}
  - {{from: b, to: either, case: error}}
  - {{from: either, to: alert}}
"""


@pytest.mark.parametrize("broken", ["a", "b"])
async def test_a_failure_whose_handler_is_skipped_ends_the_run(bench, broken):
    run = await bench.run(SHARED, {"a": broken == "a", "b": broken == "b"})
    assert run.status == "failed"
    assert run.error.startswith(f"{broken}: ValueError: it broke")
    assert run.error.endswith("(its handler 'alert' was skipped)")


@pytest.mark.parametrize(("text", "b"), [(SHARED, True), (JOINED, False), (JOINED, True)])
async def test_a_failure_whose_handler_runs_is_handled(bench, text, b):
    run = await bench.run(text, {"a": True, "b": b})
    assert run.status == "completed"
    assert "alert" in await bench.nodes(run.id, "completed")


async def test_one_of_two_handlers_is_enough(bench):
    text = SHARED.replace(
        "edges: [", "  log: {type: skill, skill: echo}\nedges: [{from: a, to: log, case: error}, "
    )
    assert (await bench.run(text, {"a": True, "b": False})).status == "completed"


async def test_a_refusal_whose_handler_is_skipped_refuses_the_run(bench):
    gate = "a: {type: gate, effects: {customer: -1}}\n  unused:"
    text = SHARED.replace("a: {type: skill", gate + " {type: skill", 1).replace("error", "refused", 1)
    assert (await bench.run(text, {"a": False, "b": False})).status == "refused"


async def test_in_a_race_such_a_failure_is_absorbed_and_fails_a_join_that_nothing_reaches(bench):
    text = SHARED.replace(
        "edges: [", "  first: {type: join, strategy: any}\nedges: [{from: alert, to: first}, "
    )
    run = await bench.run(text, {"a": True, "b": False})
    assert run.status == "failed"
    assert run.error.startswith("first: 0 of the 1 needed branches arrived (a: ValueError: it broke")


async def test_a_retry_of_the_node_around_it_tries_the_step_again(tmp_path):
    calls = []

    def flaky():
        calls.append(1)
        if len(calls) == 1:
            raise ValueError("not yet")

    body = {
        "nodes": {name: {"type": "skill", "skill": "flaky" if name == "a" else "echo"} for name in "abc"},
        "edges": [{"from": name, "to": "c", "case": "error"} for name in "ab"],
    }
    each = {"type": "parallel", "over": [1], "body": body, "retry": {"attempts": 2, "backoff": "1ms"}}
    async with opened(tmp_path, [*COMMON, flaky]) as bench:
        run = await bench.run(f"nodes: {json.dumps({'each': each})}")
    assert (run.status, len(calls)) == ("completed", 2)


def test_validate_names_the_shape_and_its_fix(tmp_path):
    cli = Cli(tmp_path)
    said = cli("validate", write(tmp_path, SHARED).name).stderr
    assert said.startswith("warning: flow.yaml:7:3: 'alert' is skipped unless the edge from 'b' is taken too")
    assert "a join with 'strategy: any'" in said
    assert cli("validate", write(tmp_path, JOINED)).stderr == ""


def test_a_handler_may_also_wait_for_a_step_that_always_comes(tmp_path):
    text = STEPS + "edges: [{from: b, to: a}, {from: b, to: alert}, {from: a, to: alert, case: error}]"
    assert load_file(write(tmp_path, text), NODE_TYPES).warnings == ()


@pytest.mark.parametrize(
    ("last", "status"),
    [
        ("{from: either, to: alert, when: 'false'}", "failed"),
        ("{from: either, to: alert}\n  - {from: b, to: alert, case: timeout}", "failed"),
        ("{from: either, to: alert, when: 'false'}\n  - {from: a, to: either}", "completed"),
    ],
)
async def test_a_join_leaves_a_failure_to_what_follows_unless_it_is_ignored_on_purpose(bench, last, status):
    run = await bench.run(JOINED.replace("{from: either, to: alert}", last), {"a": True, "b": False})
    assert run.status == status


async def test_a_failure_whose_handler_loses_a_race_is_listed_as_absorbed(bench):
    run = await bench.run(
        """
        nodes:
          a: {type: skill, skill: fail}
          alert: {type: skill, skill: echo, delay: 1h}
          b: {type: inbox, agent: desk, timeout: 1s}
          first: {type: join, strategy: any, rest: cancel}
        edges:
          - {from: a, to: alert, case: error}
          - {from: alert, to: first}
          - {from: b, to: first, case: timeout}
        """
    )
    assert (run.status, [each.node for each in run.tolerated]) == ("completed", ["a"])
