"""A secret workflow has a marker in every place where users' data can go, and none is found in clear."""

import asyncio
import hmac
import json
from contextlib import aclosing, asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from obstore.store import S3Store

import cellmesh
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.levels import keys_of
from tests.support.api import ALL, document
from tests.support.cells import mesh
from tests.support.etcd import Etcd
from tests.support.markers import MARKER, marked, places_for, places_in
from tests.support.needs import ROOT
from tests.support.runs import until
from tests.support.s3 import BUCKET, S3

SKILLS = ROOT / "tests/mesh/marking_skills.py"
SECRET = {"placement": {"clearance": "secret"}}


def of(place):
    return f"${{{{ input.mark }}}}-{place}"


def skill(name, zone, **given):
    arguments = {"mark": "${{ input.mark }}", **given}
    return {"type": "skill", "skill": name, "input": arguments, "placement": {"topology": {"zone": zone}}}


def service(name, op, /, **given):
    return {"type": "service_call", "service": name, "op": op, "input": given}


CHILD = document("child", metadata={**SECRET, "output": "${{ input }}"}, go={"type": "parallel"})
FLOW = document(
    metadata={
        **SECRET,
        "description": marked("document"),
        "attributes": {"customer": of("attribute")},
        "concurrency": {"limit": 1, "key": "input.mark"},
        "output": {"file": "${{ nodes.spread.file }}", "large": "${{ nodes.enlarge }}"},
    },
    edges=[
        {"from": "spread", "to": "enlarge"},
        {"from": "enlarge", "to": "ask"},
        {"from": "route", "to": "child", "case": "default"},
        {"from": "fail", "to": "send", "case": "error"},
        {"from": "count", "to": "counted", "case": "error"},
        {"from": "ask", "to": "take"},
    ],
    spread=skill("spread", "a"),
    enlarge=skill("enlarge", "b", text="${{ nodes.spread.text }}") | {"set": {"kept": of("variable.")}},
    route={"type": "conditional", "switch": "input.mark + '-switch'"},
    child={
        "type": "subgraph",
        "workflow": "child",
        "input": {"given": of("childinput")},
        "label": of("childlabel"),
        "correlation": of("childkey"),
    },
    fail=skill("fail", "b"),
    send=service("messaging", "send", agent=of("agent"), message=of("message"), id=of("messageid")),
    count=service("metrics", "count", name="orders", labels={"customer": of("metric")}),
    counted=service("metrics", "count", name="refused"),
    ask={"type": "human_approval", "approvers": ["clerk", of("approver")], "title": of("title")},
    take={"type": "inbox", "agent": of("agent"), "match": "message.startsWith(input.mark)"},
    link={"type": "inbox", "link": True},
)


@pytest.fixture(params=["sqlite", "etcd"])
def stores(request, tmp_path, monkeypatch):
    """The store's address, the blob store's, and a function that gives every blob."""
    if request.param == "sqlite":
        yield None, None, lambda: read_files(tmp_path / "home/blobs").values()
        return
    with Etcd(tmp_path / "etcd") as etcd, S3(tmp_path / "s3") as s3:
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        bucket = S3Store(BUCKET)

        def blobs():
            for path in [each["path"] for batch in bucket.list() for each in batch]:
                try:
                    yield bytes(bucket.get(path).bytes())
                except FileNotFoundError:
                    continue

        yield etcd.address, f"{s3.address}/mesh", blobs


def read_files(folder):
    found = {}
    for path in folder.rglob("*"):
        try:
            found[path] = path.read_bytes().rstrip(b"\0") if path.is_file() else b""
        except FileNotFoundError:
            continue
    return found


@asynccontextmanager
async def traces():
    """An address for OTLP, and what has been posted to it."""
    posts = []

    async def take(request):
        posts.append(await request.read())
        return web.Response(content_type="application/x-protobuf")

    app = web.Application()
    app.router.add_post("/v1/traces", take)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", posts
    finally:
        await runner.cleanup()


@asynccontextmanager
async def watched(store):
    """Each key that the store has had, with each value, however soon it was deleted."""
    seen = set()

    async def watch():
        async with aclosing(store.watch("")) as changes:
            async for change in changes:
                seen.update((key, item.value if item else b"") for key, item in change.items.items())

    task = asyncio.create_task(watch())
    try:
        yield seen
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def test_no_marker_is_stored_logged_or_shown_in_clear(tmp_path, stores):
    store, blob_store, read_blobs = stores
    async with (
        traces() as (collector, posts),
        mesh(tmp_path, store, blob_store) as cells,
        watched(cells.storage.store) as seen,
        aiohttp.ClientSession(headers={"Authorization": "Bearer scrape"}) as http,
    ):
        admin = cells.client
        hook = {"agent": "desk", "secret": "s", "header": "X-Sig", "clearance": "secret"}
        options = {
            "config": {"metrics_token": "scrape", "api": {"hooks": {"desk": hook}}},
            "env": {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": 50},
        }
        low = cells.spawn("low", "--clearance", "public", skills=None, **options)
        for name in "ab":
            flags = "--clearance", "secret", "--topology", f"zone={name}"
            cells.spawn(name, *flags, skills=SKILLS, relayed=True, **options).peer_relay.close()
        await admin.publish(CHILD)
        await admin.publish(FLOW)
        await admin.save_person("clerk")
        await admin.save_schedule("yearly", "flow", "0 0 1 1 *", input={"mark": marked("schedule")})
        caller = await admin.add_caller("shop", scopes=ALL, proofs=["asserted"])
        for cell in cells.processes:
            await cell.ready()
        # A new S3 server takes no upload in its first seconds, and a relayed job would wait out its timeout.
        await retrying(lambda: cells.storage.blobs.put("first", bytes(300_000)))

        tags = {place: marked(place) for place in ("key", "label", "correlation")}
        run = (await admin.start("flow", {"mark": MARKER, "more": marked("input")}, **tags)).id
        queued = (await admin.start("flow", {"mark": MARKER, "more": marked("queued")})).id
        await admin.send(marked("outside"), marked("sent"), id=marked("sentid"), clearance="secret")
        body = json.dumps(marked("hook")).encode()
        signed = {"X-Sig": hmac.digest(b"s", body, "sha256").hex()}
        assert (await http.post(f"{low.url}/hooks/desk", data=body, headers=signed)).status == 204
        await until(lambda: any("/heartbeat/" in key for key, _ in seen))
        cells.open_gate("seen")
        await cells.step(run, "approval")
        await until(lambda: any(key == keys.snapshot(run) for key, _ in seen))
        blobs = set(read_blobs())

        credentials = {"client_id": caller.caller.client_id, "client_secret": caller.client_secret}
        async with cellmesh.connect(low.url, **credentials) as outsider:
            await outsider.cancel(queued)
            views = [await outsider.runs(), await outsider.definitions(), await outsider.schedules()]
            views += [await outsider.get(run), await outsider.acting_for("clerk").approvals()]
        await admin.set_variable(run, "note", marked("set"))
        await admin.signal(run, node="link", message=marked("signal"))
        await admin.approve(run, "clerk", comment=marked("comment"), answers=marked("answers"))
        ended = await cells.finish(run)
        await until(lambda: cells.storage.store.get(keys.archived(run)))
        await until(lambda: any(b"cellmesh.status" in post and run.encode() in post for post in posts))
        blobs |= set(read_blobs())
        metrics = [await (await http.get(f"{cell.url}/metrics")).read() for cell in cells.processes]

        logged = places_in(repr([line async for line in admin.logs(run)]).encode())
        file = await admin.download(run, ended.output["file"], tmp_path / "gates")
        assert logged >= {"print", "stderr", "record", "error", "longlog"}
        assert file.read_text() == marked("file")
        file.unlink()

    assert {"parcel", "mail", "inbox", "waiter", "schedule"} <= {key.split("/")[0] for key, _ in seen}
    assert "ERROR" not in low.log
    assert any(b"cellmesh_count_refused_total" in each for each in metrics)
    values = [*{value for _, value in seen}, *blobs]
    in_clear = {
        **read_files(tmp_path),
        "keys": " ".join(key for key, _ in seen).encode(),
        "values": b"".join(values),
        "traces": b"".join(posts),
        "metrics": b"".join(metrics),
        "a lower cell's answers": repr(views).encode(),
    }
    assert {where: found for where, data in in_clear.items() if (found := places_in(data))} == {}

    level_keys = keys_of(cells.home.grants())
    assert places_for([key for key in level_keys if key.rank < 3], values) == set()
    assert places_for([key for key in level_keys if key.rank == 3], values) >= {
        *("input", "output", "error", "label", "correlation", "queued", "document", "schedule", "spilled"),
        *("switch", "childinput", "childlabel", "childkey", "agent", "message", "messageid", "metric"),
        *("approver", "title", "comment", "answers", "variable", "set", "signal", "sent", "sentid", "hook"),
        *("heartbeat", "filename", "print", "attribute"),
    }
