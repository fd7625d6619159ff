"""A rerun may fetch its list again, so a child's position does not say whose it is."""

import json

import pytest

import cellmesh
from tests.coordinator.lifecycle.test_erasing_families import child, document, in_turn, step
from tests.support.cli import Cli
from tests.support.skills import COMMON
from tests.support.upkeep import upkept

ANNA, BORIS = {"id": "customer-1", "name": "Anna-Quill"}, {"id": "customer-2", "name": "Boris-Other"}
MOVED = {**ANNA, "town": "Elsewhere"}
GIVEN = {"name": "${{ item.name }}", "town": "${{ item.?town.orValue('Hereabouts') }}"}
KEYED, BARE = child("bill", GIVEN, correlation="${{ item.id }}"), child("bill", GIVEN)


@pytest.fixture
async def mesh(tmp_path):
    @cellmesh.skill
    def fetch(value):
        return mesh.lists.pop(0)

    @cellmesh.skill
    def check(value):
        if mesh.stops and not mesh.lists:
            raise cellmesh.Rejected("stopped")

    async with upkept(tmp_path, skills=[*COMMON, fetch, check]) as mesh:
        mesh.cli, mesh.stops = Cli(tmp_path, CELLMESH_HOME=mesh.home.path), False
        yield mesh


async def twice(mesh, item, *lists):
    """Runs the batch over each list. Gives for each the lowest runs of Anna and of Boris."""
    each = {"type": "parallel", "over": "nodes.fetch", "tolerate": 2, "body": in_turn(item)}
    for made in (
        document("bill", {"say": step("echo", "${{ input }}")}),
        document("middle", {"bill": child("bill", "${{ input }}")}),
        document("top", {"fetch": step("fetch", 0), "each": each}),
    ):
        (mesh.folder / f"{made['metadata']['name']}.yaml").write_text(json.dumps(made))
    mesh.lists = list(lists)
    mesh.first = (await mesh.finish((await mesh.client.start(mesh.folder / "top.yaml")).id)).id
    mesh.second = (await mesh.finish((await mesh.client.rerun(mesh.first, node="fetch")).id)).id
    return await having(mesh, ANNA, "bill"), await having(mesh, BORIS, "bill")


async def having(mesh, person, workflow=None):
    """Oldest first."""
    return sorted(
        {
            run.id
            for run in (await mesh.client.runs(workflow=workflow)).runs
            async for piece in mesh.storage.pieces(run.id)
            for _, payload in piece.bodies()
            if payload and person["name"].encode() in payload
        }
    )


@pytest.mark.parametrize("choice", [[], ["--entry", "0"]], ids=["whole", "input"])
@pytest.mark.parametrize(
    ("node", "anna"),
    [(KEYED, MOVED), (BARE, ANNA), (child("middle", GIVEN), ANNA)],
    ids=["by key", "by input", "nested"],
)
async def test_a_redaction_follows_the_child_to_its_new_position(mesh, node, anna, choice):
    hers, _ = await twice(mesh, {"bill": node}, [ANNA, BORIS], [BORIS, anna])
    where = "bill" if choice else None  # A choice also takes the parent's payloads that have their town.
    his = await having(mesh, BORIS, where)
    mesh.cli("redact", hers[0], *choice)
    assert (await having(mesh, ANNA), await having(mesh, BORIS, where)) == ([], his)
    # With the key and the input gone, a counterpart that has other payloads can only be named.
    repeat = mesh.cli("redact", hers[0], *choice, status=1 if choice else 0)
    assert (hers[1] in repeat.stdout) == bool(choice)
    assert await having(mesh, BORIS, where) == his


async def test_the_parent_knows_the_input_that_a_child_has_lost(mesh):
    hers, his = await twice(mesh, {"bill": BARE}, [ANNA, BORIS], [BORIS, ANNA])
    mesh.cli("redact", hers[0], "--no-parents", "--no-reruns")
    mesh.cli("redact", hers[0])
    assert (await having(mesh, ANNA), await having(mesh, BORIS, "bill")) == ([], his)


async def test_the_child_knows_the_input_that_its_parent_has_lost(mesh):
    hers, his = await twice(mesh, {"bill": BARE}, [ANNA, BORIS], [BORIS, ANNA])
    bodies = [body async for piece in mesh.storage.pieces(mesh.first) for body, _ in piece.bodies()]
    seq = next(body.seq for body in bodies if body.kind == "child" and body.detail["run"] == hers[0])
    mesh.cli("redact", mesh.first, "--entry", str(seq), "--no-copies", "--no-reruns")
    mesh.cli("redact", hers[0], "--no-parents")
    assert await having(mesh, ANNA, "bill") == [] and await having(mesh, BORIS, "bill") == his


async def test_children_that_share_a_key_are_told_apart_by_their_input(mesh):
    node = child("bill", GIVEN, correlation="batch-7")
    hers, his = await twice(mesh, {"bill": node}, [ANNA, BORIS], [BORIS, ANNA])
    mesh.cli("redact", hers[0])
    assert (await having(mesh, ANNA), await having(mesh, BORIS, "bill")) == ([], his)


async def test_a_child_that_cannot_be_told_is_named_and_kept(mesh):
    hers, his = await twice(mesh, {"bill": BARE}, [ANNA, BORIS], [BORIS, MOVED])
    said = mesh.cli("redact", hers[0], status=1).stdout
    assert f"Not erased: the run {hers[1]}" in said and his[1] not in said
    assert (await having(mesh, ANNA, "bill"), await having(mesh, BORIS, "bill")) == (hers[1:], his)
    mesh.cli("redact", hers[1])
    mesh.cli("redact", hers[0])
    assert (await having(mesh, ANNA), await having(mesh, BORIS, "bill")) == ([], his)


async def test_an_erasure_follows_a_child_with_no_key_in_an_item_that_stopped_early(mesh):
    mesh.stops = True
    item = {"post": BARE, "check": step("check", 0), "bill": KEYED}
    _, his = await twice(mesh, item, [ANNA, BORIS], [BORIS, ANNA])
    assert (await mesh.client.erase(correlation=ANNA["id"])).complete
    assert (await having(mesh, ANNA), await having(mesh, BORIS, "bill")) == ([], his)


async def test_an_erasure_names_a_child_that_cannot_be_told(mesh):
    mesh.stops = True
    item = {"post": BARE, "check": step("check", 0), "bill": KEYED}
    hers, his = await twice(mesh, item, [ANNA, BORIS], [BORIS, MOVED])
    (left,) = (await mesh.client.erase(correlation=ANNA["id"])).left
    assert hers[-1] in left and await having(mesh, BORIS, "bill") == his
