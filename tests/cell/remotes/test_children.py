"""A parent on one mesh and its child on another."""

import asyncio
import json

import pytest
from aiohttp import web

import cellmesh
from cellmesh.cell.client import remotes as wire
from cellmesh.coordinator.runs import mail, remote_links
from cellmesh.coordinator.runs.remote_links import MAX_HOPS
from cellmesh.journal.store.contract import Put
from tests.support.api import document
from tests.support.remotes import admit, away, join, lending, pair, parent, side
from tests.support.runs import opened, until


async def lose_the_start_reply(request, handler):
    response = await handler(request)
    if request.path == "/v1/runs":
        request.transport.close()
    return response


async def no_links(near):
    return not await near.links()


async def test_a_child_that_ends_within_the_start_call_needs_no_wait(tmp_path):
    async with pair(tmp_path) as (near, far):
        flow = parent("quick", input={"box": 7}, label="A-7", correlation="c", output="${{ output.box }}")
        run = await near.finish(await near.begin(flow))
        (child,) = await far.all_runs()
        (ended,) = await near.entries(run.id, "child_ended")
        assert (run.output, child.label, child.correlation, child.caller) == (7, "A-7", "c", "near")
        assert (ended.detail["remote"], ended.detail["remote_run"]) == ("far", child.id)
        assert not await near.entries(run.id, "waiting") and not await near.links()


async def test_the_parent_parks_and_journals_remote_and_run_together(tmp_path):
    async with pair(tmp_path) as (near, far):
        run = await near.begin(parent(remote="default"))
        child = await near.attached(run)
        await near.parked(run)
        step = await near.step(run, "child")
        (waiting,) = await near.entries(run, "waiting")
        assert (waiting.detail["remote"], waiting.detail["remote_run"]) == ("far", child)
        assert (step.remote, step.remote_run, step.child) == ("far", child, None)
        await far.answer(child, "parcel")
        assert (await near.finish(run)).output == "parcel"
        assert not await near.links()


async def test_a_lost_reply_makes_no_second_child_even_if_the_default_moves(tmp_path):
    async with pair(tmp_path, silences=10_000) as (near, far):
        far.fault = lose_the_start_reply
        run = await near.begin(parent(remote="default"))
        await until(lambda: far.seen.count(("/v1/runs", 200)) > 1)
        await join(near, near.url, "other", default=True)
        far.fault = None
        await far.answer(await near.attached(run), "once")
        assert (await near.finish(run)).output == "once"
        assert len(await far.all_runs()) == 1


@pytest.mark.parametrize("action", ["retry", "fail"])
async def test_a_refusal_after_a_lost_reply_is_an_incident_and_makes_no_second_child(tmp_path, action):
    async def lose_the_reply_and_refuse(request, handler):
        if request.path == "/v1/runs":
            near.cell.take_secrets({"partner": "wrong"})
        return await lose_the_start_reply(request, handler)

    async with pair(tmp_path, silences=3) as (near, far):
        far.fault = lose_the_reply_and_refuse
        run = await near.begin(parent("quick", input={"box": 7}))
        assert "an earlier call may have started it" in (await near.step(run, "held")).why
        far.fault = None
        if action == "retry":
            near.cell.take_secrets({"partner": (tmp_path / "secret").read_text()})
        await near.client.resolve(run, action)
        assert (await near.finish(run)).status == ("completed" if action == "retry" else "failed")
        if action == "fail":
            await near.step((await near.client.rerun(run)).id, "held")
        assert len(await far.all_runs()) == 1


async def test_a_failed_child_is_relaunched_within_the_budget_and_a_cancelled_one_never(tmp_path):
    again = {"attempts": 3, "backoff": "1ms"}
    async with pair(tmp_path) as (near, far):
        await far.client.publish(document("bad", go={"type": "parallel", "set": {"x": "${{ input.none }}"}}))
        failed = await near.finish(await near.begin(parent("bad", relaunch=again)))
        children = await far.all_runs()
        assert (failed.status, len(children)) == ("failed", 3)
        assert f"the run {children[-1].id} on the remote 'far'" in failed.error
        run = await near.begin(parent(relaunch=again, retry={"attempts": 2}))
        await far.client.cancel(await near.attached(run))
        assert "cancelled" in (await near.finish(run)).error
        assert len(await far.all_runs()) == 4


async def test_a_cancel_and_a_timeout_cascade(tmp_path):
    async with pair(tmp_path) as (near, far):
        run = await near.begin(parent())
        child = await near.attached(run)
        await near.client.cancel(run)
        assert (await near.finish(run)).status == (await far.client.get(child)).status == "cancelled"
        late = await near.finish(await near.begin(parent(timeout="300ms")))
        assert "timeout" in late.error
        assert {each.status for each in await far.all_runs()} == {"cancelled"}


async def test_a_child_whose_id_was_never_heard_is_cancelled_by_its_key(tmp_path):
    async with pair(tmp_path, silences=10_000) as (near, far):
        far.fault = lose_the_start_reply
        run = await near.begin(parent())
        await until(far.all_runs)
        await near.client.cancel(run)
        assert (await near.finish(run)).status == "cancelled"
        assert [each.status for each in await far.all_runs()] == ["cancelled"]


async def test_a_remote_is_called_with_its_changed_secret(tmp_path):
    async with pair(tmp_path) as (near, far):
        near.cell.take_secrets({"partner": (await far.client.rotate_secret("near")).client_secret})
        run = await near.finish(await near.begin(parent("quick", input={"box": 7})))
        assert run.status == "completed"


async def test_a_start_that_comes_after_its_cancel_finds_it(tmp_path):
    async def no_starts(request, handler):
        return await (away(request, handler) if request.path == "/v1/runs" else handler(request))

    async with pair(tmp_path, silences=10_000) as (near, far):
        far.fault = no_starts
        run = await near.begin(parent())
        (link,) = await until(near.links)
        await near.client.cancel(run)
        assert (await near.finish(run)).status == "cancelled"
        far.fault = None
        secret = (tmp_path / "secret").read_text()
        async with cellmesh.connect(far.url, client_id="near", client_secret=secret) as late:
            with pytest.raises(cellmesh.Conflict, match="withdrawn"):
                await late.start("ask", key=link.key)
        assert await far.all_runs() == []


async def test_a_child_out_of_reach_is_recorded_and_cancelled_later(tmp_path):
    async with pair(tmp_path, silences=3) as (near, far):
        run = await near.begin(parent())
        child = await near.attached(run)
        far.fault = away
        await near.client.cancel(run)
        assert (await near.finish(run)).status == "cancelled"
        (ended,) = await near.entries(run, "child_ended")
        assert (ended.outcome, ended.detail["remote_run"]) == ("unreachable", child)
        far.fault = None
        assert (await far.finish(child)).status == "cancelled"
        await until(lambda: no_links(near))
        await near.step((await near.client.rerun(run)).id, "held")
        assert len(await far.all_runs()) == 1


async def test_a_parent_ends_if_the_start_reply_follows_its_cancel_and_then_the_remote_is_away(
    tmp_path, monkeypatch
):
    released, read = asyncio.Event(), remote_links.read

    async def read_once_the_reply_is_journaled(*arguments):
        await until(lambda: near.entries(run, "waiting"))
        await asyncio.sleep(0.05)
        return await read(*arguments)

    async def reply_late(request, handler):
        response = await handler(request)
        await released.wait()
        return response

    async with pair(tmp_path, silences=3) as (near, far):
        far.fault = reply_late
        run = await near.begin(parent())
        (child,) = await until(far.all_runs)
        await near.client.cancel(run)
        await until(lambda: near.entries(run, "cancel"))
        monkeypatch.setattr(remote_links, "read", read_once_the_reply_is_journaled)
        far.fault = away
        released.set()
        assert (await near.finish(run)).status == "cancelled"
        (ended,) = await near.entries(run, "child_ended")
        assert (ended.outcome, ended.detail["remote_run"]) == ("unreachable", child.id)


async def test_a_child_whose_ending_is_still_in_the_mail_is_not_taken_for_unstarted(tmp_path, monkeypatch):
    released, read_link, read_mail = asyncio.Event(), remote_links.read, mail.read

    async def lose_the_reply(request, handler):
        response = await handler(request)
        far.fault = None
        await released.wait()
        return web.Response(status=502) if request.path == "/v1/runs" else response

    async def not_yet(storage, id):
        items, revision = await read_mail(storage, id)
        return [] if id == run else items, revision

    async def read_once_the_sweep_has_ended_it(store, id):
        monkeypatch.setattr(remote_links, "read", read_link)
        monkeypatch.setattr(mail, "read", not_yet)
        link, _ = await read_link(store, id)  # As an earlier coordinator would have left it.
        await store.commit(remote_links.keep(remote_links.wanting(link, remote_links.Want.CANCEL, 0)))
        await until(lambda: no_links(near))
        looked.set()
        return await read_link(store, id)

    looked = asyncio.Event()
    async with pair(tmp_path) as (near, far):
        far.fault = lose_the_reply
        run = await near.begin(parent())
        (child,) = await until(far.all_runs)
        await near.client.cancel(run)
        await until(lambda: near.entries(run, "cancel"))
        monkeypatch.setattr(remote_links, "read", read_once_the_sweep_has_ended_it)
        released.set()
        await looked.wait()
        await near.client.get(run)
        monkeypatch.setattr(mail, "read", read_mail)
        await near.storage.store.commit([mail.call(run)])
        await near.finish(run)
        (ended,) = await near.entries(run, "child_ended")
        assert (ended.outcome, ended.detail.get("remote_run")) == ("cancelled", child.id)


async def test_while_an_incident_is_open_nothing_polls_and_fail_cancels_the_child(tmp_path):
    async def forgetful(request, handler):
        if request.path != f"/v1/runs/{child}/standing":
            return await handler(request)
        absent = {
            "type": "urn:cellmesh:problem:not_found",
            "title": "",
            "status": 404,
            "detail": "no such run",
        }
        return web.json_response(absent, status=404)

    async with pair(tmp_path, silences=3) as (near, far):
        run, other = await near.begin(parent(timeout="1h")), await near.begin(parent())
        child, sibling = await near.attached(run), await near.attached(other)
        far.fault = forgetful
        step = await near.step(run, "held")
        assert all(word in step.why for word in (child, "'far'", "no such run"))
        assert (step.actions, step.deadline) == (("retry", "fail"), None)
        far.fault, far.seen = None, []
        await until(lambda: far.seen.count((f"/v1/runs/{sibling}/standing", 200)) > 3)
        assert not [path for path, _ in far.seen if child in path or "withdraw" in path]
        await near.client.resolve(run, "fail")
        assert "nothing is heard" in (await near.finish(run)).error
        assert (await far.client.get(child)).status == "cancelled"


async def test_an_answer_resets_the_count_of_silences(tmp_path):
    async def now_and_then(request, handler):
        return await (away(request, handler) if len(far.seen) % 3 else handler(request))

    async with pair(tmp_path, silences=3) as (near, far):
        run = await near.begin(parent())
        child = await near.attached(run)
        far.fault, far.seen = now_and_then, []
        await until(lambda: len(far.seen) > 9)
        far.fault = None  # The notice of the ending starts a second poll, which would upset the pattern.
        await far.answer(child)
        assert (await near.finish(run)).status == "completed"
        assert not await near.entries(run, "held")


async def test_a_remote_that_is_silent_from_the_start_is_an_incident_too(tmp_path):
    async with pair(tmp_path, silences=2) as (near, far):
        far.fault = lose_the_start_reply
        run = await near.begin(parent())
        assert "the start of 'ask' on the remote 'far'" in (await near.step(run, "held")).why
        far.fault = None
        await near.client.resolve(run, "retry")
        await far.answer(await near.attached(run))
        assert (await near.finish(run)).status == "completed"
        assert len(await far.all_runs()) == 1


async def test_a_sweep_takes_a_page_and_calls_a_silent_remote_once(tmp_path, monkeypatch):
    monkeypatch.setattr("cellmesh.cell.remotes.sweep.LINKS_PER_SWEEP", 3)
    async with pair(tmp_path, poll_seconds=3600) as (near, far):
        for _ in range(5):
            await near.attached(await near.begin(parent()))
        far.fault, far.seen = away, []
        counts = []
        for _ in range(2):
            await near.cell.sweep.sweep(near.cell.session)
            counts.append((len(far.seen), [link.silences for link in await near.links()]))
        assert counts == [(1, [1, 1, 1, 0, 0]), (2, [1, 1, 1, 1, 1])]


async def test_a_damaged_link_keeps_no_other_child_waiting(tmp_path):
    async with pair(tmp_path) as (near, far):
        await join(near, far.url, notices=False)
        run = await near.begin(parent())
        child = await near.attached(run)
        await near.storage.store.commit([Put("link/0", b"{")])
        await far.answer(child)
        assert (await near.finish(run)).status == "completed"


async def test_status_and_only_the_named_variables_come_up_by_polling_alone(tmp_path):
    async def variables():
        return await near.client.variables(run)

    async def shown():
        return (await near.step(run, "child")).child_status == "waiting"

    async with pair(tmp_path) as (near, far):
        await join(near, far.url, notices=False)
        run = await near.begin(parent("ship", live_variables=["stage"], child_status="pass"))
        child = await near.attached(run)
        await until(shown)
        await far.client.pause(child)
        await near.becomes(run, "paused")
        await far.client.resume(child)
        await far.answer(child)
        assert await until(variables) == {"stage": "packed"}
        await far.answer(child)
        await near.finish(run)
        assert await variables() == {"stage": "posted"}
        assert len(await near.entries(run, "variable")) == 2
        assert not [path for path, _ in near.seen if path.startswith(wire.NOTICE_PATH)]


async def test_the_initiator_crosses_only_by_a_granted_proof(tmp_path):
    async def initiator_there(**settings):
        run = await near.finish(await near.begin(parent("quick", **settings), initiator="clerk"))
        return run.error or (await far.all_runs())[-1].initiator

    async with pair(tmp_path) as (near, far):
        assert "unknown or blocked" in await initiator_there()
        await far.client.save_person("clerk")
        assert await initiator_there() == "clerk"
        assert await initiator_there(initiator="none") is None
        await far.client.change_caller("near", proofs=[])
        assert await initiator_there() is None
        await join(near, far.url)
        await far.client.change_caller("near", proofs=["asserted"])
        assert await initiator_there() == "clerk"


async def test_a_two_person_child_is_anonymous_only_if_its_parent_names_nobody(tmp_path):
    ask = {"type": "human_approval", "approvers": ["ann", "bob"], "two_person": True}
    async with pair(tmp_path) as (near, far):
        await far.client.publish(document("two", ask=ask))
        await far.client.change_caller("near", proofs=[])
        await join(near, far.url)
        refused = await near.finish(await near.begin(parent("two"), initiator="ann"))
        assert "cannot be told who started" in refused.error
        child = await near.attached(await near.begin(parent("two", initiator="none"), initiator="ann"))
        assert [run.id for run in await far.all_runs()] == [child]


async def test_whoever_reran_the_parent_crosses_with_its_initiator(tmp_path):
    async with pair(tmp_path) as (near, far):
        await far.client.save_person("clerk")
        old = await near.finish(await near.begin(parent("quick"), initiator="clerk"))
        [node] = (await near.client.graph(old.id)).nodes
        old = await near.finish((await near.client.rerun(old.id, node.id, initiator="operator")).id)
        assert "unknown or blocked" in old.error
        await far.client.save_person("operator")
        await near.finish((await near.client.rerun(old.id)).id)
        there = (await far.all_runs())[-1]
        assert (there.initiator, there.rerun_by) == ("clerk", ("operator",))


@pytest.mark.parametrize(
    ("placement", "cleared"),
    [
        ({"clearance": "confidential"}, {"clearance": "secret"}),
        ({"topology": {"zone": "eu"}}, {"topology": {"zone": "eu"}}),
    ],
)
async def test_data_goes_only_to_a_remote_that_is_cleared_for_it(tmp_path, placement, cleared):
    async with pair(tmp_path) as (near, far):
        far.seen.clear()
        flow = parent("quick", placement=placement)
        assert f"lacks the {next(iter(placement))}" in (await near.finish(await near.begin(flow))).error
        assert not [path for path, _ in far.seen if path == "/v1/runs"]
        await join(near, far.url, **cleared)
        assert (await near.finish(await near.begin(flow))).status == "completed"


async def test_a_live_variable_carries_the_clearance_of_what_was_sent(tmp_path):
    def step(remote, **settings):
        return {"type": "subgraph", "remote": remote, "workflow": "quick", **settings}

    flow = document(
        edges=[{"from": "seed", "to": "vault"}, {"from": "vault", "to": "leak"}],
        seed={"type": "parallel", "placement": {"clearance": "secret"}},
        vault=step("vault", input={"x": "${{ nodes.seed }}"}, live_variables=["echo"]),
        leak=step("far", input={"x": "${{ has(vars.echo) }}"}),
    )
    async with pair(tmp_path) as (near, far):
        await join(near, far.url, "vault", clearance="secret")
        assert "'far' lacks the clearance" in (await near.finish(await near.begin(flow))).error


async def test_a_refusal_fails_the_step_with_its_cause(tmp_path):
    async with pair(tmp_path) as (near, _):
        missing = await near.finish(await near.begin(parent("none")))
        assert "no workflow named 'none' is published: publish it, or correct the name" in missing.error
        assert "no remote 'none'" in (await near.finish(await near.begin(parent(remote="none")))).error
        with pytest.raises(cellmesh.DocumentError, match="published"):
            await near.begin(parent("ask.yaml"))


async def test_workflows_that_start_each_other_come_to_an_end(tmp_path):
    async with side(tmp_path / "mesh", {}) as first:
        secret = await admit(first, tmp_path)
    async with side(tmp_path / "mesh", lending(secret, poll_seconds=0.05)) as mesh:
        await join(mesh, mesh.url)
        await mesh.client.publish(parent("order"))
        assert "start each other" in (await mesh.finish(await mesh.begin("order"))).error
        assert len(await mesh.all_runs()) == MAX_HOPS + 1


async def test_an_embedded_cell_runs_a_remote_child_and_passes_its_trace_on(tmp_path):
    traces = []

    async def watching(request, handler):
        traces.append(request.headers.get("traceparent"))
        return await handler(request)

    async with side(tmp_path / "far", {}) as far:
        config = tmp_path / "cell.json"
        config.write_text(json.dumps(lending(await admit(far, tmp_path), poll_seconds=0.05)))
        async with opened(tmp_path, config=config) as near:
            assert (await join(near, far.url)).warning is None
            far.fault = watching
            run = (await near.client.start(parent())).id
            await far.answer((await until(far.all_runs))[0].id, "parcel")
            assert (await near.finish(run)).output == "parcel"
    assert [trace[:3] for trace in traces if trace] == ["00-"]


async def test_a_rerun_asks_before_it_starts_a_child_that_did_not_complete_afresh(tmp_path):
    async with pair(tmp_path) as (near, far):
        run = await near.begin(parent())
        await far.client.cancel(await near.attached(run))
        await near.finish(run)
        step = await near.step(rerun := (await near.client.rerun(run)).id, "held")
        as_in_earlier_journals = (
            "this step may have taken effect before the rerun, under a key that cannot be used again: "
            "look whether it did, since `retry` does it under a new effect key"
        )
        assert (as_in_earlier_journals in step.why, len(await far.all_runs())) == (True, 1)
        await near.client.resolve(rerun, "retry")
        await far.answer(await near.attached(rerun), "parcel")
        await near.finish(rerun)
        again = await near.finish((await near.client.rerun(rerun)).id)
        assert (again.output, len(await far.all_runs())) == ("parcel", 2)


async def test_a_rerun_reuses_a_completed_remote_child(tmp_path):
    flow = parent("quick", input={"box": 1})
    flow["nodes"]["after"], flow["edges"] = {"type": "parallel"}, [{"from": "child", "to": "after"}]
    async with pair(tmp_path) as (near, far):
        first = await near.finish(await near.begin(flow))
        again = await near.client.wait((await near.client.rerun(first.id, node="after")).id)
        assert (again.output, len(await far.all_runs())) == ({"box": 1}, 1)


AT_ONCE = {"attempts": 2, "backoff": "1ms"}


async def no_withdrawals(request, handler):
    return await (away(request, handler) if request.path == "/v1/withdrawals" else handler(request))


async def test_a_step_takes_the_output_of_a_child_that_completed_before_its_timeout_reached_it(tmp_path):
    async def complete_it_first(request, handler):
        if request.path == "/v1/withdrawals":
            child = (await until(far.all_runs))[0].id
            if not (await far.client.get(child)).status.final:
                await far.answer(child, "parcel")
                await far.finish(child)
        return await handler(request)

    async with pair(tmp_path) as (near, far):
        far.fault = complete_it_first
        run = await near.finish(
            await near.begin(parent(timeout="1s", retry=AT_ONCE, output="a ${{ output }}"))
        )
        assert (run.output, len(await far.all_runs())) == ("a parcel", 1)


@pytest.mark.parametrize("reachable", [True, False])
async def test_a_retry_around_a_child_that_could_not_be_stopped_starts_no_second_one(tmp_path, reachable):
    body = {
        "nodes": {
            "child": {"type": "subgraph", "remote": "far", "workflow": "ask"},
            "check": {"type": "subgraph", "remote": "far", "workflow": "ship"},
        }
    }
    both = {"type": "parallel", "over": "[1]", "body": body, "on_failure": "hold"}
    flow = document("order", metadata={"output": "${{ nodes.both[0].child }}"}, both=both)
    async with pair(tmp_path, silences=10_000 if reachable else 3) as (near, far):
        run = await near.begin(flow)
        await near.attached(run, other_than=await near.attached(run))
        child, check = [(await far.client.runs(workflow=name)).runs[0].id for name in ("ask", "ship")]
        far.fault = no_withdrawals
        await far.client.cancel(check)
        await until(lambda: ("/v1/withdrawals", 503) in far.seen)
        await far.answer(child, "parcel")
        await far.finish(child)
        far.fault = None if reachable else no_withdrawals
        await near.step(run, "held")
        far.fault = None
        await near.client.resolve(run, "retry")
        if not reachable:
            assert f"the run {child} on the remote 'far' may have" in (await near.step(run, "held")).why
            await near.client.resolve(run, "supply", output="parcel")
        second = await near.attached(run, other_than=child)
        for _ in range(2):
            await far.answer(second)
        assert (await near.finish(run)).output == "parcel"
        assert [each.workflow for each in await far.all_runs()].count("ask") == 1


async def test_a_timeout_is_not_retried_while_its_child_may_still_run(tmp_path):
    async with pair(tmp_path, silences=3) as (near, far):
        far.fault = no_withdrawals
        run = await near.finish(await near.begin(parent(timeout="1s", retry=AT_ONCE)))
        (child,) = await far.all_runs()
        assert "timeout" in run.error and f"the run {child.id} on the remote 'far' may have" in run.error
