"""The examples, run in a copy of their folders."""

import json
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.certificates import Purpose
from tests.support.cells import mesh
from tests.support.needs import ROOT
from tests.support.runs import opened
from tests.support.scripted import says, scripted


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
    return (await bench.client.start(Path(document), input)).id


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
