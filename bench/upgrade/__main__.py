"""Upgrade a busy three-cell mesh of the last release on etcd, by the changelog: `python -m bench.upgrade`.

It takes about a minute, and needs etcd, uv and the repository's history. The first wrong result ends it.
"""

import argparse
import asyncio
import json
import re
import shutil
from collections import defaultdict
from typing import Any

import cellmesh
from bench.rig import BenchError, Rig, launch
from bench.upgrade import traffic
from bench.upgrade.deployment import CELLS, Deployment
from bench.upgrade.traffic import FINISHED, LARGE, LIVE, MARKER, PATIENCE
from cellmesh.coordinator.runs.marker import MARKER as STORE_MARKER
from cellmesh.journal.store.addresses import open_store

VOTERS = ("ann", "bob")
SCOPES = ("--scope=read", "--scope=drive", "--scope=admin", "--proof=asserted", "--proof=signature")


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchError(f"{what}: found {found!r:.500}, and wanted {wanted!r:.500}")
    print(f"ok  {what}", flush=True)


def set_up(mesh: Deployment) -> list[dict[str, str]]:
    """Gives the credentials of a caller of each of two tenants."""
    mesh("init")
    for name, level in CELLS.items():
        mesh("enroll", "--cell", name, "--clearance", level, "--topology", f"zone={name}", "--out", name)
    mesh("enroll", "--ledger", "--out", "high")
    for name in VOTERS:
        mesh("enroll", "--person", name, "--role", "finance", "--out", name)
    for name in (*VOTERS, "cat"):
        mesh("admin", "people", "add", name)
    callers = []
    for tenant in ("default", "acme"):
        lines = mesh("admin", "callers", "add", "shop", "--tenant", tenant, *SCOPES).splitlines()
        pairs = (line.removeprefix("CELLMESH_").split("=", 1) for line in lines if line.startswith("CELL"))
        callers.append({name.lower(): value for name, value in pairs})
    mesh.configure(retention={"start_key_days": 30, "finished_run_days": 400})
    mesh.start_cells()
    return callers


def vote(mesh: Deployment, made: dict[str, Any], name: str) -> None:
    mesh("approve", made["live"]["at an approval"], "--home", name, "--url", mesh.urls["high"], "--yes")


async def kill_an_upgrade(mesh: Deployment) -> None:
    store = await open_store(mesh.etcd.address)
    try:
        upgrade = mesh.rig.spawn(mesh.program, "upgrade", env=mesh.env)
        while len((await store.range("data-key/", limit=FINISHED // 3)).items) < FINISHED // 3:
            if upgrade.poll() is not None:
                raise mesh.rig.failure("the upgrade ended before it could be killed")
            await asyncio.sleep(0.005)
        upgrade.kill()
        upgrade.wait()
        marker = await store.get(STORE_MARKER)
        expect("the upgrade is killed part way", marker and json.loads(marker.value)["upgrading"], True)
    finally:
        await store.close()


def upgrade(mesh: Deployment) -> None:
    """The steps of the guide, then those of the changelog that apply to this mesh."""
    folder = mesh.folder
    mesh.stop_cells()
    mesh.etcd.control("snapshot", "save", str(folder / "backup.db"))
    mesh.install_the_new_version()
    if "CELLMESH_BLOBS" in mesh.env:
        expect("the release has archived runs", any((folder / "blobs/archive").iterdir()), True)
    else:
        (probe,) = re.findall(r"blobs/probe/\w+", mesh("upgrade", refusal="move the `blobs` folder"))
        next(folder.glob(f"*/{probe}")).parents[1].rename(folder / "blobs")
        mesh.name_blobs()
    expect("the release leaves data in clear", "etcd" in in_clear(mesh), True)
    asyncio.run(kill_an_upgrade(mesh))
    mesh("cell", *mesh.cell_options("low"), program=mesh.old, refusal="written by a newer cellmesh")
    mesh("runs", "--home", "low", refusal="run `cellmesh upgrade` in the home that has root.key")
    expect("the next upgrade loses nothing", mesh.json("upgrade")["lost"], [])
    mesh.clear_etcd()
    expect("no data is left in clear", in_clear(mesh), set())
    for kind, names in (("cells", CELLS), ("people", VOTERS)):
        for name in names:
            shutil.copy(folder / "root" / kind / f"{name}.cert", folder / name / kind)

    mesh("cell", *mesh.cell_options("low"), refusal="cellmesh retention set")
    mesh("retention", "set", "--start-key-days", 30, "--finished-run-days", 400)
    mesh.configure(skill_policy={"allow": [{"tenants": ["default", "acme"]}]})
    for name in VOTERS:
        mesh("admin", "people", "add", name, "--role", "finance")
    adopted = {each["subject"] for each in mesh.json("admin", "log", "--act", "adopt")["records"]}
    expect("the root has signed for what was there", {"shop", "cat", "quick", "often"} - adopted, set())
    (folder / "upgraded").touch()
    mesh.start_cells()
    for name in CELLS:
        mesh("doctor", *mesh.cell_options(name))


def in_clear(mesh: Deployment) -> set[str]:
    files = ((name, file) for name in ("blobs", "etcd") for file in (mesh.folder / name).rglob("*"))
    return {name for name, file in files if file.is_file() and MARKER.encode() in file.read_bytes()}


async def finish(mesh: Deployment, callers: list[dict[str, Any]], made: dict[str, Any]) -> None:
    url, root = mesh.urls["high"], cellmesh.Trust((mesh.folder / "root/root.pub").read_bytes())

    async def ending(client: cellmesh.Client, run: str) -> tuple[object, str]:
        ended = await client.wait(run, PATIENCE)
        result = ended.output if ended.status == "completed" else ended.error or ended.steps
        return result, cellmesh.verify(await client.export(run), root).verdict

    async with cellmesh.connect(url, **callers[0]) as shop, cellmesh.connect(url, **callers[1]) as other:
        earlier = {run.id for run in await traffic.scheduled(shop)}
        await traffic.after(shop, made)
        for kind, (*_, result) in LIVE.items():
            expect(f"the run that was {kind}", await ending(shop, made["live"][kind]), (result, "complete"))
        expect("another tenant's run", await ending(other, made["tenant"]), ([MARKER, 3], "complete"))
        ended = [await ending(shop, run) for run in made["finished"]]
        expect("the finished runs", ended, [(each, "complete") for each in (*range(FINISHED), LARGE)])
        again = await shop.start("quick", 0, key=f"{MARKER}-0", correlation=MARKER)
        expect("a start key gives its old run", again.id, made["finished"][0])
        expect("runs are found by label", len((await shop.runs(label=MARKER)).runs), len(LIVE))
        new = await shop.start("in_step", 1)
        expect("a new run has the new rules", await ending(shop, new.id), ([1, 3.5], "complete"))
        rerun = await shop.rerun(made["live"]["in a fan-out"])
        expect("an old run is rerun", await ending(shop, rerun.id), (LIVE["in a fan-out"][-1], "complete"))

        async def newly_scheduled() -> list[str]:
            return [run.id for run in await traffic.scheduled(shop) if run.id not in earlier]

        run, *_ = await traffic.until("a scheduled run", newly_scheduled)
        expect("the schedule goes on", await ending(shop, run), (MARKER, "complete"))
        await shop.remove_schedule("often")
    async with cellmesh.connect(mesh.urls["low"], **callers[0]) as shop:
        seen = await shop.get(made["live"]["above the lowest level"])
        expect("the lowest cell withholds a higher output", (seen.output, bool(seen.withheld)), (None, True))


def repeated_steps(mesh: Deployment) -> list[str]:
    events = defaultdict(set)
    for key, *event in map(json.loads, (mesh.folder / "effects.jsonl").read_text().splitlines()):
        events[key].add(tuple(event))
    return [key for key, seen in events.items() if {("ended", False), ("began", True)} <= seen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-blob-store", action="store_true", help="The old cells share no blob store.")
    shares_blobs = not parser.parse_args().no_blob_store
    with Rig() as rig:
        mesh = Deployment(rig, shares_blobs)
        callers = set_up(mesh)
        mesh.env |= {f"CELLMESH_{name.upper()}": value for name, value in callers[0].items()}
        python = mesh.old.with_name("python")
        made = json.loads(mesh(traffic.__file__, mesh.urls["high"], json.dumps(callers), program=python))
        vote(mesh, made, "ann")
        mesh("checkpoint", "-o", "before.checkpoint")
        mesh("export", "--all", "-o", "before.export")

        upgrade(mesh)
        vote(mesh, made, "bob")
        asyncio.run(finish(mesh, callers, made))
        expect("no completed step is repeated", repeated_steps(mesh), [])
        mesh("export", "--all", "-o", "after.export")
        for export in ("before.export", "after.export"):
            found = mesh.json("audit", export, "--root", "root/root.pub", "--since", "before.checkpoint")
            expect(f"the audit of {export}, with {found['runs']} runs", found["verdict"], "complete")
        expect("no cell has logged a traceback", rig.log.read_text().partition("Traceback")[2], "")


launch(main)
