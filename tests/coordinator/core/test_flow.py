"""Which nodes run, which are skipped, and how a run ends."""

import asyncio
from itertools import pairwise

import pytest

import cellmesh
from tests.support.runs import opened
from tests.support.skills import COMMON


async def test_each_attempt_writes_intent_executing_and_its_end(bench):
    run = await bench.run("""
        nodes:
          fork: {type: parallel}
          a: {type: skill, skill: echo, input: {value: 1}}
        edges: [{from: fork, to: a}]
    """)
    entries = await bench.entries(run.id)
    assert [entry.kind for entry in entries] == ["start", *["intent", "executing", "completed"] * 2, "seal"]
    assert [entry.seq for entry in entries] == list(range(8))
    assert len({entry.input_hash for entry in entries[4:7]}) == 1
    assert entries[6].output_hash and entries[6].cell == "local"


async def test_branches_of_unequal_length_meet_once_after_the_longer(bench):
    run = await bench.run("""
        nodes:
          short: {type: skill, skill: echo, input: {value: 1}}
          long1: {type: skill, skill: slow, input: {seconds: 0.05}}
          long2: {type: skill, skill: echo, input: {value: 2}}
          meet: {type: skill, skill: echo, input: {value: "${{ nodes.short + nodes.long2 }}"}}
        edges: [{from: short, to: meet}, {from: long1, to: long2}, {from: long2, to: meet}]
    """)
    assert run.output == {"meet": 3}
    assert (await bench.nodes(run.id, "intent")).count("meet") == 1


async def test_no_node_waits_for_one_that_it_does_not_depend_on(tmp_path):
    arrived = asyncio.Event()

    async def blocked():
        await arrived.wait()

    async def unblock():
        arrived.set()

    async with opened(tmp_path, [*COMMON, blocked, unblock]) as bench:
        run = await bench.run("""
            nodes:
              blocked: {type: skill, skill: blocked}
              first: {type: skill, skill: echo}
              second: {type: skill, skill: unblock}
            edges: [{from: first, to: second}]
        """)
    assert run.status == "completed"


SKIPPING = """
    nodes:
      choose: {type: conditional, if: "true"}
      taken: {type: skill, skill: echo, input: {value: null}}
      left: {type: skill, skill: echo}
      met: {type: join}
      read: {type: skill, skill: echo, input: {value: "${{ %s }}"}}
    edges:
      - {from: choose, to: taken, case: true}
      - {from: choose, to: left, case: false}
      - {from: taken, to: met}
      - {from: left, to: met}
      - {from: met, to: read}
"""


async def test_a_skipped_node_is_absent_and_a_null_output_is_not(bench):
    run = await bench.run(SKIPPING % "[has(nodes.left), has(nodes.taken), nodes.taken]")
    assert run.output == {"read": [False, True, None]}
    assert await bench.nodes(run.id, "skipped") == ["left"]


async def test_reading_a_skipped_node_is_an_error_that_names_it(bench):
    run = await bench.run(SKIPPING % "nodes.left")
    assert run.status == "failed"
    assert run.error.startswith("read: ") and "left" in run.error


async def test_a_second_edge_is_no_way_around_a_gate(bench):
    run = await bench.run("""
        nodes:
          gate: {type: gate, effects: {them: -0.5}}
          other: {type: skill, skill: echo}
          pay: {type: skill, skill: echo}
          tell: {type: skill, skill: echo, input: {value: "${{ nodes.gate.verdict }}"}}
        edges: [{from: gate, to: pay}, {from: other, to: pay}, {from: gate, to: tell, case: refused}]
    """)
    assert (run.status, run.output) == ("completed", {"tell": "net_negative"})


async def test_a_failure_cancels_and_journals_its_siblings(tmp_path):
    running, stopped = asyncio.Event(), []

    async def sibling():
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append("async")

    def polite():
        stopped.append(cellmesh.context().cancelled.wait(60))
        return "got this far"

    async def boom():
        await running.wait()
        raise ValueError("it broke")

    async with opened(tmp_path, [*COMMON, sibling, polite, boom]) as bench:
        run = await bench.run("""
            nodes:
              polite: {type: skill, skill: polite}
              sibling: {type: skill, skill: sibling}
              delayed: {type: skill, skill: echo, delay: 1h}
              boom: {type: skill, skill: boom}
              after: {type: skill, skill: echo}
            edges: [{from: polite, to: after}]
        """)
        ends = {
            entry.node: (entry.kind, entry.outcome) for entry in await bench.entries(run.id) if entry.node
        }
    assert run.status == "failed" and run.error.startswith("boom: ValueError: it broke")
    assert set(stopped) == {"async", True}
    assert ends == {
        "polite": ("completed", "ok"),
        "sibling": ("failed", "cancelled"),
        "delayed": ("skipped", "cancelled"),
        "boom": ("failed", "error"),
    }


async def test_an_error_edge_handles_a_failure_and_can_read_it(bench):
    run = await bench.run("""
        nodes:
          try: {type: skill, skill: fail}
          next: {type: skill, skill: echo}
          mend: {type: skill, skill: echo, input: {value: "${{ [errors.try.outcome, has(nodes.try)] }}"}}
        edges: [{from: try, to: next}, {from: try, to: mend, case: error}]
    """)
    assert (run.status, run.output) == ("completed", {"mend": ["error", False]})


async def test_an_edge_is_taken_only_if_its_when_is_true(bench):
    run = await bench.run("""
        nodes:
          a: {type: skill, skill: echo, input: {value: 5}}
          big: {type: skill, skill: echo, input: {value: big}}
          small: {type: skill, skill: echo, input: {value: small}}
        edges: [{from: a, to: big, when: output > 3}, {from: a, to: small, when: nodes.a <= 3}]
    """)
    assert run.output == {"big": "big"}


@pytest.mark.parametrize("when", ["input.missing", "1", "null"])
async def test_a_when_that_fails_is_an_error_and_opens_no_path(bench, when):
    run = await bench.run(f"""
        nodes:
          a: {{type: skill, skill: echo}}
          b: {{type: skill, skill: echo}}
          c: {{type: skill, skill: echo}}
        edges: [{{from: a, to: b}}, {{from: a, to: c, when: "{when}"}}]
    """)
    assert run.status == "failed"
    assert await bench.nodes(run.id, "intent") == ["a"]


async def test_variables_are_written_from_the_output(bench):
    run = await bench.run("""
        metadata: {name: flow, output: "${{ [nodes.b, vars] }}"}
        nodes:
          a: {type: skill, skill: echo, input: {value: {total: 7}}, set: {total: "${{ output.total }}"}}
          b: {type: skill, skill: echo, input: {value: "${{ vars }}"}, set: {total: "${{ vars.total + 1 }}"}}
        edges: [{from: a, to: b}]
    """)
    assert run.output == [{"total": 7}, {"total": 8}]


@pytest.mark.parametrize("status", ["failed", "refused"])
async def test_end_stops_the_run_from_inside_a_body(bench, status):
    run = await bench.run(f"""
        nodes:
          busy: {{type: skill, skill: hang}}
          each:
            type: parallel
            over: "[1]"
            tolerate: 1
            body: {{nodes: {{stop: {{type: skill, skill: echo, end: {status}}}}}}}
    """)
    assert (run.status, run.error) == (status, f"each[0]/stop ended the run as {status}")


async def test_the_timeout_of_the_run_fails_it(bench):
    run = await bench.run("""
        metadata: {name: flow, timeout: 50ms}
        nodes: {a: {type: skill, skill: hang}}
    """)
    assert (run.status, run.error) == ("failed", "the run did not end within its timeout of 0.05 s")


async def test_ids_that_look_alike_never_share_an_effect_key(tmp_path):
    def key():
        return cellmesh.context().effect_key

    async with opened(tmp_path, [key]) as bench:
        run = await bench.run("""
            nodes:
              a: {type: parallel, over: "[1]", body: {nodes: {b: {type: skill, skill: key}}}}
              "a[0]/b": {type: skill, skill: key}
              a/b: {type: skill, skill: key}
              a.b: {type: skill, skill: key}
              "a:b": {type: skill, skill: key}
              ab: {type: skill, skill: key}
              "é": {type: skill, skill: key}
              "e\\u0301": {type: skill, skill: key}
        """)
    keys = [run.output.pop("a")[0]["b"], *run.output.values()]
    assert len(set(keys)) == 8


async def test_data_that_looks_like_an_expression_stays_data(bench):
    text = """
        nodes:
          a: {type: skill, skill: echo, input: {value: "${{ input.text }}"}}
          b: {type: skill, skill: echo, input: {value: "say ${{ nodes.a }}"}}
        edges: [{from: a, to: b}]
    """
    assert (await bench.run(text, {"text": "${{ 1 + 1 }}"})).output == {"b": "say ${{ 1 + 1 }}"}


async def test_a_long_chain_of_decisions_needs_no_deep_stack(bench):
    names = [f"n{index}" for index in range(1500)]
    document = {
        "cellmesh": 1,
        "metadata": {"name": "long"},
        "nodes": {name: {"type": "parallel"} for name in names},
        "edges": [{"from": a, "to": b} for a, b in pairwise(names)],
    }
    assert (await bench.finish((await bench.client.start(document)).id)).output == {"n1499": []}


@pytest.mark.tampers
async def test_a_run_is_stopped_at_the_limit_of_attempts(bench, monkeypatch):
    monkeypatch.setattr("cellmesh.coordinator.core.step.MAX_ATTEMPTS", 10)
    run = await bench.run("""
        nodes:
          again: {type: climb, until: "false", max_iterations: 100, body: {nodes: {a: {type: parallel}}}}
    """)
    assert (run.status, run.error) == ("failed", "the run reached the limit of 10 attempts")
