"""What a remote would start, and documents that are checked against it."""

import asyncio
import json

import pytest

import cellmesh
from cellmesh import testing
from cellmesh.dsl.schemas import Schema
from tests.support.api import document
from tests.support.cli import Cli
from tests.support.remotes import admit, away, lending, pair, parent, side
from tests.support.runs import until

BOX = {
    "type": "object",
    "required": ["box", "to", "speed"],
    "additionalProperties": False,
    "properties": {"box": {"type": "integer"}, "to": {"type": "string"}, "speed": {"default": "slow"}},
}
SEND = document("send", metadata={"inputs": BOX}, go={"type": "inbox", "link": True})
ORDER = """\
cellmesh: 1
metadata: {name: order}
nodes:
  good: {type: subgraph, remote: default, workflow: send, input: {box: "${{ input.n }}", to: Oslo}}
  opaque: {type: subgraph, remote: far, workflow: send, input: "${{ input }}"}
  misspelt: {type: subgraph, remote: far, workflow: sned}
  unfit: {type: subgraph, remote: far, workflow: send, input: {box: "${{ input.n }}", too: Oslo}}
"""


async def test_a_remote_lists_what_it_would_start_and_validate_checks_against_it(tmp_path):
    async with pair(tmp_path) as (near, far):
        await far.client.publish(SEND)
        await far.client.publish(document("idle", go={"type": "skill", "skill": "absent"}))
        listed = await near.client.remote_workflows("default")
        assert [each.name for each in listed] == ["ask", "quick", "send", "ship"]
        assert listed[2].inputs == BOX

        (tmp_path / "order.yaml").write_text(ORDER + "  lost: {type: subgraph, remote: near, workflow: a}\n")
        flags = ["--home", "near/home", "--config", "near/cell.json", "--json"]
        done = await asyncio.to_thread(Cli(tmp_path), "validate", "order.yaml", *flags, status=2)
        faults = json.loads(done.stdout)["faults"]
        assert [fault["line"] for fault in faults] == [6, 7, 7]
        assert "'send'" in faults[0]["hint"]
        assert "'to' is a required" in done.stderr and "too: unknown field" in done.stderr

        with pytest.raises(cellmesh.NotFound):
            await near.client.remote_workflows("near")
        far.fault = away
        with pytest.raises(cellmesh.Unavailable, match="'far' cannot be asked"):
            await near.client.remote_workflows("far")


@pytest.mark.parametrize(
    ("schema", "faults"),
    [
        ({"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}, 1),
        ({"anyOf": [{"properties": {"a": {"const": 1}}}, {"required": ["c"]}]}, 0),
        ({"if": {"properties": {"a": {"const": 1}}}, "else": {"required": ["c"]}}, 0),
        ({"additionalProperties": {"type": "integer"}, "required": ["c"]}, 1),
        ({"type": "array"}, 1),
    ],
)
def test_a_computed_value_gets_the_benefit_of_the_doubt(schema, faults):
    assert len(Schema(schema).faults({"a": "${{ x }}", "b": 2}, unknown=[("a",)])) == faults


async def test_definitions_leaves_out_what_no_cell_could_run(tmp_path):
    @cellmesh.skill
    def pack(): ...

    step = {"type": "skill", "skill": "pack"}
    async with cellmesh.open(tmp_path) as mesh:
        await mesh.publish(document("inner", go=step))
        await mesh.publish(document("outer", go={"type": "subgraph", "workflow": "inner"}))
        await mesh.publish(document("abroad", go=step | {"placement": {"topology": {"region": "eu"}}}))
        assert (await mesh.definitions(), len(await mesh.definitions(all=True))) == ([], 3)
    async with cellmesh.open(tmp_path, skills=[pack]) as mesh:
        assert [each.name for each in await mesh.definitions()] == ["inner", "outer"]
        await mesh.publish(document("abroad", go=step))
        assert len(await mesh.definitions()) == 3


async def test_a_moved_clock_does_not_time_out_a_child_on_a_real_mesh(tmp_path):
    async with side(tmp_path / "far", {}) as far:
        config = tmp_path / "near.json"
        config.write_text(json.dumps(lending(await admit(far, tmp_path), poll_seconds=0.05)))
        async with testing.mesh(config=config, start="2001-01-01T00:00Z") as mesh:
            await mesh.save_remote("far", url=far.url, client_id="near", secret="partner")
            waiting = asyncio.create_task(mesh.wait((await mesh.start(parent(timeout="1h"))).id))
            [child] = await until(far.all_runs)
            await until(lambda: [path for path, _ in far.seen if path.endswith("/standing")][1:])
            await far.answer(child.id, "yes")
            assert ((run := await waiting).output, run.ended) == ("yes", run.started)
            assert (await far.client.verify(child.id)).verdict == "complete"
