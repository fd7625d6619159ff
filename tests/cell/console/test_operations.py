"""The operations that the console adds to the API, and its files."""

import asyncio
import hashlib
import json
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace

import cellmesh
from cellmesh.cell.console import files
from cellmesh.cell.service.runs import inspection, transcripts
from cellmesh.coordinator.audit import replay
from cellmesh.coordinator.lifecycle import archive
from tests.support.api import LINK, QUICK, document, served
from tests.support.runs import until


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path, clearance="public") as site:
        yield site


async def ended(client, flow, given=None):
    return (await client.wait((await client.start(flow, given)).id)).id


async def test_a_graph_has_its_bodies_and_each_node_an_address(site):
    shop = await site.client("shop")
    fan = {"type": "parallel", "over": "[1]", "body": {"nodes": {"a/b": {"type": "parallel"}}}}
    edges = [{"from": "ask", "to": "fan", "case": True, "when": "1 < 2"}]
    run = await ended(shop, document(edges=edges, ask={"type": "conditional", "if": "true"}, fan=fan))
    graph = await shop.graph(run)
    assert [(e.source, e.target, e.case, e.when) for e in graph.edges] == [("ask", "fan", "true", "1 < 2")]
    [inner] = graph.nodes[1].body.nodes
    assert (inner.id, inner.address) == ("a/b", "/nodes/fan/body/nodes/a~1b")
    assert [ruling.offer for ruling in await shop.explain(run, inner.address)] == [None]
    with pytest.raises(cellmesh.NotFound, match="no node at this address"):
        await shop.explain(run, "/nodes/absent")


async def test_a_long_payload_is_cut_and_says_so(site):
    shop = await site.client("shop")
    short, *_ = await shop.payloads(await ended(shop, QUICK, {"n": 2**70}))
    assert (short.kind, json.loads(short.text), short.cut) == ("start", {"n": 2**70}, False)
    long, *_ = await shop.payloads(await ended(shop, QUICK, "é" * inspection.MAX_PAYLOAD_BYTES))
    assert (long.text, long.cut) == ('"' + "é" * (inspection.MAX_PAYLOAD_BYTES // 2 - 1), True)


@pytest.mark.tampers
async def test_the_verdict_follows_the_stored_journal(site):
    shop = await site.client("shop")
    assert (await shop.verify((await shop.start(LINK)).id)).verdict == "valid_so_far"
    run = await ended(shop, QUICK, "private")
    assert (await shop.verify(run)).verdict == "complete"

    await archive.rewrite(site.storage, run, lambda journal: journal.redacting([0]))
    assert (await shop.verify(run)).verdict == "redacted"
    assert (await shop.payloads(run))[0].text is None
    assert [node.id for node in (await shop.graph(run)).nodes] == ["go"]

    def without_an_entry(journal):
        return replace(journal, entries=journal.entries[:1] + journal.entries[2:])

    await archive.rewrite(site.storage, run, without_an_entry)
    found = await shop.verify(run)
    assert (found.verdict, found.problem.startswith(f"entry 1 of {run}")) == ("invalid", True)


async def test_a_cell_answers_while_it_verifies_and_refuses_a_pile_of_them(site, monkeypatch):
    shop, go_on, verify = await site.client("shop"), threading.Event(), replay.verify
    run = await ended(shop, QUICK)
    monkeypatch.setattr(replay, "verify", lambda *given: go_on.wait(60) and verify(*given))
    calls = [asyncio.create_task(site.local().verify(run)) for _ in range(inspection.MAX_VERIFICATIONS + 1)]
    try:
        await until(calls[-1].done)
        assert (await shop.get(run)).status == "completed"
        assert not any(call.done() for call in calls[:-1])
    finally:
        go_on.set()
    *verified, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert {each.verdict for each in verified} == {"complete"}
    assert isinstance(refused, cellmesh.Overloaded)


async def test_a_cell_that_does_not_fit_a_run_shows_nothing_of_it(site):
    secret = document(metadata={"placement": {"clearance": "secret"}}, go={"type": "parallel"})
    async with cellmesh.open(site.home.path) as cleared:
        run = await ended(cleared, secret)
    shop = await site.client("shop")
    for call in (shop.graph, shop.payloads, shop.verify, lambda run: shop.explain(run, "/nodes/go")):
        with pytest.raises(cellmesh.Misplaced):
            await call(run)


async def test_files_come_with_a_strict_policy_and_are_not_sent_twice():
    app = web.Application()
    files.mount(app)
    async with TestClient(TestServer(app)) as http:
        for path, kind in (("/", "text/html"), ("/console/run/layout.js", "text/javascript")):
            answer = await http.get(path)
            policy = answer.headers["Content-Security-Policy"]
            assert (answer.content_type, "default-src 'none'" in policy) == (kind, True)
            assert "unsafe" not in policy
            assert (await http.get(path, headers={"If-None-Match": answer.headers["ETag"]})).status == 304
        assert (await http.get("/console/%2E%2E/files.py")).status == 404


def test_the_layout_library_is_the_published_file():
    folder = files.STATIC / "vendor/dagre"
    published = (folder / "VERSION").read_text().split()[-1]
    assert hashlib.sha256((folder / "dagre.esm.js").read_bytes()).hexdigest() == published


async def test_an_action_leaves_alone_an_incident_that_it_does_not_name(site):
    """The step's attempts count from 1 again when the node around it is retried."""
    client = site.local()
    bad = {"type": "conditional", "if": "1 / item > 0", "on_failure": "hold"}
    each = {"type": "parallel", "over": [0], "retry": {"attempts": 2, "backoff": "1ms"}, "on_failure": "hold"}
    run = (await client.start(document(each=each | {"body": {"nodes": {"bad": bad}}}))).id

    async def held(node, other_than=None):
        async def found():
            steps = (await client.get(run)).steps
            return next((s for s in steps if s.node == node and s.incident not in (None, other_than)), None)

        return await until(found)

    first = await held("each[0]/bad")
    with pytest.raises(cellmesh.Conflict, match="held after attempt 1"):
        await client.resolve(run, "skip", attempt=2)
    assert (await client.select("resolve", {"live": True}, action="skip", attempt=2)).runs == []
    await client.resolve(run, "fail", attempt=1, incident=first.incident)
    await held("each")
    await client.resolve(run, "retry")
    second = await held("each[0]/bad", first.incident)
    assert second.attempt == first.attempt
    with pytest.raises(cellmesh.Conflict, match="not the incident that was meant"):
        await client.resolve(run, "skip", attempt=first.attempt, incident=first.incident)
    await client.resolve(run, "skip", incident=second.incident)
    assert (await client.wait(run)).status == "completed"


async def test_unplaced_lists_steps_and_runs_that_no_cell_fits_for_their_tenant_alone(site):
    client = site.local()
    north = {"placement": {"topology": {"zone": "north"}}}
    far = {"type": "service_call", "service": "data", "op": "query", "sql": "select 1"} | north
    flows = document(far=far), document(metadata=north, go={"type": "parallel"}), LINK
    step, whole, _ = [(await client.start(flow)).id for flow in flows]

    async def both():
        return len((await client.unplaced()).runs) == 2

    await until(both)
    first = await client.unplaced(limit=1)
    rest = await client.unplaced(cursor=first.cursor)
    found = {run.id: run.steps[0] for run in first.runs + rest.runs}
    assert {run: each.node for run, each in found.items()} == {step: "far", whole: "(run)"}
    assert found[whole].why == "no live cell may coordinate the run: 0 of 1 cell fits: 1 topology"
    assert (await site.local("other").unplaced()).runs == []


async def test_a_transcript_is_cut_to_its_limits_and_says_what_is_redacted(site):
    client, most = site.local(), transcripts.MAX_MESSAGES
    earlier = [{"role": "user", "content": [{"text": "hi"}], "tool_calls": [7]}] * most
    agent = {"type": "agent", "model": "small", "messages": "${{ input }}", "prompt": "Go on"}
    mock = {"models": {"small": [{"output": {"text": "x" * (transcripts.MAX_TEXT + 3)}}]}}
    run = (await client.wait((await client.start(document(help=agent), earlier, mock=mock)).id)).id
    found = await client.transcript(run, "help")
    assert (len(found.messages), found.earlier, found.awaited, found.redacted) == (most, 2, None, False)
    assert found.messages[0].text == '[{"text":"hi"}]'
    assert found.messages[-1].text.endswith("x… (3 more characters)")
    with pytest.raises(cellmesh.NotFound, match="no agent at 'other'"):
        await client.transcript(run, "other")
    await archive.rewrite(site.storage, run, lambda journal: journal.redacting(range(100)))
    found = await client.transcript(run, "help")
    assert (found.messages, found.redacted) == ([], True)
