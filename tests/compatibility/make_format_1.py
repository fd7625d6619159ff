"""Runs under the release of format 1. It fills `home`, and prints the ids of its runs by name."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
from aiohttp import web
from aiohttp.test_utils import RawTestServer

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.connect import connected
from cellmesh.cell.home import Home
from cellmesh.cell.service.client import LocalClient
from cellmesh.coordinator.driver import links, notices
from cellmesh.coordinator.driver.archive import Archiver
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.store.contract import Put

MARKER = "zebra-4711"
LARGE = MARKER * 4000
CALLS = ("shop_find", "unknown", "shop_find")


def echo(value=None):
    return value


def fail():
    raise ValueError("it broke")


async def start(mesh, name):
    run = (
        await mesh.start(Path(f"{name}.yaml"), {"net": 199, "price": 19.99, "when": MARKER, "large": LARGE})
    ).id
    while (await mesh.get(run)).status == "running":
        await asyncio.sleep(0.02)
    return run


async def keep_data(mesh, runs):
    """Leaves the marker in each kind of thing that is stored."""
    given = {"account": MARKER, "large": LARGE}
    tagged = {"label": MARKER, "correlation": f"{MARKER}-customer"}
    await mesh.publish(Path("payout.yaml"))
    await mesh.publish(Path("wordy.yaml"))
    await mesh.publish_contract("terms", {"schema": {"const": MARKER}})
    await mesh.save_schedule("nightly", "payout", "0 0 1 1 *", input={"account": MARKER})
    runs["paying"] = (await mesh.start("payout", given, key=MARKER, **tagged)).id
    while not (await mesh.get(runs["paying"])).steps:
        await asyncio.sleep(0.02)
    runs["queued"] = (await mesh.start("payout", given, **tagged)).id
    await mesh.send("bank", {"account": "another", "text": LARGE}, id=MARKER)
    await mesh.send("bank", {"account": "a third", "text": MARKER})
    runs["mixed"] = (await mesh.wait((await mesh.start(Path("mixed.yaml"), MARKER)).id)).id
    runs["rerun"] = (await mesh.rerun(runs["finished"], "works")).id
    await mesh.wait(runs["rerun"])


async def ask_agents(home, runs):
    """One run ends. The other is left in the last turn of its agents."""
    hang, over = asyncio.Event(), asyncio.Event()

    async def answer(request):
        if (messages := (await request.json()).get("messages")) is None:
            return web.json_response("found")
        if len(messages) == 2:
            calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in CALLS]
            return web.json_response({"choices": [{"message": {"tool_calls": calls}}]})
        if messages[1]["content"] == "hang":
            hang.set()
            await over.wait()
        return web.json_response({"choices": [{"message": {"content": "7"}}]})

    async with RawTestServer(answer) as server:
        url = str(server.make_url(""))
        shop = {"url": url, "endpoints": {"find": {}}, "allow": [{"tenants": ["*"]}]}
        (config := Path("cell.yaml")).write_text(
            json.dumps({"models": {"small": {"url": url}}, "tools": {"shop": shop}})
        )
        async with cellmesh.open(home, config=config) as mesh:
            runs["agents"] = (await mesh.start(Path("agents.yaml"), "go")).id
            assert (ended := await mesh.wait(runs["agents"], 30)).status == "completed", ended
            runs["asking"] = (await mesh.start(Path("agents.yaml"), "hang")).id
            await asyncio.wait_for(hang.wait(), 30)
        over.set()


async def main():
    assert "released" in cellmesh.__file__
    home, runs = Home(Path("home")), {}
    home.create().enroll(Purpose.CELL, "edge")
    async with cellmesh.open(home.path, skills=[echo, fail]) as mesh:
        for name in ("ann", "bob"):
            await mesh.save_person(name)
        runs["archived"] = await start(mesh, "old_rules")
        await mesh.wait(runs["archived"])
        async with connected(home, configure()) as storage:
            lease = (await storage.store.grant(60)).id
            keeper = SimpleNamespace(identity=home.cell_identity("keeper"), lease=lease, fits=lambda _: True)
            await Archiver(storage, keeper).round()
        runs["finished"] = await start(mesh, "old_rules")
        await mesh.wait(runs["finished"])
        runs["waiting"] = await start(mesh, "waiting")
        while len((await mesh.get(runs["waiting"])).steps) < 5:
            await asyncio.sleep(0.02)
        await mesh.approve(runs["waiting"], "ann", node="review")
        await mesh.set_variable(runs["waiting"], "amount", 700)
        await mesh.publish(Path("old_rules.yaml"))
        await keep_data(mesh, runs)
    async with connected(home, configure()) as storage:  # With no cell, so that the start waits as mail.
        runs["mailed"] = (
            await LocalClient(storage).start("payout", {"account": "fourth", "large": LARGE})
        ).id
        standing = links.Standing(run=runs["paying"], status="running", sequence=1, variables={"a": MARKER})
        notice = msgspec.json.encode(notices.Queued(1, "default", "partner", standing))
        await storage.store.commit([Put(f"notice/partner/{runs['paying']}", notice)])
    await ask_agents(Path("agents"), runs)
    print(json.dumps(runs))


asyncio.run(main())
