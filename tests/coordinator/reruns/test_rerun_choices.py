"""What a rerun repeats: not another rerun, other items, or the timers before what it reuses."""

import asyncio
from contextlib import nullcontext

import pytest

import cellmesh
from cellmesh import Rejected
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.runs import keys, summaries
from tests.coordinator.reruns.test_reruns import CALL, again, chain
from tests.support.etcd import Etcd
from tests.support.runs import write
from tests.support.waits import do, site_fixture, site_in  # noqa: F401


def named(expression):
    return f'{{type: skill, skill: do, input: {{name: "${{{{ {expression} }}}}"}}}}'


EACH = (
    "{type: parallel, over: input, body: {nodes: {"
    f"""look: {named("'look ' + item")}, bill: {named("'bill ' + item")}, tell: {named("'tell ' + item")}"""
    "}, edges: [{from: look, to: bill}, {from: bill, to: tell}]}}"
)


def loop(step=None):
    body = f"{{nodes: {{poll: {step or named('string(iteration)')}}}}}"
    return f"{{type: climb, max_iterations: 3, every: 20ms, until: iteration == 3, body: {body}}}"


async def timers(site, run):
    """Those that a run, which must verify, waited out."""
    assert verify(await site.client.export(run.id), site.home.trust()).verdict == "complete"
    return [each.node for each in await site.entries(run.id, "timer")]


async def test_a_second_rerun_is_refused_by_the_name_of_the_first_unless_it_is_meant(site):
    site.faults["pay"] = [Rejected()]
    old = await site.run(chain(pay=None))
    first = await again(site, old, key="one")
    for key in (None, "two"):
        with pytest.raises(cellmesh.ClientError, match=f"rerun already, as {first.id}.*--again"):
            await site.client.rerun(old.id, key=key)
    assert (await site.client.rerun(old.id, key="one")).id == first.id
    assert site.calls == ["pay"]
    third = await again(site, first)
    assert site.calls == []
    second = await again(site, old, again=True)
    assert site.calls == ["pay"]
    assert (await site.client.get(old.id)).reruns == (first.id, second.id)
    assert (await site.client.get(first.id)).reruns == (third.id,)


@pytest.mark.parametrize("etcd", [False, True])
async def test_reruns_that_race_give_one_run(tmp_path, etcd):
    with Etcd(tmp_path / "etcd") if etcd else nullcontext() as server:
        async with site_in(tmp_path, server and server.address) as site:
            old = await site.run(chain(pay=None))
            tries = [site.client.rerun(old.id, "pay", key=key) for key in (None, None, None, "a", "b")]
            answers = await asyncio.gather(*tries, return_exceptions=True)
            [made] = [each for each in answers if not isinstance(each, Exception)]
            assert all(made.id in str(each) for each in answers)
            await site.finish(made.id)
            assert site.calls == ["pay", "pay"]


async def test_a_rerun_counts_after_it_is_deleted_and_goes_with_the_run_that_it_repeated(site):
    old, store = await site.run(chain(pay=None)), site.storage.store
    first = await again(site, old, "pay")
    kept = [(await summaries.read(store, run.id))[0] for run in (first, old)]
    await store.commit(summaries.erase(kept[0]))
    with pytest.raises(cellmesh.ClientError, match=first.id):
        await site.client.rerun(old.id)
    await store.commit(summaries.erase(kept[1]))
    assert await site.stored(keys.reruns(old.id)) == []


@pytest.mark.parametrize(
    ("node", "calls"),
    [("each[1]/bill", ["bill y", "tell y", "sum"]), ("each[2]", ["look z", "bill z", "tell z", "sum"])],
)
async def test_one_item_runs_again_alone(site, node, calls):
    old = await site.run(chain(each=EACH, sum=None), [*"xyz"])
    assert ((await again(site, old, node)).output, site.calls) == (old.output, calls)


async def test_the_passes_after_one_that_runs_again_run_again_too(site):
    write(site.folder, chain(loop=loop()), "child")
    await again(site, await site.run(chain(call=CALL)), "call/loop[2]/poll")
    assert site.calls == ["2", "3"]


async def test_an_item_that_the_run_never_had_is_refused(site):
    old = await site.run(chain(each=EACH, sum=None), ["x"])
    for node in ("each[1]/bill", "each/bill[0]", "sum[0]"):
        with pytest.raises(cellmesh.ClientError, match="never began the item or pass"):
            await site.client.rerun(old.id, node)
    with pytest.raises(cellmesh.ClientError, match="has no node"):
        await site.client.rerun(old.id, "each[-1]/bill")


@pytest.mark.parametrize(
    "wait",
    [do("wait", "delay: 20ms"), "{type: parallel, delay: 20ms}", CALL.replace("}", ", delay: 20ms}"), loop()],
    ids=["effect", "decision", "child", "climb"],
)
async def test_a_timer_is_waited_out_again_only_before_a_step_that_runs_again(site, wait):
    write(site.folder, chain(inner=None), "child")
    old = await site.run(chain(wait=wait, then=None, last=None))
    first = await again(site, old, "last")
    second = await again(site, first, "last")
    assert (await timers(site, first), await timers(site, second), site.calls) == ([], [], ["last"])
    assert await timers(site, await again(site, second, "wait")) == await timers(site, old) != []


async def test_a_delay_at_the_end_of_a_child_is_followed_by_its_parents_next_step(site):
    write(site.folder, chain(inner=None, rest="{type: parallel, delay: 20ms}"), "child")
    old = await site.run(chain(call=CALL, then=None, last=None))
    for node, rung in (("last", []), ("then", ["rest"])):
        new = await again(site, old, node, again=True)
        assert await site.nodes(await site.child(new.id), "timer") == rung


async def test_only_steps_that_run_again_keep_their_pace(site):
    def paced(step):
        return chain(wait=step[:-1] + ", delay: 20ms}", loop=loop(step))

    old = await site.run(paced(named("run.id")))
    assert await timers(site, new := await again(site, old)) == []
    mended = write(site.folder, paced(do("mended")), "mended")
    assert await timers(site, await again(site, new, "wait", workflow=mended)) == ["wait", "loop", "loop"]


@pytest.mark.parametrize(
    ("wait", "rung"),
    [("inbox, agent: desk", []), ("inbox, link: true", []), ("human_approval, approvers: [clerk]", ["wait"])],
)
async def test_a_wait_that_timed_out_is_not_repeated_unless_it_is_an_approval(site, wait, rung):
    text = chain(wait=f"{{type: {wait}, timeout: 20ms}}", then=named("errors.wait.message"), last=None)
    old = await site.run(text.replace("to: then", "to: then, case: timeout"))
    new = await again(site, old, "last")
    assert (await timers(site, new), site.calls) == (rung, ["last"])
    assert await timers(site, await again(site, new, "then")) == ["wait"]


async def test_an_item_that_failed_by_its_timeout_waits_again(site):
    body = "{nodes: {wait: {type: inbox, agent: desk, timeout: 20ms}}}"
    old = await site.run(chain(each=f"{{type: parallel, over: [1], tolerate: 1, body: {body}}}", sum=None))
    await site.client.send("desk", "late")
    assert len(await site.entries((await again(site, old)).id, "message")) == 1
