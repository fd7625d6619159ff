"""A redaction of a child leaves no copy in the runs above it."""

import pytest

from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.redaction import MAX_COPIED_VALUES
from tests.coordinator.lifecycle.test_redacting_reruns import delete, holding, rerun
from tests.support.cli import Cli
from tests.support.runs import until, write
from tests.support.upkeep import upkept

GIVEN, FOUND, OTHER = "Zelda-Quill", "finding-3", "Yann-Other"
TOP = """
nodes:
  middle: {type: subgraph, workflow: middle.yaml, input: "${{ input }}"}
"""
MIDDLE = """
metadata: {name: middle}
nodes:
  each:
    type: parallel
    over: input.names
    body:
      nodes:
        one: {type: subgraph, workflow: child.yaml, input: {name: "${{ item }}"}}
"""
CHILD = """
metadata: {name: child}
nodes:
  look: {type: skill, skill: echo, input: {value: "finding-${{ input.name.indexOf('d') }}"}}
"""
WAITS = TOP + "  wait: {type: inbox, link: true}\nedges: [{from: middle, to: wait}]"


@pytest.fixture
async def mesh(tmp_path):
    async with upkept(tmp_path) as mesh:
        write(tmp_path, CHILD, "child")
        write(tmp_path, MIDDLE, "middle")
        mesh.cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
        yield mesh


async def children(mesh, top):
    """The run in the middle, and the child that was given `GIVEN`."""
    _, middle, *lowest = (run.run for run in read_bundle(await mesh.client.export(top)))
    return middle, *await holding(mesh, lowest, GIVEN)


@pytest.mark.parametrize(
    ("choice", "gone"),
    [
        ([], {GIVEN, FOUND}),
        (["--entry", "0"], {GIVEN}),
        (["--text", FOUND], {FOUND}),
        (["--no-parents"], set()),
    ],
)
async def test_what_is_chosen_goes_from_the_runs_above_and_their_reruns(mesh, choice, gone):
    first = (await mesh.run(TOP, {"names": [GIVEN, OTHER]})).id
    tops = [first, await rerun(mesh, first)]
    mesh.cli("redact", (await children(mesh, first))[1], *choice)
    for text in (GIVEN, FOUND, OTHER):
        assert await holding(mesh, tops, text) == ([] if text in gone else tops), text
    for run in tops:
        assert (await mesh.client.verify(run)).verdict == "redacted"


async def test_a_live_parent_is_named_and_nothing_goes(mesh):
    top = (await mesh.client.start(write(mesh.folder, WAITS, "waits"), {"names": [GIVEN]})).id

    async def waits():
        return any(step.handle for step in (await mesh.client.get(top)).steps)

    await until(waits)
    _, child = await children(mesh, top)
    refusal = mesh.cli("redact", child, status=2).stderr
    assert f"{top} has not ended" in refusal and "--no-parents" in refusal
    assert await holding(mesh, [child], GIVEN) == [child]
    mesh.cli("redact", child, "--no-parents")
    assert await holding(mesh, [child], GIVEN) == []


async def test_a_child_with_too_many_values_to_trace_is_refused(mesh):
    many = [f"value-{number}" for number in range(MAX_COPIED_VALUES)]
    flow = 'nodes: {one: {type: subgraph, workflow: child.yaml, input: "${{ input }}"}}'
    top = (await mesh.run(flow, {"name": GIVEN, "many": many})).id
    child = read_bundle(await mesh.client.export(top))[1].run
    assert "too many to trace" in mesh.cli("redact", child, status=2).stderr
    assert await holding(mesh, [top, child], GIVEN) == [top, child]


async def test_deleted_parents_are_not_mentioned(mesh):
    top = (await mesh.run(TOP, {"names": [GIVEN]})).id
    middle, child = await children(mesh, top)
    await mesh.run(CHILD, {"name": OTHER})  # The high-water mark must be in a run that stays.
    await delete(mesh, top, middle)
    assert mesh.cli("redact", child).stderr == ""
    assert await holding(mesh, [child], GIVEN) == []
