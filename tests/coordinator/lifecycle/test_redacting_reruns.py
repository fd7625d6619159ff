"""A redaction leaves no copy in the run's family of reruns."""

from contextlib import suppress

import msgspec
import pytest

from cellmesh.coordinator.lifecycle import redaction, removal
from cellmesh.coordinator.runs import clock, keys, rerun_index, summaries
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.redaction import Choice
from tests.support.cli import Cli
from tests.support.journals import unpacked
from tests.support.runs import write
from tests.support.upkeep import upkept

GIVEN, FOUND, INNER, OTHER = "Zelda-Quill", "zq", "inner-finding", "other-finding"
FLOW = """
nodes:
  find: {type: skill, skill: echo, input: {value: "${{ 'z' + 'q' }}"}}
  child: {type: subgraph, workflow: child.yaml}
  other: {type: skill, skill: echo, input: {value: "${{ 'other' + '-finding' }}"}}
  last: {type: skill, skill: fail}
edges:
  - {from: find, to: child}
  - {from: child, to: other}
  - {from: other, to: last}
"""
CHILD = """
metadata: {name: child, output: "${{ 1 }}"}
nodes:
  look: {type: skill, skill: echo, input: {value: "${{ 'inner' + '-finding' }}"}}
"""
PASSES = """
nodes:
  find: {type: skill, skill: echo, input: {value: "${{ input.value }}"}}
  tell: {type: skill, skill: echo, input: {value: "${{ nodes.find }}"}}
  again: {type: skill, skill: echo, input: {value: "${{ [nodes.tell] }}"}}
  other: {type: skill, skill: echo, input: {value: "${{ 'other' + '-finding' }}"}}
edges: [{from: find, to: tell}, {from: tell, to: again}, {from: again, to: other}]
metadata: {name: passes, output: "${{ 1 }}"}
"""
SENDS = """
nodes:
  tell: {type: service_call, service: messaging, op: send, input: {agent: desk, message: "${{ input }}"}}
"""


@pytest.fixture
async def mesh(tmp_path):
    async with upkept(tmp_path) as mesh:
        write(tmp_path, CHILD, "child")
        mesh.cli = Cli(tmp_path, CELLMESH_HOME=mesh.home.path)
        yield mesh


async def rerun(mesh, run, **options):
    return (await mesh.finish((await mesh.client.rerun(run, **options)).id)).id


async def family(mesh):
    """A run, its rerun, and a rerun of that."""
    first = (await mesh.run(FLOW, {"name": GIVEN}, label=GIVEN)).id
    second = await rerun(mesh, first)
    return first, second, await rerun(mesh, second)


def has(bundle, text):
    return any(f'"{text}"'.encode() in data for run in read_bundle(bundle) for data in run.objects.values())


async def holding(mesh, runs, text):
    return [run for run in runs if has(await mesh.client.export(run), text)]


async def last_seq(mesh, run, node):
    bodies = [body async for piece in mesh.storage.pieces(run) for body, _ in piece.bodies()]
    return max(body.seq for body in bodies if body.path == ((node, None),))


@pytest.mark.parametrize(
    ("choice", "gone"),
    [
        ([], {GIVEN, FOUND, INNER, OTHER}),
        (["--entry", "0"], {GIVEN}),
        (["--node", "find"], {FOUND}),
        (["--node", "look"], {INNER}),
        (["--text", INNER, "--copies"], {INNER}),
    ],
)
@pytest.mark.parametrize("named", [0, 2], ids=["the first", "the latest"])
async def test_what_is_chosen_goes_from_every_rerun_and_the_rest_stays(mesh, choice, gone, named):
    runs = await family(mesh)
    report = mesh.cli.json("redact", runs[named], *choice)
    for text in (GIVEN, FOUND, INNER, OTHER):
        assert await holding(mesh, runs, text) == ([] if text in gone else list(runs)), text
    assert set(runs[1:]) <= set(report["redacted"])
    for run in runs:
        assert (await mesh.client.get(run)).label == (None if GIVEN in gone else GIVEN)
        assert (await mesh.client.verify(run)).verdict == "redacted"


@pytest.mark.parametrize("value", [GIVEN, FOUND, {"age": 42}], ids=["text", "short text", "small numbers"])
async def test_a_steps_result_goes_from_the_steps_that_were_given_it(mesh, value):
    run = (await mesh.run(PASSES, {"value": value})).id
    copy = msgspec.json.encode(value)
    assert mesh.cli.json("redact", run, "--node", "find", "--no-copies")["redacted"]
    assert copy in unpacked(await mesh.client.export(run))
    mesh.cli("redact", run, "--node", "tell")
    bundle = await mesh.client.export(run)
    assert copy not in unpacked(bundle) and has(bundle, OTHER)


async def test_the_store_is_rewritten_only_after_something_was_erased(mesh, monkeypatch):
    run, tries = (await mesh.run(FLOW, {"name": GIVEN})).id, []

    async def forget_history():
        tries.append(run)
        if len(tries) == 1:
            raise InterruptedError
        return True

    async def redact(text):
        summary, _ = await summaries.read(mesh.store, run)
        planned = await redaction.plan(mesh.storage, summary, Choice(texts=[text]))
        with suppress(InterruptedError):
            await redaction.perform(mesh.storage, planned)
        return len(tries)

    monkeypatch.setattr(mesh.storage.store, "forget_history", forget_history)
    assert [await redact(text) for text in ("absent", GIVEN, GIVEN, GIVEN)] == [0, 1, 2, 2]


async def test_an_entry_stands_for_its_step_in_a_rerun(mesh):
    first, *later = await family(mesh)
    mesh.cli("redact", first, "--entry", str(await last_seq(mesh, first, "find")))
    assert await holding(mesh, later, FOUND) == [] and await holding(mesh, later, OTHER) == later


async def test_a_redacted_child_is_followed_into_the_reruns_of_its_parent(mesh):
    runs = await family(mesh)
    child = read_bundle(await mesh.client.export(runs[0]))[1].run
    mesh.cli("redact", child)
    assert await holding(mesh, runs, INNER) == []
    assert await holding(mesh, runs, OTHER) == await holding(mesh, runs, GIVEN) == list(runs)


async def test_an_export_of_a_rerun_leaves_a_step_out_of_its_table_too(mesh):
    _, second, _ = await family(mesh)
    mesh.cli("export", second, "--redact-node", "find", "-o", "out.bundle")
    bundle = (mesh.folder / "out.bundle").read_bytes()
    assert not has(bundle, FOUND) and has(bundle, OTHER)


async def delete(mesh, *runs):
    await mesh.archive()
    for run in runs:
        item = await mesh.store.get(keys.summary(run))
        assert await removal.remove(mesh.storage, [(summaries.decode(item.value), item)], clock.now(), None)


@pytest.mark.parametrize("named", [0, 1])
async def test_reruns_that_retention_has_deleted_hide_no_other(mesh, named):
    first, second, third = await family(mesh)
    kept = first, await rerun(mesh, third)
    await delete(mesh, second, third)
    mesh.cli("redact", kept[named])
    assert await holding(mesh, kept, GIVEN) == []


async def test_an_erasure_follows_a_message_past_a_deleted_rerun(mesh):
    await mesh.run(SENDS, {"name": GIVEN}, correlation="customer-1")
    first = (await mesh.run("nodes: {hear: {type: inbox, agent: desk}}")).id
    second = await rerun(mesh, first)
    kept = [first, await rerun(mesh, second)]
    await delete(mesh, second)
    assert await holding(mesh, kept, GIVEN) == kept
    assert (await mesh.client.erase(correlation="customer-1")).complete
    assert await holding(mesh, kept, GIVEN) == []


async def test_an_erasure_reads_every_summary_once_however_many_reruns_were_deleted(mesh, monkeypatch):
    runs, scans, links = [(await mesh.run(FLOW, {"name": GIVEN}, label=GIVEN)).id], [], rerun_index._links
    for _ in range(4):
        runs.append(await rerun(mesh, runs[-1]))
    await delete(mesh, runs.pop(1))
    monkeypatch.setattr(rerun_index, "_links", lambda store: scans.append(store) or links(store))
    assert (await mesh.client.erase(label=GIVEN)).complete
    assert (len(scans), await holding(mesh, runs, GIVEN)) == (1, [])


async def test_a_live_rerun_is_named_and_nothing_goes_unless_reruns_are_left_alone(mesh):
    first = (await mesh.run(FLOW, {"name": GIVEN})).id
    waits = write(mesh.folder, FLOW.replace("skill: fail", "skill: hang"), "waits")
    live = (await mesh.client.rerun(first, workflow=waits)).id
    assert f"the rerun {live} has not ended" in mesh.cli("redact", first, status=2).stderr
    assert await holding(mesh, [first, live], GIVEN) == [first, live]
    assert live not in mesh.cli("redact", first, "--no-reruns").stdout
    assert await holding(mesh, [first, live], GIVEN) == [live]


async def test_a_rerun_that_begins_during_a_redaction_is_reported(mesh):
    first = (await mesh.run(FLOW, {"name": GIVEN})).id
    summary, _ = await summaries.read(mesh.store, first)
    planned = await redaction.plan(mesh.storage, summary, Choice(everything=True))
    late = await rerun(mesh, first)
    with pytest.raises(redaction.Refused, match=f"{late} began meanwhile"):
        await redaction.perform(mesh.storage, planned)
    assert f"run {late}: entries 0" in mesh.cli("redact", first).stdout
