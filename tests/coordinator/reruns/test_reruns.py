from contextlib import aclosing
from itertools import pairwise

import pytest

import cellmesh
from cellmesh import Rejected
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.core.origin import Origin, Rerun
from cellmesh.coordinator.core.run import Run
from cellmesh.coordinator.core.substitutes import Kept, ReuseTable, fingerprint, table_record
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.load import load_file
from cellmesh.executors.machine import Wait
from cellmesh.executors.registry import NODE_TYPES
from tests.support.api import served
from tests.support.runs import PATIENCE, write
from tests.support.waits import do, site_fixture  # noqa: F401

ASK = "{type: human_approval, approvers: [clerk]}"
CALL = "{type: subgraph, workflow: child.yaml}"


def chain(**nodes):
    edges = ", ".join(f"{{from: {a}, to: {b}}}" for a, b in pairwise(nodes))
    return "nodes:\n" + "".join(f"  {n}: {nodes[n] or do(n)}\n" for n in nodes) + f"edges: [{edges}]\n"


def undone(name):
    return do(name, f"compensate: {do('undo-' + name)}")


async def again(site, run, node=None, **options):
    """The rerun as it ended. `site.calls` then holds its calls alone."""
    site.calls.clear()
    return await site.finish((await site.client.rerun(run.id, node, **options)).id)


async def test_the_node_and_what_follows_it_run_again_and_the_rest_is_reused(site):
    text = f"nodes: {{a: {do('a')}, b: {do('b')}, c: {do('c')}, aside: {do('aside')}}}\n"
    old = await site.run(text + "edges: [{from: a, to: b}, {from: b, to: c}]", label="order 7")
    new = await again(site, old, "b")
    assert (site.calls, new.output, new.rerun_of, new.label) == (["b", "c"], old.output, old.id, "order 7")
    reused = [
        each.node for each in await site.entries(new.id, "completed") if each.detail == {"reused": old.id}
    ]
    assert reused == ["a", "aside"]
    assert "reused" in {
        each.about for each in verify(await site.client.export(new.id), site.home.trust()).on_word
    }


async def test_a_node_that_only_requires_other_code_is_reused(site):
    old = await site.run(chain(a=None, b=None))
    document = write(site.folder, chain(a=do("a", "code: next"), b=None))
    assert ((await again(site, old, "b", workflow=document)).status, site.calls) == ("completed", ["b"])


async def test_what_failed_or_was_compensated_runs_again(site):
    site.faults["c"] = [Rejected()]
    old = await site.run(chain(a=None, b=undone("b"), c=None))
    assert ((await again(site, old)).status, site.calls) == ("completed", ["b", "c"])


async def test_a_rerun_undoes_only_what_it_did_itself_and_hands_on_what_it_was_given(site):
    old = await site.run(chain(a=undone("a"), b=undone("b"), c=None))
    site.faults["c"] = [Rejected()]
    failed = await again(site, old, "b")
    assert site.calls == ["b", "c", "undo-b"]
    assert ((await again(site, failed)).status, site.calls) == ("completed", ["b", "c"])


async def test_only_the_items_that_failed_run_again(site):
    body = "{nodes: {one: {type: skill, skill: do, input: {name: '${{ item }}'}}}}"
    site.faults["y"] = [Rejected()]
    old = await site.run(
        f"nodes: {{each: {{type: parallel, over: input, tolerate: 1, body: {body}}}}}", [*"xyz"]
    )
    await again(site, old)
    assert site.calls == ["y"]
    await again(site, old, "each/one", again=True)
    assert sorted(site.calls) == [*"xyz"]


async def test_an_approval_in_a_child_is_asked_again_and_the_effects_around_it_are_not_repeated(site):
    write(site.folder, chain(before=None, ask=ASK, after=None), "child")
    clerk = site.person("clerk")

    async def approved(run):
        child = await site.child(run)
        await site.reached(child, "waiting")
        assert await site.nodes(child, "completed") == ["before"]
        await site.restart()
        await site.client.approve(child, clerk)
        return await site.finish(run)

    old = await approved(await site.start(chain(call=CALL, last=None)))
    for node, calls in (("last", ["last"]), ("call/after", ["after", "last"])):
        site.calls.clear()
        await approved((await site.client.rerun(old.id, node, again=True)).id)
        assert site.calls == calls


@pytest.mark.parametrize("launches", [1, 2])
async def test_a_step_of_a_child_that_its_parent_compensated_runs_again(site, launches):
    write(site.folder, chain(kept=None, held=undone("held"), end=None), "child")
    site.faults = {"last": [Rejected()], "end": [cellmesh.Transient()] * (launches - 1)}
    call = "{type: subgraph, workflow: child.yaml, relaunch: {attempts: 2, backoff: 1ms}}"
    old = await site.run(chain(call=call, last=None))
    assert site.calls.count("undo-held") == launches
    await again(site, old)
    assert site.calls == ["held", "last"]


async def test_a_message_and_a_supplied_output_are_reused(site):
    site.faults["held"] = [Rejected()]
    last = "{type: skill, skill: do, input: {name: last, value: ['${{ nodes.mail }}', '${{ nodes.held }}']}}"
    await site.client.send("desk", "hello")
    run = await site.start(
        chain(mail="{type: inbox, agent: desk}", held=do("held", "on_failure: hold"), last=last)
    )
    await site.step(run, "held")
    await site.client.resolve(run, "supply", output=7)
    new = await again(site, await site.finish(run), "last")
    assert (new.output, site.calls) == ({"last": ["hello", 7]}, ["last"])


@pytest.mark.parametrize(("action", "calls"), [("skip", []), ("retry", ["mended"])])
async def test_a_completed_step_that_was_edited_waits_for_an_operator(site, action, calls):
    old = await site.run(chain(a=None, b=None, c=None))
    site.calls.clear()
    mended = write(site.folder, chain(a=None, b=do("mended"), c=None), "mended")
    new = (await site.client.rerun(old.id, workflow=mended)).id
    assert ([entry.node for entry in await site.reached(new, "held")], site.calls) == (["b"], [])
    await site.client.resolve(new, action)
    assert ((await site.finish(new)).status, site.calls) == ("completed", calls)


async def test_a_mended_document_cannot_lower_the_clearance_of_the_results(site):
    old = await site.run(chain(a=do("a", "placement: {clearance: secret}")))
    with pytest.raises(cellmesh.Invalid, match="may not see the data"):
        await site.client.rerun(old.id, workflow=write(site.folder, chain(a=None), "open"))


async def test_nothing_that_a_rerun_takes_over_goes_down_although_the_run_stays_secret(site):
    secret = "placement: {clearance: secret}"
    high = do("high", secret)

    def mended(**nodes):
        return write(site.folder, chain(**nodes), "mended")

    old = await site.run(f"metadata: {{name: flow, {secret}}}\n" + chain(high=high))
    with pytest.raises(cellmesh.Invalid, match="its input needs the clearance 'secret'"):
        await site.client.rerun(old.id, workflow=mended(high=high, reader=None))

    write(site.folder, chain(a=do("a", secret)), "child")
    old = await site.run(chain(high=high, call=CALL))
    # This rerun has no use for the child's result, and hands it on.
    old = await again(site, old, workflow=mended(high=high))
    write(site.folder, chain(a=None), "child")
    with pytest.raises(cellmesh.Invalid, match="the result of 'call/a' needs the clearance 'secret'"):
        await site.client.rerun(old.id, workflow=mended(high=high, call=CALL))
    await again(site, old, "call/a", workflow=mended(high=high, call=CALL))
    assert site.calls == ["a"]


async def test_what_cannot_be_rerun_is_refused_with_the_reason(site):
    write(site.folder, chain(ask=ASK), "child")
    run = await site.start(chain(call=CALL))
    child = await site.child(run)
    with pytest.raises(cellmesh.Conflict, match="wait for its end"):
        await site.client.rerun(run)
    await site.client.cancel(run)
    await site.finish(run)
    with pytest.raises(cellmesh.Conflict, match=f"is a child run: rerun {run}"):
        await site.client.rerun(child)
    for node, hint in (("cal", "did you mean 'call'"), ("ask", "OUTER/INNER")):
        with pytest.raises(cellmesh.Invalid, match=hint):
            await site.client.rerun(run, node)
    assert (await site.client.rerun(run, key="k")).id == (await site.client.rerun(run, key="k")).id


def test_no_table_of_a_rerun_can_answer_an_approval(tmp_path):
    workflow, path = load_file(write(tmp_path, chain(ask=ASK)), NODE_TYPES), (("ask", None),)
    origin = Origin(workflow="flow", digest=workflow.digest, rerun=Rerun("old"))

    def wait_given(*results):
        run = Run("r", Plan(workflow, origin, ()), origin.start(workflow, {}, 1, bytes(16)))
        run.apply(table_record(ReuseTable(1, results), 1))
        run.advance()
        return run.request_at(path)

    wait = wait_given()
    for request in (fingerprint(Wait(wait.detail), None), fingerprint(None, wait.shown)):
        assert wait_given(Kept(path, request, {"votes": []})).detail == wait.detail


async def test_over_http_a_rerun_keeps_its_initiator_and_names_its_operator(tmp_path):
    async with served(tmp_path) as api:
        admin = await api.client("admin")
        for name in ("clerk", "operator"):
            await admin.save_person(name)
        old = await admin.start(write(tmp_path, chain(ask=ASK)), initiator="clerk")
        assert (await admin.pause(old.id)).status == "paused"
        await admin.cancel(old.id)
        await admin.wait(old.id, PATIENCE)
        new = await admin.acting_for("operator").rerun(old.id, "ask")
        async with aclosing(admin.follow(new.id)) as events:
            while (await anext(events)).entry.kind != "waiting":
                pass
        await admin.approve(new.id, "clerk")
        new = await admin.wait(new.id, PATIENCE)
        assert (new.status, new.initiator, new.rerun_of) == ("completed", "clerk", old.id)
        table = [entry async for entry in admin.journal(new.id)][1]
        assert (table.kind, table.detail["by"]) == ("substitutes", "operator")


@pytest.mark.parametrize(("value", "calls"), [("'${{ run.id }}'", []), ("mended", ["act", "undo-call"])])
async def test_a_subgraphs_own_compensation_runs_only_if_its_child_did_something_anew(site, value, calls):
    def leaf(value):
        write(site.folder, chain(act=do(f"act, value: {value}")), "leaf")

    leaf("'${{ run.id }}'")
    write(site.folder, chain(inner="{type: subgraph, workflow: leaf.yaml}"), "child")
    call = f"{{type: subgraph, workflow: child.yaml, compensate: {do('undo-call')}}}"
    old = await site.run(chain(call=call, last=None))
    site.faults["last"] = [Rejected()]
    leaf(value)
    mended = write(site.folder, chain(call=call, last=None), "mended")
    start = "call/inner/act" if calls else "last"
    assert (await again(site, old, start, workflow=mended)).status == "failed"
    assert [name for name in site.calls if name != "last"] == calls
