"""Runs under the release of format 1. It gives access in `home`, removes a run, and prints the secrets."""

import asyncio
import json
from pathlib import Path

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.connect import connected
from cellmesh.cell.home import Home
from cellmesh.cell.service.client import LocalClient
from cellmesh.coordinator.driver import retention


async def main():
    assert "released" in cellmesh.__file__
    home, document = Home(Path("home")), {"cellmesh": 1, "metadata": {"name": "w"}}
    async with cellmesh.open(home.path) as mesh:
        run = await mesh.wait((await mesh.start(document | {"nodes": {"go": {"type": "parallel"}}})).id)
    async with connected(home, configure()) as storage:
        acme, windows = LocalClient(storage, tenant="acme"), retention.Retention(finished_run_days=1)
        made = await acme.add_caller("shop", scopes=["read", "admin"], proofs=["asserted"])
        await acme.save_person("ann", roles=["finance"])
        await acme.save_remote("far", url="https://far.example", client_id="us", secret="s", disabled=True)
        await retention.sweep(storage, windows, int(run.ended.timestamp() + 2 * 86_400) * 1000)
        print(json.dumps([made.client_secret, (await acme.sign_in_link("ann")).path]))


asyncio.run(main())
