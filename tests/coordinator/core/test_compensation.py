from itertools import pairwise

import pytest

from cellmesh import Rejected, Transient, Uncertain
from tests.support.crashes import timelines
from tests.support.documents import document, graph
from tests.support.runs import until, write
from tests.support.scripted import says, scripted
from tests.support.waits import site_fixture  # noqa: F401

WAIT = {"type": "inbox", "agent": "desk"}


def plain(name, given=None, **settings):
    return {"type": "skill", "skill": "do", "input": {"name": name, **(given or {})}, **settings}


def undo(name, **settings):
    return plain(f"undo {name}", {"value": "${{ output }}"}, **settings)


def step(name, given=None, **settings):
    return plain(name, given, **{"compensate": undo(name), **settings})


def chain(**nodes):
    """Nodes and edges, one after another."""
    return nodes, " ".join(f"{a}>{b}" for a, b in pairwise(nodes))


STOP = plain("stop", end="failed")


async def start(site, nodes_and_edges, **metadata):
    return (await site.client.start(document(*nodes_and_edges, **metadata))).id


async def published(site, name, nodes_and_edges):
    await site.client.publish(document(*nodes_and_edges, name=name))
    return {"type": "subgraph", "workflow": name}


def undone(site):
    return [name.removeprefix("undo ") for name in site.calls if name.startswith("undo ")]


async def test_a_run_that_completes_undoes_nothing(site):
    call = await published(site, "child", chain(b=step("b")))
    assert (await site.finish(await start(site, chain(a=step("a"), call=call)))).status == "completed"
    assert site.calls == ["a", "b"]


@pytest.mark.parametrize(
    ("last", "status"),
    [
        (step("broken"), "failed"),
        ({"type": "gate", "effects": {"customer": -1}}, "refused"),
        (plain("last", end="failed"), "failed"),
        (plain("last", end="refused"), "refused"),
    ],
    ids=["failure", "refusal", "end failed", "end refused"],
)
async def test_steps_that_took_effect_are_undone_in_reverse_order_and_see_their_output(site, last, status):
    site.faults["broken"] = [Rejected()]
    steps = chain(a=step("a", {"value": {"id": 7}}), b=plain("b"), c=step("c"), last=last)
    assert (await site.finish(await start(site, steps))).status == status
    assert (undone(site), site.seen["undo a"]) == (["c", "a"], {"id": 7})
    assert len(set(site.keys)) == len(site.calls)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_cancel_and_the_runs_timeout_compensate_after_a_restart(site, later, how):
    run = await start(site, chain(a=step("a"), b=step("b"), wait=WAIT), timeout="1h")
    await site.reached(run, "waiting")
    await site.down()
    if how == "cancel":
        await site.client.cancel(run)
    else:
        later(hours=2)
    await site.up()
    assert (await site.finish(run)).status == ("cancelled" if how == "cancel" else "failed")
    assert (undone(site), site.seen["undo a"]) == (["b", "a"], "a")


@pytest.mark.parametrize("how", ["uncertain", "uncertain, then rejected", "timeout", "cancel"])
async def test_a_step_that_may_have_taken_effect_is_undone_with_a_null_output(site, how):
    site.faults["b"] = [Uncertain(), Rejected()] if how.startswith("uncertain") else []
    settings = {
        "timeout": {"timeout": "500ms"},
        "uncertain, then rejected": {"retry": {"attempts": 2, "backoff": "1ms"}},
    }
    run = await start(site, chain(a=step("a"), b=step("b", {"hang": True}, **settings.get(how, {}))))
    if how == "cancel":
        await until(lambda: "b" in site.calls)
        await site.client.cancel(run)
    await site.finish(run)
    assert (undone(site), site.seen["undo b"]) == (["b", "a"], None)


async def test_a_step_that_never_began_is_not_undone(site):
    nowhere = step("nowhere", placement={"topology": {"region": "moon"}})
    await site.finish(
        await start(site, ({"nowhere": nowhere, "later": step("later", delay="1h"), "stop": STOP}, ""))
    )
    assert site.calls == ["stop"]


async def test_every_item_and_pass_of_a_body_is_undone_with_its_own_names(site):
    each = {"type": "parallel", "over": "['a', 'b']", "max_concurrency": 1}
    each["body"] = graph({"work": step("${{ item }}${{ iteration }}")})
    rounds = {"type": "climb", "until": "iteration == 2", "max_iterations": 2, "body": graph({"each": each})}
    run = await start(site, chain(rounds=rounds, wait=WAIT))
    await site.reached(run, "waiting")
    await site.restart()
    await site.client.cancel(run)
    await site.finish(run)
    assert undone(site) == ["b2", "a2", "b1", "a1"]


async def test_a_fan_out_that_was_stopped_midway_is_undone_as_a_whole(site):
    site.faults["b"] = [Rejected()]
    each = {"type": "parallel", "over": "['a', 'b']", "max_concurrency": 1, "compensate": undo("all")}
    await site.finish(await start(site, chain(each=each | {"body": graph({"work": plain("${{ item }}")})})))
    assert (undone(site), site.seen["undo all"]) == (["all"], None)


@pytest.mark.parametrize("child", ["completed", "failed", "running"])
async def test_children_and_grandchildren_are_undone_once_in_reverse_order(site, child):
    grandchild = await published(site, "grandchild", chain(c=step("c")))
    last = {"completed": plain("last"), "failed": STOP, "running": {"type": "inbox", "agent": "other"}}[child]
    call = await published(site, "child", chain(b=step("b"), call=grandchild, d=step("d"), last=last))
    run = await start(site, chain(a=step("a"), call=call, wait=WAIT))
    if child != "failed":
        await site.reached(run if child == "completed" else await site.child(run), "waiting")
        await site.restart()
        await site.client.cancel(run)
    await site.finish(run)
    assert (undone(site), site.seen["undo c"]) == (["d", "c", "b", "a"], "c")


async def test_a_subgraphs_own_compensation_comes_before_those_of_its_child(site):
    call = await published(site, "child", chain(b=step("b")))
    await site.finish(await start(site, chain(call=call | {"compensate": undo("call")}, stop=STOP)))
    assert (undone(site), site.seen["undo call"]) == (["call", "b"], {"b": "b"})


async def test_a_child_that_completes_just_as_its_parent_is_cancelled_is_undone(site, monkeypatch):
    call = await published(site, "child", chain(b=step("b"), wait=WAIT))
    run = await start(site, chain(call=call | {"compensate": undo("call")}))
    child = await site.child(run)
    await site.down()
    with monkeypatch.context() as patch:
        patch.setattr("cellmesh.cell.runtime.cell.Cell._wants", lambda _, summary: summary.id == child)
        await site.up()
        await site.client.cancel(run)
        await site.client.send("desk", None)
        assert (await site.finish(child)).status == "completed"
        await site.down()
    await site.up()
    assert ((await site.finish(run)).status, undone(site)) == ("cancelled", ["call", "b"])


def test_a_saga_with_a_child_and_a_message_is_undone_whichever_commit_its_cell_dies_at(tmp_path):
    def noted(value):
        return f"type: skill, skill: note, input: {{value: '{value}'}}"

    child = f"""
    nodes:
      take: {{type: inbox, agent: desk, set: {{got: "${{{{ output }}}}"}}}}
      b: {{{noted("b")}, compensate: {{{noted("undo b")}}}}}
    edges: [{{from: take, to: b}}]
    """
    parent = f"""
    nodes:
      tell: {{type: service_call, service: messaging, op: send, input: {{agent: desk, message: parcel}}}}
      call: {{type: subgraph, workflow: child.yaml, live_variables: [got]}}
      c: {{{noted("c")}, compensate: {{{noted("undo ${{ vars.got }}")}}}, end: failed}}
    edges: [{{from: tell, to: call}}, {{from: call, to: c}}]
    """
    write(tmp_path, child, "child")
    told = timelines(write(tmp_path, parent), "each")
    assert len(told) > 10
    for timeline in told:
        timeline.check_nothing_completed_ran_again()
        effects = list({key: value for key, _, value in timeline.effects}.values())
        assert (timeline.status, effects) == ("failed", ["b", "c", "undo parcel", "undo b"])


async def test_the_completed_child_of_a_step_that_was_retried_and_failed_is_undone_once(site):
    call = await published(site, "child", chain(b=step("b")))
    run = await start(site, chain(call=call | {"output": "${{ output.missing }}", "on_failure": "hold"}))
    for count, action in enumerate(["retry", "fail"], 1):
        await site.reached(run, "held", count)
        await site.client.resolve(run, action)
    await site.finish(run)
    assert (site.calls, len(set(site.keys))) == (["b", "undo b"], 2)


async def test_a_compensation_has_its_own_retries(site):
    site.faults["undo a"] = [Transient()] * 2
    patient = undo("a", retry={"attempts": 3, "backoff": "1ms"})
    await site.finish(await start(site, chain(a=step("a", compensate=patient), stop=STOP)))
    assert undone(site) == ["a"] * 3


@pytest.mark.parametrize("action", ["retry", "supply", "skip", "cancel_branch", "fail"])
async def test_a_compensation_that_fails_is_an_incident_and_the_rest_wait_for_it(site, action):
    site.faults["undo b"] = [Rejected("already shipped")]
    run = await start(site, chain(a=step("a"), b=step("b"), stop=STOP))
    await site.reached(run, "held")
    await site.restart()
    assert ((await site.client.cancel(run)).status, undone(site)) == ("held", ["b"])
    await site.client.resolve(run, action, node="b/compensate")
    assert (await site.finish(run)).status == "failed"
    assert undone(site) == (["b", "b", "a"] if action == "retry" else ["b", "a"])


async def test_a_supplied_output_is_undone_and_a_skipped_step_is_not(site):
    site.faults = {"a": [Rejected()], "b": [Rejected()]}
    run = await start(site, chain(a=step("a", on_failure="hold"), b=step("b", on_failure="hold"), stop=STOP))
    await site.reached(run, "held")
    await site.client.resolve(run, "supply", output="by hand")
    await site.reached(run, "held", 2)
    await site.client.resolve(run, "skip")
    await site.finish(run)
    assert (undone(site), site.seen["undo a"]) == (["a"], "by hand")


async def test_a_compensation_inherits_the_placement_of_its_step(site):
    await site.down()
    await site.up(topology={"region": "eu"})
    run = await start(site, chain(a=step("a", placement={"topology": {"region": "eu"}}), wait=WAIT))
    await site.reached(run, "waiting")
    await site.down()
    await site.up(topology={"region": "us"})
    await site.client.cancel(run)
    assert ((await site.step(run, "unplaced")).node, undone(site)) == ("a/compensate", [])
    await site.down()
    await site.up(topology={"region": "eu"})
    await site.finish(run)
    assert undone(site) == ["a"]


async def test_an_agent_that_undoes_a_childs_subgraph_keeps_its_own_placement(site):
    agent = {"type": "agent", "model": "small", "prompt": "Undo", "placement": {"topology": {"region": "eu"}}}
    inner = await published(site, "leaf", chain(a=plain("a")))
    call = await published(site, "middle", chain(inner=inner | {"compensate": agent}))
    async with scripted(says("Undone")) as model:
        (config := site.folder / "cell.yaml").write_text(f"models: {{small: {{url: '{model.url}'}}}}")
        await site.down()
        await site.up(config=config, topology={"region": "us"})
        run = await start(site, chain(call=call, stop=STOP))
        assert (await site.step(run, "unplaced")).node == "call/inner/compensate[0]/model"
        await site.down()
        assert model.requests == []
        await site.up(config=config, topology={"region": "eu"})
        assert ((await site.finish(run)).status, len(model.requests)) == ("failed", 1)
