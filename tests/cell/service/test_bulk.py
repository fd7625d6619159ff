"""Finding runs, and acting on all that are found."""

from datetime import timedelta

import pytest

import cellmesh
from cellmesh.cell.client import bulk
from cellmesh.cell.service.runs import listing
from cellmesh.coordinator.lifecycle import retention
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys
from tests.support.api import LINK, QUICK, document, served
from tests.support.runs import until, write

BAD = {"type": "conditional", "if": "input.absent"}
FAILS, HELD = document("fails", bad=BAD), document("held", bad=BAD | {"on_failure": "hold"})


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


@pytest.fixture
async def mesh(site):
    return await site.client("shop")


async def found(mesh, **filters):
    return [run.id for run in (await mesh.runs(**filters)).runs][::-1]


async def started(mesh, workflow, count, status, **options):
    runs = [(await mesh.start(workflow, **options)).id for _ in range(count)]
    await reached(mesh, runs, status)
    return sorted(runs)


async def reached(mesh, runs, status):
    async def all_there():
        return {(await mesh.get(run)).status for run in runs} == {status}

    await until(all_there)


async def interrupted(mesh, monkeypatch, selection):
    """After its first two runs."""

    def stop(outcome):
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(bulk, "MAX_BATCH", 2)
        await mesh.apply(selection, stop)


async def test_runs_are_found_by_key_by_time_and_by_a_part_of_the_label(site, mesh, monkeypatch):
    first = await mesh.start(QUICK, key="A-7", label="Order of STRAẞE 5")
    second = await mesh.start(LINK, key="A-7", label="100% [late]")
    third = await mesh.start(QUICK, key="A-8")
    assert await found(mesh, key="A-7") == [first.id, second.id]
    assert await found(mesh, key="A-7", workflow="link") == [second.id]
    assert await found(mesh, search="strasse") == [first.id]
    assert await found(mesh, search="% [") == [second.id]
    assert await found(mesh, key="A-8", since=third.started) == [third.id]
    assert await found(mesh, key="A-8", until=third.started) == []
    assert await found(await site.client("other"), key="A-7") == []
    await mesh.wait(third.id)
    await retention.sweep(site.storage, Retention(), clock.now() + 30 * DAY)
    assert await found(mesh, key="A-8") == [third.id]
    monkeypatch.setattr(listing, "MAX_EXAMINED", 1)
    assert (await mesh.select("cancel", {"search": "late"})).runs == [second.id]


async def test_only_the_runs_that_were_counted_are_acted_on(mesh):
    counted = await started(mesh, LINK, 2, "waiting")
    selection = await mesh.select("pause", {"workflow": "link"})
    late = await started(mesh, LINK, 1, "waiting")
    await mesh.cancel(counted[0])
    await mesh.wait(counted[0])
    assert {each.run: each.done for each in await mesh.apply(selection)} == {
        counted[0]: False,
        counted[1]: True,
    }
    assert (await mesh.select("pause", {"live": True})).runs == late
    await mesh.apply(await mesh.select("resume", {"live": True}))
    await reached(mesh, counted[1:], "waiting")


async def test_a_child_is_cancelled_by_its_parent_and_so_takes_no_error_edge(mesh):
    await mesh.publish(LINK)
    edges = [{"from": "sub", "to": "alert", "case": "error"}]
    parent = document(
        "parent", edges, sub={"type": "subgraph", "workflow": "link"}, alert={"type": "parallel"}
    )
    run = (await mesh.start(parent)).id
    child = await until(lambda: found(mesh, workflow="link", status="waiting"))
    assert [each.run for each in await mesh.apply(await mesh.select("cancel", {"live": True}))] == [run]
    await reached(mesh, [run, *child], "cancelled")
    assert "alert" not in {entry.node async for entry in mesh.journal(run)}


async def test_a_repeat_does_not_rerun_the_reruns_that_failed_again(site, mesh, monkeypatch):
    runs = await started(mesh, FAILS, 3, "failed")
    where = {"status": "failed", "since": (await mesh.get(runs[0])).started}
    await interrupted(mesh, monkeypatch, await mesh.select("rerun", where))
    await reached(mesh, await found(mesh), "failed")
    rest = await mesh.select("rerun", where | {"since": where["since"] - timedelta(seconds=1)})
    assert (rest.runs, rest.earlier) == (runs[:1], runs[:0:-1])
    await mesh.apply(rest)
    reruns = [each for run in runs for each in (await mesh.get(run)).reruns]
    assert len(reruns) == 3 and len(await found(mesh)) == 6
    await reached(mesh, reruns, "failed")
    assert sorted((await mesh.select("rerun", where)).runs) == sorted(reruns)
    assert (await site.storage.store.range(keys.JOBS)).items == []


async def test_a_repeat_does_not_retry_a_step_that_is_held_again(mesh, monkeypatch):
    runs = await started(mesh, HELD, 3, "held")
    await interrupted(mesh, monkeypatch, await mesh.select("resolve", {"workflow": "held"}, action="retry"))
    await reached(mesh, runs, "held")
    await mesh.apply(await mesh.select("resolve", {"workflow": "held"}, action="retry"))
    for run in runs:
        assert [entry.kind async for entry in mesh.journal(run)].count("operator") == 1


async def test_an_incident_that_was_not_counted_is_left_alone(mesh):
    again, same = await started(mesh, HELD, 2, "held")
    selection = await mesh.select("resolve", {"workflow": "held"}, action="fail")
    await mesh.resolve(again, "retry")
    await reached(mesh, [again], "held")
    outcomes = {each.run: each for each in await mesh.apply(selection)}
    assert outcomes[same].done and not outcomes[again].done
    assert "since it was counted" in outcomes[again].error
    assert [entry.outcome async for entry in mesh.journal(again) if entry.kind == "operator"] == ["retry"]


async def test_the_incidents_of_a_run_include_all_those_of_its_children(mesh):
    await mesh.publish(HELD | {"nodes": dict.fromkeys("ab", HELD["nodes"]["bad"])})
    run = (await mesh.start(document("parent", sub={"type": "subgraph", "workflow": "held"}))).id
    other = await started(mesh, "held", 1, "held")

    async def listed():
        return (await mesh.incidents(workflow="parent")).runs

    assert [step.node for step in (await until(listed))[0].steps] == ["a", "b"]
    await mesh.apply(await mesh.select("resolve", {"workflow": "parent"}, action="fail"))
    assert (await mesh.wait(run)).status == "failed"
    assert await found(mesh, status="held") == other


async def test_a_rerun_takes_a_file_and_one_refusal_stops_no_other(tmp_path, mesh):
    fits, unfit = [(await mesh.wait((await mesh.start(FAILS, given)).id)).id for given in ({"n": 1}, {})]
    fixed = write(tmp_path, "metadata: {name: fixed, inputs: {required: [n]}}\nnodes: {go: {type: parallel}}")
    selection = await mesh.select("rerun", {"workflow": "fails"}, workflow=fixed)
    outcomes = {each.run: each for each in await mesh.apply(selection)}
    assert "does not fit" in outcomes[unfit].error and not outcomes[unfit].done
    assert (await mesh.wait(outcomes[fits].answers[0]["run"])).status == "completed"


async def test_runs_move_once_to_a_document_and_gain_its_attributes(mesh, monkeypatch):
    runs = await started(mesh, LINK, 3, "waiting", input={"n": 1})
    fixed = LINK | {"metadata": {"name": "link", "attributes": {"n": "${{ input.n }}"}}}
    trial = await mesh.apply(await mesh.select("migrate", {"live": True}, to=QUICK, dry_run=True))
    assert [(each.done, "ask" in each.error) for each in trial] == 3 * [(False, True)]
    await interrupted(mesh, monkeypatch, await mesh.select("migrate", {"live": True}, to=fixed))
    assert [
        each.run for each in await mesh.apply(await mesh.select("migrate", {"live": True}, to=fixed))
    ] == runs[:1]
    for run in runs:
        await mesh.signal(run)
        await mesh.wait(run)
        assert [entry.kind async for entry in mesh.journal(run)].count("migrate") == 1
    assert await found(mesh, attributes={"n": 1}) == runs


@pytest.mark.parametrize(
    ("verb", "where", "arguments", "words"),
    [
        ("cancel", {}, {}, "give a filter"),
        ("cancel", {"attributes": {}}, {}, "give a filter"),
        ("cancel", {"live": True, "label": None}, {}, "label is None"),
        ("cancel", {"live": True, "label": ""}, {}, "label"),
        ("cancel", {"lable": "x"}, {}, "lable"),
        ("delete", {"live": True}, {}, "verb"),
        ("rerun", {"status": "failed"}, {"again": True}, "again is for one run"),
        ("rerun", {"status": "failed"}, {"workflow": "absent"}, "absent"),
        ("resolve", {"live": True}, {}, "action"),
    ],
)
async def test_a_mistake_is_refused_before_any_run_is_touched(site, verb, where, arguments, words):
    with pytest.raises(cellmesh.ClientError, match=words):
        await site.local().select(verb, where, **arguments)


async def test_a_caller_needs_the_scope_of_the_operation_and_reaches_only_its_own_runs(site, mesh):
    [run] = await started(mesh, LINK, 1, "waiting")
    other = await site.client("other", scopes=["read", "drive"])
    with pytest.raises(cellmesh.Forbidden, match="admin"):
        await other.select("pause", {"live": True})
    assert await other.apply(await mesh.select("cancel", {"live": True})) == [bulk.Outcome(run)]
    assert (await mesh.get(run)).status == "waiting"


async def test_a_signal_reaches_each_live_run_of_a_correlation_once_for_an_id(site, mesh):
    ask = LINK["nodes"]["ask"]
    twice = document("twice", [{"from": "a", "to": "b"}], a=ask, b=ask)
    runs = await started(mesh, twice, 2, "waiting", correlation="order 7")
    await started(mesh, twice, 1, "waiting", correlation="order 8")
    for expected in (True, False):
        outcomes = await mesh.signal_all(correlation="order 7", message="paid", id="payment")
        assert {each.run: each.done for each in outcomes} == dict.fromkeys(runs, expected)
    with pytest.raises(cellmesh.Conflict, match="waits"):
        await mesh.signal_all(correlation="order 7", node="a")
    await mesh.signal_all(correlation="order 7", message="sent")
    assert [(await mesh.wait(run)).output for run in runs] == 2 * [{"b": "sent"}]
    with pytest.raises(cellmesh.NotFound):
        await mesh.signal_all(correlation="order 7")
    await retention.sweep(site.storage, Retention(), clock.now() + 400 * DAY)
    assert (await site.storage.store.range(keys.JOBS)).items == []
