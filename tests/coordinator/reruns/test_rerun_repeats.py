"""A rerun never does a completed step again unasked, whatever has become of its arguments."""

import pytest

import cellmesh
from cellmesh import Rejected
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.core.origin import Origin, Rerun
from cellmesh.coordinator.core.requests import EffectRequest, Incident
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.substitutes import Kept, ReuseTable, table_record
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from tests.coordinator.reruns.test_reruns import ASK, CALL, again, chain, undone
from tests.support.runs import write
from tests.support.waits import do, site_fixture  # noqa: F401

MAIL = "{type: inbox, agent: desk}"


def valued(name, expression, more=""):
    return do(f'{name}, value: "${{{{ {expression} }}}}"', more)


async def verifies(site, run):
    return verify(await site.client.export(run.id), site.home.trust()).verdict == "complete"


async def test_the_runs_id_and_the_time_neither_repeat_nor_undo_a_step(site):
    pay = valued("pay", "[run.id, string(now), input.n]", f"compensate: {do('refund')}")
    old = await site.run(chain(pay=pay, last=None), {"n": 1})
    site.faults["last"] = [Rejected()]
    failed = await again(site, old, "last")
    assert site.calls == ["last"]
    assert await verifies(site, await again(site, failed)) and site.calls == ["last"]


async def test_a_respelt_number_is_the_same_argument_and_the_same_input(site):
    old = await site.run(chain(pay=do("pay, value: 1")), {"n": 1.0}, key="k")
    assert await site.start(chain(pay=do("pay, value: 1")), {"n": 1}, key="k") == old.id
    await again(site, old, workflow=write(site.folder, chain(pay=do("pay, value: 1.0")), "mended"))
    assert site.calls == []


@pytest.mark.parametrize(
    ("action", "calls", "paid_for"),
    [("skip", ["last"], "ann"), ("retry", ["pay", "last"], "bob"), ("fail", [], None)],
)
async def test_a_completed_step_that_reads_other_data_waits_for_an_operator(site, action, calls, paid_for):
    ask = ASK.replace("clerk", "ann, bob")
    text = chain(ask=ask, pay=valued("pay", "nodes.ask.votes[0].voter"), last=valued("last", "nodes.pay"))

    async def approved(run, voter):
        await site.reached(run, "waiting")
        await site.client.approve(run, voter)
        return run

    old = await site.finish(await approved(await site.start(text), "ann"))
    site.calls.clear()
    new = await approved((await site.client.rerun(old.id, "last")).id, "bob")
    await site.step(new, "held")
    await site.restart()
    assert site.calls == []
    await site.client.resolve(new, action)
    ended = await site.finish(new)
    assert (site.calls, ended.output) == (calls, paid_for and {"last": paid_for})
    assert await verifies(site, ended)


@pytest.mark.parametrize("faults", [[], [cellmesh.Uncertain()]])
@pytest.mark.parametrize(
    ("edited", "words"),
    [
        (do("pay, value: 2"), "with other arguments"),
        ("{type: skill, skill: other}", "by calling the skill 'do', and it now calls the skill 'other'"),
    ],
)
async def test_the_incident_of_an_edited_step_says_what_changed(site, faults, edited, words):
    site.faults["pay"] = list(faults)
    old = await site.run(chain(pay=do("pay, value: 1")))
    new = await site.client.rerun(old.id, workflow=write(site.folder, chain(pay=edited), "edited"))
    assert words in (await site.step(new.id, "held")).why


async def test_items_that_have_moved_wait_for_an_operator_and_added_ones_do_not(site):
    def each(items):
        body = f"{{nodes: {{pay: {valued('pay', 'item')}}}}}"
        return chain(each=f"{{type: parallel, over: {items}, body: {body}}}")

    old = await site.run(each([1, 2]))
    longer = await again(site, old, workflow=write(site.folder, each([1, 2, 3]), "longer"))
    moved = await site.client.rerun(longer.id, workflow=write(site.folder, each([0, 1, 2, 3]), "moved"))
    await site.step(moved.id, "held")
    await site.client.cancel(moved.id)
    still = await site.client.rerun((await site.finish(moved.id)).id)
    assert [entry.node for entry in await site.reached(still.id, "held")] == ["each"]
    assert site.calls == ["pay"]


@pytest.mark.parametrize("in_child", [False, True])
async def test_a_variable_from_outside_is_set_again_where_the_old_run_got_it(site, in_child):
    text = chain(
        init="{type: parallel, set: {amount: 600}}",
        quote=valued("quote", "vars.amount"),
        mail=MAIL,
        pay=valued("pay", "vars.amount"),
        last=valued("last", "vars.amount"),
    )
    write(site.folder, text, "child")
    run = await site.start(chain(call=CALL) if in_child else text)
    waiting = await site.child(run) if in_child else run
    await site.reached(waiting, "waiting")
    await site.client.set_variable(waiting, "amount", 500)
    await site.client.send("desk", "go")
    ended = await site.finish(run)
    for _ in range(2):
        ended = await again(site, ended, "call/last" if in_child else "last")
        assert (site.calls, site.seen["last"]) == (["last"], 500)
    assert await verifies(site, ended)


async def test_a_variable_that_is_set_in_the_rerun_outweighs_the_old_one(site):
    run = await site.start(chain(ask=ASK, mail=MAIL, pay=valued("pay", "vars.amount")))
    await site.reached(run, "waiting")
    await site.client.approve(run, "clerk")
    await site.reached(run, "waiting", 2)
    await site.client.set_variable(run, "amount", 500)
    await site.client.send("desk", "go")
    new = (await site.client.rerun((await site.finish(run)).id, "pay")).id
    await site.reached(new, "waiting")
    await site.client.set_variable(new, "amount", 400)
    await site.client.approve(new, "clerk")
    assert (await site.finish(new)).output == {"pay": 400}


@pytest.mark.parametrize(("format", "request_type"), [(1, EffectRequest), (2, EffectRequest), (3, Incident)])
def test_an_older_table_keeps_its_rules(tmp_path, format, request_type):
    workflow, path = load_file(write(tmp_path, chain(pay=None)), NODE_TYPES), (("pay", None),)
    origin = Origin(workflow="flow", digest=workflow.digest, rerun=Rerun("old"))
    run = Run("r", Plan(workflow, origin, ()), origin.start(workflow, {}, 1, bytes(16)))
    run.apply(table_record(ReuseTable(format, (Kept(path, "other arguments"),)), 1))
    run.advance()
    assert isinstance(run.request_at(path), request_type)


async def test_only_the_latest_of_a_family_is_rerun_without_again(site):
    site.faults["pay"] = [Rejected(), Rejected()]
    old = await site.run(chain(pay=undone("pay")))
    failed = await again(site, old)
    paid = await again(site, old, again=True)
    latest = await again(site, paid)
    for run in old, failed, paid:
        with pytest.raises(cellmesh.Conflict, match=f"as {latest.id}"):
            await site.client.rerun(run.id)
    assert (site.calls, (await site.client.get(failed.id)).reruns) == ([], ())
