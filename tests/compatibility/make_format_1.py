"""Runs under the release of format 1. It fills `home`, and prints the ids of its runs by name."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.connect import connected
from cellmesh.cell.home import Home
from cellmesh.coordinator.driver.archive import Archiver


def echo(value=None):
    return value


def fail():
    raise ValueError("it broke")


async def start(mesh, name):
    run = (await mesh.start(Path(f"{name}.yaml"), {"net": 199, "price": 19.99, "when": "tomorrow"})).id
    while (await mesh.get(run)).status == "running":
        await asyncio.sleep(0.02)
    return run


async def main():
    assert "released" in cellmesh.__file__
    home, runs = Home(Path("home")), {}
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
    print(json.dumps(runs))


asyncio.run(main())
