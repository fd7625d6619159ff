"""Every test here runs unchanged against the client in process and the client over HTTP."""

from datetime import UTC, datetime, timedelta

import pytest

import cellmesh
from cellmesh import Conflict, Invalid, NotFound, Overloaded, Unproven
from cellmesh.coordinator.runs import queue_limit, summaries
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.store.sqlite.store import SqliteStore
from tests.support.api import LINK, QUICK, document, served
from tests.support.runs import Bench, until, write

APPROVAL = document(ask={"type": "human_approval", "approvers": ["role:finance"], "title": "Pay?"})
HELD = document("held", bad={"type": "conditional", "if": "input.absent", "on_failure": "hold"})


@pytest.fixture(params=["in process", "http"])
async def bench(request, tmp_path):
    async with served(tmp_path) as site:
        yield Bench(tmp_path, await site.client("shop") if request.param == "http" else site.local())


@pytest.fixture
def mesh(bench):
    return bench.client


@pytest.fixture
def room_for_two(monkeypatch):
    for name, value in {"MAX_WAITING": 2, "COUNTED_EVERY": 1, "MARK_SECONDS": 0}.items():
        monkeypatch.setattr(queue_limit, name, value)


async def test_a_key_names_one_run_and_one_input(bench, mesh):
    await mesh.publish(QUICK)
    given = {"n": 2**70, "x": 1.0, "text": "é\n"}
    run = await bench.finish((await mesh.start("quick", given, key="k")).id)
    assert run.status == "completed" and repr(run.output) == repr(given)
    assert await mesh.start("quick", given, key="k") == run
    with pytest.raises(Conflict, match=run.id):
        await mesh.start("quick", {}, key="k")
    assert [each.name for each in await mesh.definitions()] == ["quick"]


async def test_a_wrong_argument_is_named_and_nothing_is_written(mesh):
    wrong = [("key", "k" * 129), ("correlation", "c" * 256), ("label", "a\nb"), ("label", 5)]
    for field, value in [*wrong, ("input", {"a": {1}}), ("input", float("nan")), ("notify_variables", "ab")]:
        with pytest.raises(Invalid) as refusal:
            await mesh.start(QUICK, **{field: value})
        assert refusal.value.field == field
    for absent in (mesh.start("absent"), mesh.get("../x"), mesh.wait("0" * 26), anext(mesh.follow("0" * 26))):
        with pytest.raises(NotFound):
            await absent
    with pytest.raises(cellmesh.DocumentError):
        await mesh.start(document(a={"type": "loop"}))
    assert (await mesh.runs()).runs == []


async def test_keys_and_labels_may_have_the_spaces_and_joiners_of_any_script(mesh):
    text = "\u5c71\u7530\u3000\u0645\u06cc\u200c\u0631\u00a01"
    run = await mesh.start(QUICK, key=text, label=text, correlation=text)
    [listed] = (await mesh.runs(label=text, correlation=text)).runs
    assert (listed.id, listed.label, listed.correlation) == (run.id, text, text)
    assert await mesh.send("desk", 1, id=text)


async def test_a_file_brings_its_includes_from_beside_it_and_from_the_mesh(bench, mesh):
    await mesh.publish(QUICK)
    await mesh.publish_contract("terms", {"clauses": [{"name": "always", "check": "true"}]})
    write(bench.folder, "nodes: {q: {type: subgraph, workflow: quick, input: {a: 1}}}", "inner")
    nodes = "nodes: {i: {type: subgraph, workflow: inner.yaml}, c: {type: contract, contract: terms}}"
    assert (await bench.run(nodes)).output["i"] == {"q": {"a": 1}}


async def test_runs_are_listed_newest_first_by_each_filter(bench, mesh):
    done = [(await mesh.start(QUICK, label=f"l{n % 2}", correlation="c")).id for n in range(5)]
    live = await mesh.start(LINK, correlation="c")
    for run in done:
        await mesh.wait(run)

    async def listed(**filters):
        page = await mesh.runs(limit=2, **filters)
        ids = [run.id for run in page.runs]
        return ids + (await listed(**filters | {"cursor": page.cursor}) if page.cursor else [])

    assert await listed() == await listed(correlation="c") == sorted([*done, live.id], reverse=True)
    assert await listed(status="completed") == await listed(workflow="quick") == sorted(done, reverse=True)
    assert await listed(label="l1") == sorted(done[1::2], reverse=True)
    assert await listed(correlation="c", live=True) == await listed(live=True) == [live.id]
    assert live.id in await listed(since=live.started) and live.id not in await listed(until=live.started)
    assert await listed(since=datetime.now(UTC) + timedelta(days=1)) == []


async def test_a_run_that_changes_its_status_during_a_listing_is_still_among_the_live(mesh, monkeypatch):
    run, moves = (await mesh.start(LINK)).id, []
    paused, waiting = (summaries.index("default", summaries.By.STATUS, s) for s in ("paused", "waiting"))

    async def has(status):
        return (await mesh.get(run)).status == status

    def dodging(read):
        async def dodged(store, prefixes, **more):
            """Before each read, the run leaves the index that is to be read."""
            if waiting in str(prefixes) and await has("waiting"):
                moves.append(await mesh.pause(run))
                await until(lambda: has("paused"))
            elif paused in str(prefixes) and await has("paused"):
                moves.append(await mesh.resume(run))
                await until(lambda: has("waiting"))
            return await read(store, prefixes, **more)

        return dodged

    await until(lambda: has("waiting"))
    for name in ("range", "snapshot"):
        monkeypatch.setattr(SqliteStore, name, dodging(getattr(SqliteStore, name)))
    assert [each.id for each in (await mesh.runs(live=True)).runs] == [run]
    assert moves


async def test_follow_gives_each_entry_once_and_then_the_run(bench, mesh):
    run = (await mesh.start(LINK)).id
    await mesh.set_variable(run, "note", [1])
    assert await mesh.variables(run) == {"note": [1]}
    assert not (await mesh.wait(run, 0.05)).status.final
    events = []
    async for event in mesh.follow(run):
        events.append(event)
        if event.entry and event.entry.kind == "waiting":
            await mesh.signal(run, "go")
    assert [event.entry for event in events[:-1]] == await bench.entries(run)
    assert events[-1].run == await bench.finish(run) and events[-1].run.output == {"ask": "go"}
    assert [event async for event in mesh.follow(run, after=2)] == events[3:]
    with pytest.raises(Conflict):
        await mesh.set_variable(run, "note", 2)


async def test_a_link_checks_its_context_and_resumes_once(bench, mesh):
    link = {"type": "inbox", "link": True, "outcomes": ["yes"], "context": {"form": "f1"}}
    run = (await mesh.start(document(ask=link))).id
    handle, right = (await bench.step(run, "message")).handle, {"form": "f1"}
    assert (await mesh.view_step(handle)).outcomes == ("yes",)
    for context in (None, {"form": "f2"}, right | {"other": 1}):
        assert (await mesh.access_step(handle, context=context)).reply == "refused"
        assert (await mesh.resume_step(handle, outcome="yes", context=context)).reply == "refused"
        with pytest.raises(Conflict):
            await mesh.signal(run, outcome="yes", context=context)
    with pytest.raises(NotFound):
        await mesh.view_step(f"{run}.{'0' * 32}")
    replies = [
        (await mesh.resume_step(handle, 7, outcome=each, context=right)).reply
        for each in ("no", "yes", "yes")
    ]
    assert replies == ["refused", "resumed", "moved_on"]
    assert (await bench.finish(run)).output == {"ask": 7}


async def test_a_handle_may_come_too_early_or_too_late(bench, mesh):
    nodes = {
        "tell": {"type": "parallel", "set": {"handle": "${{ handles.ask }}"}},
        "gate": {"type": "inbox", "agent": "desk"},
        "ask": {"type": "inbox", "link": True, "timeout": "1s"},
    }
    edges = [{"from": "tell", "to": "gate"}, {"from": "gate", "to": "ask"}]
    run = (await mesh.start(document(edges=edges, **nodes))).id
    handle = (await until(lambda: mesh.variables(run)))["handle"]
    assert (await mesh.resume_step(handle)).reply == "refused"
    assert [await mesh.send("desk", 1, id="m") for _ in range(2)] == [True, False]
    await bench.finish(run)
    assert (await mesh.resume_step(handle)).reply == "expired"


async def test_a_step_names_the_agent_that_it_waits_for(bench, mesh):
    for flow, agent in (
        (document(take={"type": "inbox", "agent": "front desk"}), "front desk"),
        (LINK, None),
    ):
        assert (await bench.step((await mesh.start(flow)).id, "message")).agent == agent


async def test_a_full_inbox_refuses_new_messages_until_one_is_taken(bench, mesh, room_for_two):
    assert [await mesh.send("desk", n, id=str(n)) for n in (1, 2, 2)] == [True, True, False]
    with pytest.raises(Overloaded, match="holds 2 messages"):
        await mesh.send("desk", 3, id="3")
    assert await mesh.send("another", 3)
    await bench.finish((await mesh.start(document(take={"type": "inbox", "agent": "desk"}))).id)
    assert await mesh.send("desk", 3, id="3")


async def test_a_full_queue_refuses_new_starts_until_it_moves(bench, mesh, room_for_two):
    flow = document(metadata={"concurrency": {"limit": 1}}, **LINK["nodes"])
    holder, second, third = [(await mesh.start(flow, key=key)).id for key in "abc"]
    with pytest.raises(Overloaded, match="2 runs of flow wait"):
        await mesh.start(flow, key="d")
    assert (await mesh.start(flow, key="c")).id == third and len((await mesh.runs()).runs) == 3
    await mesh.cancel(holder)
    await bench.step(second, "message")
    assert (await mesh.start(flow, key="d")).status == "waiting"


async def test_an_approval_needs_a_proven_approver(bench, mesh):
    await mesh.save_person("clerk")
    await mesh.save_person("treasurer", roles=["finance"], blocked=True)
    run = (await mesh.start(APPROVAL, initiator="clerk")).id
    handle = (await bench.step(run, "approval")).handle
    assert (await mesh.view_step(handle)).title == "Pay?"
    with pytest.raises(Conflict, match="proven person"):
        await mesh.signal(run)
    assert (await mesh.resume_step(handle, outcome="approved")).reply == "refused"
    assert (await mesh.access_step(handle, person="clerk")).reply == "refused"
    for person in (None, "treasurer"):
        with pytest.raises(Unproven):
            await mesh.approve(run, person)
    await mesh.save_person("treasurer", blocked=False)
    assert (await mesh.access_step(handle, person="treasurer")).reply == "open"
    await mesh.approve(run, "treasurer", comment="two\nlines")
    ended = await bench.finish(run)
    assert (ended.initiator, ended.output["ask"]["votes"][0]["comment"]) == ("clerk", "two\nlines")


async def test_a_vote_is_signed_on_the_client(bench, mesh):
    bench.home.enroll(Purpose.PERSON, "treasurer", roles=["finance"])
    key = bench.home.person_identity("treasurer")
    first, second = [(await mesh.start(APPROVAL)).id for _ in range(2)]
    await mesh.save_person("treasurer", blocked=True)
    with pytest.raises(Unproven):
        await mesh.reject(first, key)
    await mesh.save_person("treasurer", blocked=False)
    await mesh.reject(first, key)
    handle = (await bench.step(second, "approval")).handle
    assert (await mesh.resume_step(handle, outcome="approved", person=key)).reply == "resumed"
    assert [(await bench.finish(run)).status for run in (first, second)] == ["refused", "completed"]


@pytest.mark.parametrize(
    ("how", "step", "parent"),
    [("ignore", None, "waiting"), ("show", "held", "waiting"), ("pass", "held", "held")],
)
async def test_a_childs_incident_shows_in_its_parent_as_asked(bench, mesh, how, step, parent):
    await mesh.publish(HELD)
    run = (await mesh.start(document(sub={"type": "subgraph", "workflow": "held", "child_status": how}))).id

    async def incidents():
        return (await mesh.incidents()).runs

    async def settled():
        found = await mesh.get(run)
        return found.status == parent and found

    [child] = await until(incidents)
    assert [each.node for each in child.steps] == ["bad"]
    assert (await until(settled)).steps[0].child_status == step
    await (mesh.resolve(child.id, "fail") if how == "pass" else mesh.cancel(run))
    assert (await bench.finish(run)).status == ("failed" if how == "pass" else "cancelled")
