"""Migration on a real cell: through the client, with children and reruns."""

import pytest

import cellmesh
from cellmesh import testing
from cellmesh.cell.client.errors import Conflict, NotFound
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.audit.timeline import Timelines
from tests.support.runs import opened, until, write

MONTHLY = """
metadata: {name: monthly, attributes: {price: "PRICE"}}
nodes:
  life:
    type: climb
    state: 1
    until: state > 4
    body:
      output: ${{ state + 1 }}
      nodes:
        due: {type: parallel, delay: 30d}
        charge: {type: skill, skill: charge, input: {month: "${{ state }}", cents: PRICE}}
      edges:
        - {from: due, to: charge}
"""
FIXED = MONTHLY.replace("PRICE", "1000").replace(
    "      edges:", "        receipt: {type: skill, skill: receipt}\n      edges:"
)
FIXED += "        - {from: charge, to: receipt}\n"


@pytest.mark.parametrize("charge_id", ["charge", "bill"])
async def test_a_rerun_of_a_migrated_run_repeats_no_month(tmp_path, charge_id):
    calls, down = [], {4}

    def charge(month: int, cents: int):
        if month in down:
            raise cellmesh.Rejected("the provider is down")
        calls.append((month, cents))

    def receipt():
        calls.append("receipt")

    fixed = FIXED.replace("charge: {", f"{charge_id}: {{").replace(": charge}", f": {charge_id}}}")
    fixed = write(
        tmp_path, fixed.replace("from: charge", f"from: {charge_id}").replace("monthly", "better"), "fixed"
    )
    async with testing.mesh(skills=[charge, receipt]) as mesh:
        run = (await mesh.start(write(tmp_path, MONTHLY.replace("PRICE", "10")))).id
        await mesh.advance("70d")
        assert (await mesh.migrate(run, fixed, dry_run=True)).outcome == "possible"
        assert (await mesh.get(run)).migrations == 0
        assert [(await mesh.migrate(run, fixed)).outcome for _ in range(2)] == ["migrated", "unchanged"]
        ended = await mesh.wait(run)
        assert (ended.status, ended.workflow, ended.migrations) == ("failed", "better", 1)
        assert ended.attributes == {"price": "1000"}
        assert [len((await mesh.runs(workflow=name)).runs) for name in ("monthly", "better")] == [0, 1]
        assert "receipt" in [node.id for node in (await mesh.graph(run)).nodes[0].body.nodes]
        assert (await mesh.migrate(run, fixed)).outcome == "unchanged"
        with pytest.raises(Conflict, match="has ended as failed"):
            await mesh.migrate(run, tmp_path / "flow.yaml")
        with pytest.raises(NotFound):
            await mesh.migrate(run, "unknown")
        down.clear()
        again = await mesh.wait((await mesh.rerun(run)).id)
        assert (again.status, again.workflow) == ("completed", "better")
        assert (await mesh.verify(again.id)).problem is None
    assert calls == [(1, 10), (2, 10), (3, 1000), "receipt", (4, 1000), "receipt"]


async def test_a_message_that_the_old_match_left_is_taken_and_the_journal_says_who_migrated(tmp_path):
    text = "nodes: {hear: {type: inbox, agent: desk, match: message == 'WORD'}}"
    async with opened(tmp_path) as bench:
        run = await bench.start(text)
        await bench.client.send("desk", "hello")
        await bench.step(run, "message")
        await bench.client.migrate(run, write(tmp_path, text.replace("WORD", "hello")), operator="ops")
        assert (await bench.finish(run)).output == {"hear": "hello"}
        [entry] = await bench.entries(run, "migrate")
        assert entry.detail["by"] == "ops"
        timelines = Timelines()
        report = verify(await bench.client.export(run), bench.home.trust(), observer=timelines.see)
        assert timelines.by_run[run].workflow.digest.hex() == entry.detail["digest"]
        assert "migrate" in [reliance.about for reliance in report.on_word]


async def test_a_child_keeps_its_document_and_its_compensation_and_can_move_by_itself(tmp_path):
    calls = []

    def note(text: str):
        calls.append(text)

    def child(version, undo=True):
        undone = f", compensate: {{type: skill, skill: note, input: {{text: undo {version}}}}}" * undo
        act = f"act: {{type: skill, skill: note, input: {{text: {version}}}{undone}}}"
        nodes = f"hear: {{type: inbox, agent: kid}}, {act}"
        return write(tmp_path, f"nodes: {{{nodes}}}\nedges: [{{from: hear, to: act}}]", "kid")

    parent = """
    nodes:
      first: {type: subgraph, workflow: kid.yaml}
      second: {type: subgraph, workflow: kid.yaml}
      stop: {type: parallel, end: failed}
    edges: [{from: first, to: second}, {from: second, to: stop}]
    """
    async with opened(tmp_path, [note]) as bench:
        mesh, _ = bench.client, child("old")
        run = await bench.start(parent)
        first = (await bench.step(run, "child")).child
        await until(lambda: _runs(mesh, 2))
        with pytest.raises(Conflict, match="migrate the parent"):
            await mesh.migrate(first, child("new"))
        await mesh.migrate(run, tmp_path / "flow.yaml")
        await mesh.send("kid", 1)
        second = (await until(lambda: _runs(mesh, 3)))[0].id
        await mesh.migrate(second, child("own", undo=False))
        await mesh.send("kid", 2)
        assert (await bench.finish(run)).status == "failed"
    assert calls == ["old", "own", "undo old"]


async def _runs(mesh, count):
    return len(runs := (await mesh.runs()).runs) == count and runs


async def test_a_coordinator_that_no_longer_fits_gives_the_run_up(tmp_path):
    text = "metadata: {name: flow, PLACE}\nnodes: {hear: {type: inbox, link: true}}"
    async with opened(tmp_path) as bench:
        run = await bench.start(text.replace("PLACE", ""))
        await bench.step(run, "message")
        await bench.client.migrate(
            run, write(tmp_path, text.replace("PLACE", "placement: {topology: {region: eu}}"))
        )
        await bench.client.signal(run, "late")
        assert (await bench.client.wait(run, 0.2)).status != "completed"
        assert await bench.entries(run, "message") == []
