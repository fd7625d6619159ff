import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest
import yaml

import cellmesh
from cellmesh import testing
from cellmesh.cell.runtime import timekeeper

START = datetime(2001, 1, 31, 9, tzinfo=UTC)


def flow(text, name="flow", **metadata):
    return {"cellmesh": 1, "metadata": {"name": name, **metadata}, **yaml.safe_load(text)}


@cellmesh.skill
def echo(value=None):
    return value


def stamp(delay):
    return f"{{type: skill, skill: echo, delay: {delay}, input: {{value: '${{{{ string(now) }}}}'}}}}"


LATER = flow(f"nodes: {{later: {stamp('30d')}}}", "later", output="${{ nodes.later }}")
ASK = "ask: {type: human_approval, approvers: [ann], timeout: 3d}"


def test_a_blocking_wait_jumps_over_a_delay_and_the_run_verifies_as_mocked():
    with testing.mesh(skills=[echo], start=START) as mesh:
        run = mesh.wait(mesh.start(LATER).id)
        assert (run.output, run.started, run.mock) == ("2001-03-02T09:00:00Z", START, True)
        assert mesh.acting_for("ann").now() == run.ended == START + timedelta(days=30)
        assert mesh.verify(run.id).verdict == "mocked"
        assert mesh.wait(mesh.rerun(run.id, "later").id).output == "2001-04-01T09:00:00Z"


async def test_the_clock_belongs_to_one_mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("CELLMESH_STORE", str(tmp_path / "store.db"))
    async with (
        cellmesh.open(tmp_path, skills=[echo]) as real,
        testing.mesh(skills=[echo]) as one,
        testing.mesh(skills=[echo], start=START) as other,
    ):
        runs = [(mesh, await mesh.start(LATER)) for mesh in (real, one, other)]
        await one.advance("36500d")
        assert [(await mesh.get(run.id)).status.final for mesh, run in runs] == [False, True, False]
        assert await other.now() == START
        assert len((await real.runs()).runs) == 1
        quick = await real.wait((await real.start(flow("nodes: {a: {type: skill, skill: echo}}"))).id)
        assert (await real.verify(quick.id)).verdict == "complete"


@pytest.mark.parametrize(("outage", "days"), [(False, ["02-01", "02-03"]), (True, ["02-10", None])])
async def test_advance_stops_at_each_deadline_unless_the_cell_is_stopped(outage, days):
    text = f"nodes: {{a: {stamp('1d')}, b: {stamp('2d')}}}\nedges: [{{from: a, to: b}}]"
    async with testing.mesh(skills=[echo], start=START) as mesh:
        run = await mesh.start(flow(text))
        await mesh.advance(timedelta(days=1, milliseconds=-1))
        assert [step.node for step in (await mesh.get(run.id)).steps] == ["a"]
        if outage:
            await mesh.stop_cell()
            with pytest.raises(cellmesh.Invalid, match="start_cell"):
                await mesh.wait(run.id)
        await mesh.advance("2001-02-10T10:00+01:00")
        await mesh.start_cell()
        done = {e.path[0][0]: f"{e.time:%m-%d}" async for e in mesh.journal(run.id) if e.kind == "completed"}
        assert [done.get("a"), done.get("b")] == days
        assert await mesh.now() == START + timedelta(days=10)


async def test_answers_count_by_the_meshs_clock():
    text = f"nodes: {{a: {{type: skill, skill: echo}}, {ASK}}}\nedges: [{{from: a, to: ask}}]"
    async with testing.mesh(skills=[echo], start=START) as mesh:
        early, timely, late = [(await mesh.start(flow(text))).id for _ in range(3)]
        assert [run.id for run in (await mesh.runs()).runs] == [late, timely, early]
        await mesh.approve(early, "ann")
        await mesh.advance("2d")
        assert len((await mesh.acting_for("ann").approvals()).approvals) == 2
        await mesh.approve(timely, "ann")
        await mesh.advance("1d")
        with pytest.raises(cellmesh.Conflict):
            await mesh.approve(late, "ann")
        ended = await asyncio.gather(*map(mesh.wait, (early, timely, late)))
        assert [(run.status, (run.ended - START).days) for run in ended] == [
            ("completed", 0),
            ("completed", 2),
            ("failed", 3),
        ]


async def test_what_has_no_mock_is_real():
    text = """
    nodes:
      price: {type: skill, skill: not_installed, retry: {attempts: 2, backoff: 1h}}
      paid: {type: inbox, agent: till, timeout: 1d}
      total: {type: skill, skill: echo, input: {value: '${{ nodes.price - nodes.paid }}'}}
    edges: [{from: price, to: paid}, {from: paid, to: total}]
    """
    mock = {"skills": {"not_installed": [{"error": "transient"}, {"output": 10}]}}
    async with testing.mesh(skills=[echo]) as mesh:
        await mesh.send("till", 3)
        run = await mesh.wait((await mesh.start(flow(text), mock=mock)).id)
        assert run.output == {"total": 7}
        assert (await mesh.verify(run.id)).verdict == "mocked"


async def test_schedules_queues_and_children_go_by_the_clock():
    parent = flow("nodes: {child: {type: subgraph, workflow: later}}", concurrency={"limit": 1})
    async with testing.mesh(skills=[echo], start=START) as mesh:
        await mesh.publish(LATER)
        await mesh.publish(parent)
        await mesh.save_schedule("early", workflow="flow", cron="0 0 1-3 2 *", overlap="allow")
        await mesh.advance("100d")
        runs = (await mesh.runs(workflow="flow")).runs
        assert [f"{run.started:%m-%d} {run.ended:%m-%d}" for run in runs] == [
            "02-03 05-02",
            "02-02 04-02",
            "02-01 03-03",
        ]
        children = (await mesh.runs(workflow="later")).runs
        assert {(await mesh.verify(run.id)).verdict for run in (*runs, *children)} == {"mocked"}


async def test_follow_jumps_only_when_its_reader_has_seen_everything():
    text = f"nodes: {{a: {stamp('9d')}, {ASK}}}\nedges: [{{from: a, to: ask}}]"
    async with testing.mesh(skills=[echo], start=START) as mesh:
        run = await mesh.start(flow(text))
        async for event in mesh.follow(run.id):
            if event.entry and event.entry.kind == "waiting":
                await mesh.approve(run.id, "ann")
        assert (event.run.status, event.run.ended) == ("completed", START + timedelta(days=9))


async def test_the_clock_waits_for_a_step_until_real_time_reaches_the_deadline(monkeypatch):
    monkeypatch.setattr(timekeeper, "PATIENCE_SECONDS", 0)
    gate = threading.Event()

    @cellmesh.skill
    async def stuck():
        while not gate.is_set():
            await asyncio.sleep(0.001)

    text = "nodes: {a: {type: skill, skill: stuck}}"
    async with testing.mesh(skills=[stuck], start=START) as mesh:
        patient, hasty = [await mesh.start(flow(text, timeout=limit)) for limit in ("1h", "20ms")]
        assert "timeout" in (await mesh.wait(hasty.id)).error
        gate.set()
        assert (await mesh.wait(patient.id)).status == "completed"
        assert await mesh.now() == START + timedelta(milliseconds=20)


async def test_a_wait_that_could_never_end_says_why():
    async with testing.mesh() as mesh:
        await mesh.publish(flow("nodes: {ask: {type: human_approval, approvers: [ann]}}", "inner"))
        run = await mesh.start(flow("nodes: {outer: {type: subgraph, workflow: inner}}"))
        with pytest.raises(cellmesh.Invalid, match=r"outer/ask: .*ann"):
            await mesh.wait(run.id)
        assert not (await mesh.wait(run.id, 0.01)).status.final
        run = await mesh.start(flow("nodes: {a: {type: skill, skill: absent}}", timeout="1d"))
        with pytest.raises(cellmesh.Invalid, match=r"a: .*absent"):
            await mesh.wait(run.id)
        with pytest.raises(cellmesh.NotFound):
            await mesh.wait("0" * 26)


async def test_a_wait_for_an_endless_run_ends(monkeypatch):
    monkeypatch.setattr(timekeeper, "MAX_JUMPS", 5)
    loop = f"{{type: climb, until: 'false', max_iterations: 99, body: {{nodes: {{a: {stamp('1d')}}}}}}}"
    async with testing.mesh(skills=[echo], start=START) as mesh:
        with pytest.raises(cellmesh.Invalid, match="jumped 5 times, which is the limit, to 2001-02-05"):
            await mesh.wait((await mesh.start(flow(f"nodes: {{loop: {loop}}}"))).id)


async def test_a_wrong_time_is_refused():
    wrong = {
        30: "needs a unit",
        "1 month": "not a duration",
        "2030-01-31": "with its zone",
        datetime(2030, 1, 31): "with its zone",
        "2000-01-01T00:00Z": "cannot go back",
        timedelta(days=-1): "cannot go back",
        timedelta(days=10**7): "cannot go past",
    }
    async with testing.mesh(start=START) as mesh:
        for time, message in wrong.items():
            with pytest.raises(cellmesh.Invalid, match=message):
                await mesh.advance(time)
        assert await mesh.now() == START
    with pytest.raises(cellmesh.Invalid, match="1970"):
        testing.mesh(start="1969-01-01T00:00Z")
