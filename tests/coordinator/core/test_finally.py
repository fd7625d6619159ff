import pytest

from cellmesh import Conflict, Rejected
from cellmesh.journal.records import Kind
from tests.support.moved import do, moved_fixture  # noqa: F401
from tests.support.plays import KEYS, Play
from tests.support.runs import write

TOLD = "[run.status, run.error, run.cause == null ? null : run.cause.type, nodes.?a.orValue(null)]"
LAST = do("last", value=TOLD)
FIRST = do("a", "compensate: " + do("undo"))
WAIT = "{type: inbox, link: true}"


def flow(then, last=LAST, more="", name="flow"):
    return f"""
        metadata: {{name: {name}, timeout: 1h, finally: {{nodes: {{last: {last}}}, {more}}}}}
        nodes: {{a: {FIRST}, b: {then}}}
        edges: [{{from: a, to: b}}]
    """


@pytest.mark.parametrize(
    ("then", "status", "cause"),
    [
        (do("b"), "completed", None),
        (do("broken"), "failed", "KeyError"),
        (do("b", "end: refused"), "refused", None),
        ("{type: gate, effects: {all: -1}}", "refused", "refused"),
        (WAIT, "failed", "timeout"),
        (WAIT, "cancelled", None),
    ],
)
async def test_it_runs_once_at_every_ending_after_compensation(moved, then, status, cause):
    moved.faults["broken"] = [KeyError("x")]
    started = await moved.start(flow(then))
    if status == "cancelled":
        await moved.mesh.cancel(started)
    run = await moved.mesh.wait(started)
    assert (run.status, moved.seen["last"]) == (status, [status, run.error, cause, "a"])
    undone = ["undo"] * (status != "completed")
    assert [name for name in moved.calls if name in ("undo", "last")] == [*undone, "last"]


@pytest.mark.parametrize(("then", "error"), [("b", None), ("broken", "b: the cause")])
async def test_its_failure_shows_beside_the_ending_and_changes_nothing(moved, then, error):
    moved.faults = {"broken": [Rejected("the cause")], "last": [Rejected("no pager")]}
    run = await moved.run(flow(do(then)))
    assert (run.error, run.output) == (error, None if error else {"b": "b"})
    assert [(each.node, each.error) for each in run.tolerated] == [("finally/last", "no pager")]


async def test_it_has_a_deadline_and_neither_a_cancel_nor_a_pause_stops_it(moved):
    started = await moved.start(flow(do("b"), WAIT, "timeout: 2h"))
    await moved.mesh.cancel(started)
    with pytest.raises(Conflict, match="finally"):
        await moved.mesh.pause(started)
    run = await moved.mesh.wait(started)
    assert (run.status, run.tolerated[0].outcome) == ("completed", "timeout")
    assert await moved.seconds(started, "seal", None) == [7200]


async def test_an_outage_does_not_use_up_its_time(moved):
    run = await moved.start(flow(do("b"), do("last", "delay: 1m, retry: {attempts: 2}")))
    moved.faults["last"] = [OSError()]
    await moved.outage("1d")
    assert ((await moved.mesh.wait(run)).tolerated, moved.calls.count("last")) == ((), 2)


async def test_it_runs_for_a_cancel_that_waited_long_for_a_cell(moved):
    run = await moved.start(flow(WAIT))
    await moved.mesh.stop_cell()
    await moved.mesh.cancel(run)
    await moved.mesh.advance("30m")
    await moved.mesh.start_cell()
    assert ((await moved.mesh.wait(run)).tolerated, moved.seen["last"][0]) == ((), "cancelled")


async def test_a_child_has_its_own_and_a_rerun_never_reuses_one(moved):
    write(moved.folder, flow(do("b"), do("inner"), name="child"), "child")
    run = await moved.run(flow("{type: subgraph, workflow: child.yaml}"))
    assert moved.calls == ["a", "a", "b", "inner", "last"]
    await moved.mesh.wait((await moved.mesh.rerun(run.id, "finally")).id)
    assert moved.calls[5:] == ["inner", "last"]


async def test_its_steps_can_be_mocked(moved):
    mock = {"nodes": {"b": {"error": "transient", "type": "Gone"}, "finally/last": {"output": 1}}}
    run = await moved.run(flow(do("b")), mock=mock)
    assert (run.status, run.tolerated, moved.calls) == ("failed", (), ["a", "undo"])


def test_a_journal_that_leaves_it_out_is_invalid():
    nodes = "nodes: {a: {type: parallel}}"
    text = f"{{cellmesh: 1, metadata: {{name: f, finally: {{{nodes}}}}}, {nodes}}}"
    honest, forged = Play(text), Play(text, until=(Kind.INTENT, "finally"))
    forged.forge(honest.writer.read(KEYS.trust)[-1].record)
    assert (honest.verdict().verdict, forged.verdict().verdict) == ("complete", "invalid")


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (do("tell", "end: failed"), "tell ended the run as failed, after charge: declined"),
        (do("broken", "end: failed"), "tell: no pager, after charge: declined"),
        (
            "{type: parallel, over: '[1]', body: {nodes: {stop: {type: parallel, end: failed}}}}",
            "tell[0]/stop ended the run as failed, after charge: declined",
        ),
    ],
)
async def test_a_node_that_ends_the_run_keeps_the_cause(moved, handler, error):
    moved.faults = {"charge": [Rejected("declined")], "broken": [Rejected("no pager")]}
    run = await moved.run(f"""
        nodes: {{charge: {do("charge")}, log: {do("log")}, tell: {handler}}}
        edges: [{{from: charge, to: log, case: error}}, {{from: log, to: tell}}]
    """)
    assert run.error == error
