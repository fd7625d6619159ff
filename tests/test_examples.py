"""The examples, run in a copy of their folders."""

import asyncio
import json
import os
import runpy
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from cellmesh.cell.config import Config
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.runs import keys
from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.certificates import Purpose
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.needs import ROOT
from tests.support.runs import Bench, opened, until
from tests.support.scripted import says, scripted, streams


@pytest.fixture
def example(tmp_path, monkeypatch):
    def enter(name):
        shutil.copytree(ROOT / "examples" / name, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", list(sys.path))
        return tmp_path

    yield enter
    sys.modules.pop("skills", None)


async def start(bench, document, **input):
    return (await bench.client.start(Path(document), input, anonymous=True)).id


async def approve(bench, run, name, role):
    await bench.step(run, "approval")
    bench.home.enroll(Purpose.PERSON, name, roles=[role])
    await bench.client.approve(run, bench.home.person_identity(name))


def use_model(server):
    config = Path("cell.yaml")
    config.write_text(config.read_text().replace("http://127.0.0.1:8000", server.url))
    return config


async def test_refund(example):
    folder = example("refund")

    def paid():
        return sorted(json.loads(file.read_text())["refunded"] for file in folder.glob("payments/*"))

    async with opened(folder, "skills.py") as bench:
        small = await bench.finish(await start(bench, "refund.yaml", order="A-7", amount=90))
        harmful = await bench.finish(await start(bench, "refund.yaml", order="A-7", amount=400))
        assert (small.status, harmful.status) == ("completed", "refused")
        large = await start(bench, "refund.yaml", order="B-2", amount=1200)
        await approve(bench, large, "controller", "finance")
        assert paid() == [90]
        await approve(bench, large, "treasurer", "finance")
        assert (await bench.finish(large)).output == {"order": "B-2", "refunded": 1200}
    assert paid() == [90, 1200]


async def test_order_saga(example):
    async with opened(example("order_saga"), "skills.py") as bench:
        shipped = await bench.finish(await start(bench, "order.yaml", item="lamp", quantity=2, country="NL"))
        undone = await bench.finish(await start(bench, "order.yaml", item="lamp", country="AQ"))
        assert (await bench.nodes(undone.id, "completed"))[2:] == ["charge/compensate", "reserve/compensate"]
    assert (shipped.status, undone.error) == ("completed", "ship: no carrier delivers to AQ")
    with closing(sqlite3.connect("shop.sqlite")) as shop:
        booked = [
            dict(shop.execute("select step, state from bookings where id = ?", [run.id]))
            for run in (shipped, undone)
        ]
    assert booked == [
        {"stock": "reserved", "card": "charged 80", "parcel": "booked"},
        {"stock": "released", "card": "refunded"},
    ]


async def test_review(example):
    folder = example("review")

    def verdicts(*each):
        return [says(json.dumps({"verdict": verdict, "advice": "Name the old flag."})) for verdict in each]

    first = [says("A flag changed."), *verdicts("revise", "accept", "revise")]
    second = [says("Use --overwrite for --force."), *verdicts("accept", "revise", "accept")]
    async with scripted(*first, *second) as model, opened(folder, config=use_model(model)) as bench:
        ended = await bench.finish(await start(bench, "review.yaml", change="--force is now --overwrite"))
    assert ended.output == {"note": "Use --overwrite for --force.", "rounds": 2}
    assert "The reviewers say: Name the old flag." in model.requests[4].json["messages"][-1]["content"]


async def test_support_through_two_kills(example):
    folder = example("support")
    script, cli = runpy.run_path("model.py"), Cli(folder, CELLMESH_HOME=folder / "home")
    script["complete"].__globals__["SECONDS_PER_WORD"] = 0
    command = "run", "support.yaml", "--skills", "skills.py", "--config", "cell.yaml", "--key", "c1"
    command += "--input", '{"customer": "c1"}'
    complete, stalls = script["complete"], streams("Here is ", asyncio.Event().wait)

    def written(name):
        return [json.loads(file.read_text()) for file in folder.glob(f"{name}/*")]

    async def killed(process):
        assert await asyncio.to_thread(process.signal, signal.SIGKILL) == -signal.SIGKILL

    async with (
        scripted(complete, complete, stalls, *[complete] * 9) as model,
        connected(Home(folder / "home").create(), Config()) as storage,
    ):
        use_model(model)
        bench = Bench(folder, LocalClient(storage))
        for text in "Hello", "Where is order A-7?", "I want a refund", "And A-9?", "bye":
            await bench.client.send("support-c1", text)
        with cli.spawn(*command) as process:
            await asyncio.to_thread(process.wait_for, "Here is")
            await killed(process)
        [run] = (each.id for each in (await bench.client.runs()).runs)
        with cli.spawn(*command) as process:
            asked = await bench.step(run, "approval")
            await until(lambda: _is_parked(storage, run))
            await killed(process)
        assert asked.shown["show"] == {"call": "refund", "arguments": {"order": "A-7", "amount": 90}}
        assert not written("payments")
        await approve(bench, run, "lead", "support")
        await asyncio.to_thread(cli, *command)
        chat = (await bench.finish(run)).output
        skills = [each.node for each in await bench.entries(run, "executing") if each.path[-1][0] == "skill"]
    assert [len(request.json["messages"]) for request in model.requests] == [2, 4, 6, 6, 8, 10, 12, 14, 16]
    assert len(skills) == len(set(skills)) == 5 * 2 + 3, "two descriptions in each pass, and three calls"
    assert written("payments") == [{"order": "A-7", "refunded": 90}] and len(written("replies")) == 5
    assert "delivered" in chat[5]["content"] and "there is no order A-9" in chat[13]["content"]


async def _is_parked(storage, run):
    return await storage.store.get(keys.live(run)) is None


async def test_all_fourteen(example, monkeypatch):
    folder = example("all_fourteen")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    reading = says('{"item": "monitor", "quantity": 4}')
    async with scripted(reading) as model, opened(folder, config=use_model(model)) as bench:
        run = await start(bench, "purchase.yaml", request="We need four monitors")
        await approve(bench, run, "buyer", "purchasing")
        await bench.client.send("purchasing", {"item": "monitor", "number": "PO-1042"})
        assert (await bench.finish(run)).output == {"key": "orders/PO-1042.json", "price": 1191}
        completed = {entry.path[-1][0] for entry in await bench.entries(run, "completed")}
    nodes = load_file(folder / "purchase.yaml", NODE_TYPES).by_address.values()
    assert {node.type for node in nodes if node.id in completed} == set(NODE_TYPES.types)


async def test_canary(example):
    folder = example("canary")

    def versions():
        return [json.loads(Path(f"service-{cell}.json").read_text())["version"] for cell in ("eu", "us")]

    async with mesh(folder) as cells:
        for region in ("eu", "us"):
            await cells.add(region, "--topology", f"region={region}", skills="skills.py")
        good = await cells.finish(await start(cells, "canary.yaml", version="2.0"))
        assert ([good.output[region]["cell"] for region in ("eu", "us")], versions()) == (
            ["eu", "us"],
            ["2.0"] * 2,
        )
        bad = await cells.finish(await start(cells, "canary.yaml", version="3.0-bad-us"))
        undone = [(entry.node, entry.cell) for entry in await cells.entries(bad.id, "completed")][-2:]
    assert undone == [("deploy_us/compensate", "us"), ("deploy_eu/compensate", "eu")]
    assert (bad.status, versions()) == ("failed", ["2.0"] * 2)
