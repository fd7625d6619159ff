"""What a run puts together may be larger than any one result."""

import pytest

import cellmesh
from cellmesh.dsl import values
from tests.support.runs import opened, write

MIB = 2**20
FAN = """
  fan:
    type: parallel
    over: input.items
    max_concurrency: 2
    body:
      output: ${{ nodes.make }}
      nodes:
        make: {type: skill, skill: make, input: {size: "${{ item }}"}, compensate: {type: skill, skill: undo}}
"""


@pytest.fixture
async def bench(tmp_path_factory):
    """Not in `tmp_path`, whose journals are replayed after a lowered limit is put back."""
    calls = []

    def make(size):
        calls.append(size)
        return "x" * size

    def total(parts, count):
        return [sum(map(len, parts)), count]

    def undo():
        calls.append("undone")

    async with opened(tmp_path_factory.mktemp("fan"), [make, total, undo]) as bench:
        bench.calls = calls
        yield bench


async def test_results_past_16_mib_pass_a_child_a_join_a_skill_and_the_seal(bench):
    write(bench.folder, "nodes:" + FAN, "child")
    text = """
        nodes:
          child: {type: subgraph, workflow: child.yaml, input: "${{ input }}"}
          merged: {type: join}
          sum:
            type: skill
            skill: total
            input: {parts: "${{ nodes.child.fan }}", count: "${{ size(nodes.child.fan) }}"}
        edges: [{from: child, to: merged}, {from: child, to: sum}]
    """
    ended = await bench.run(text, {"items": [6 * MIB] * 3})
    assert ended.status == "completed", ended.error
    assert ended.output["sum"] == [18 * MIB, 3]
    assert ended.output["merged"]["child"]["fan"] == ["x" * 6 * MIB] * 3


async def test_a_fan_out_past_the_limit_stops_early_and_is_held_with_nothing_undone(bench, monkeypatch):
    monkeypatch.setattr(values, "MAX_COMPUTED_BYTES", 10_000)
    run = await bench.start("nodes:" + FAN, {"items": [1_000] * 50})
    step = await bench.step(run, "held")
    assert "10,000 bytes" in step.why and 10 <= len(bench.calls) <= 12 and "undone" not in bench.calls
    await bench.client.resolve(run, "supply", node="fan", output="kept elsewhere")
    assert (await bench.finish(run)).output == {"fan": "kept elsewhere"}


async def test_a_join_past_the_limit_is_held_too(bench, monkeypatch):
    monkeypatch.setattr(values, "MAX_COMPUTED_BYTES", 10_000)
    text = """
        nodes:
          a: {type: skill, skill: make, input: {size: 6000}}
          b: {type: skill, skill: make, input: {size: 6000}}
          both: {type: join}
        edges: [{from: a, to: both}, {from: b, to: both}]
    """
    assert (await bench.step(await bench.start(text), "held")).node == "both"


async def test_an_input_from_outside_is_still_refused_past_16_mib(bench):
    with pytest.raises(cellmesh.ClientError, match="16,777,216"):
        await bench.start("nodes:" + FAN, {"items": [], "text": "é" * 9 * MIB})
