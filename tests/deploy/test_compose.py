"""The Compose file's own commands make a mesh, which loses no run in a rolling restart under load."""

import asyncio
import itertools
import json
import shutil
from collections import Counter
from functools import partial

import cellmesh
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.audit.replay import Verdict, verify
from tests.support.cells import SKILLS
from tests.support.etcd import HOW
from tests.support.needs import program
from tests.support.runs import PATIENCE, until, write
from tests.support.stage import DEPLOY, answers, call, image, tool

CELLS, MEMBERS = ("cell-1", "cell-2", "cell-3"), ("etcd-1", "etcd-2", "etcd-3")
THREE_STEPS = """
nodes:
  one: {type: skill, skill: work}
  two: {type: skill, skill: work, input: {gate: "${{ input.gate }}"}}
  three: {type: skill, skill: work}
edges: [{from: one, to: two}, {from: two, to: three}]
"""


def rendered():
    file = DEPLOY / "compose/compose.yaml"
    return json.loads(call(tool("docker-compose"), "-f", file, "config", "--format", "json").stdout)[
        "services"
    ]


def test_only_enrolment_sees_the_root_key_and_only_loopback_is_published():
    services = rendered()
    mounting = [
        name for name, each in services.items() if any(v["source"] == "root" for v in each["volumes"])
    ]
    assert mounting == ["enroll"]
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", ())] == [
        "127.0.0.1"
    ] * 3


def up(stage, services):
    program("etcd", HOW)
    entry, variables = image()
    (stage.folder / "gates").mkdir()
    boxes = {}
    for name, service in services.items():
        mounts = {}
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                mounts[volume["target"]] = shutil.copytree(volume["source"], stage.folder / f"{name}-config")
            else:
                mounts[volume["target"]] = stage.folder / volume["source"]
                mounts[volume["target"]].mkdir(exist_ok=True)
        own = {} if name in MEMBERS else variables | {"TEST_MESH_FOLDER": str(stage.folder)}
        boxes[name] = stage.box(name, mounts, own | service["environment"])
    for name in MEMBERS:
        boxes[name].start(services[name]["command"])
    boxes["enroll"].run(services["enroll"]["entrypoint"] + services["enroll"]["command"])
    for name in CELLS:
        folder = boxes[name].mounts["/etc/cellmesh"]
        boxes[name].localise(folder / "cell.yaml")
        with (folder / "skills.py").open("a") as skills:
            skills.write(SKILLS.read_text())
        boxes[name].start(entry + services[name]["command"])
    for name in (*MEMBERS, *CELLS):
        healthy(boxes[name], services[name])
    return boxes


def healthy(box, service):
    port, path = (2379, "health") if box.host in MEMBERS else (7400, "readyz")
    box.wait_until(lambda: answers(f"http://{box.address}:{port}/{path}"))  # Much cheaper to repeat.
    box.wait_until(lambda: box.run(service["healthcheck"]["test"][1:], status=None).returncode == 0)


class Load:
    """Clients behind a load balancer: a start that fails is repeated, with its key, on the next cell."""

    def __init__(self, clients):
        self._clients, self._keys = itertools.cycle(clients), itertools.count()
        self.runs, self.gate, self.going = [], "0", True

    async def keep_starting(self):
        while self.going:
            key, given = str(next(self._keys)), {"gate": self.gate}
            self.runs.append(await until(partial(self._start, key, given)))
            await asyncio.sleep(0.25)

    async def _start(self, key, given):
        try:
            return (await next(self._clients).start("flow", given, key=key)).id
        except cellmesh.Unavailable:
            return None


async def test_its_mesh_runs_a_workflow_and_loses_no_run_in_a_rolling_restart(stage):
    services, folder = rendered(), stage.folder
    boxes = up(stage, services)
    first = boxes["cell-1"]
    keys = {
        file: file.read_bytes()
        for file in (folder / "home").rglob("*")
        if file.is_file() and "marks" not in file.parts
    }
    assert folder / "home/root.key" not in keys
    started = first.run(["cellmesh", "start", "/etc/cellmesh/hello.yaml", "--json"]).stdout
    assert "Hello, mesh, from cell-" in first.run(["cellmesh", "wait", json.loads(started)["run"]]).stdout
    assert first.uses_services()
    doctor = ["cellmesh", "doctor", "--config", "/etc/cellmesh/cell.yaml", "--name", "cell-1"]
    assert "reached cell-1, cell-2, cell-3" in first.run(doctor).stdout

    scopes = ["--scope=read", "--scope=drive", "--scope=admin"]
    said = first.run(["cellmesh", "admin", "callers", "add", "load", *scopes]).stdout
    login = {"client_id": "load", "client_secret": said.partition("CELLMESH_CLIENT_SECRET=")[2].split()[0]}
    a, b, c = (cellmesh.connect(f"http://{boxes[name].address}:7400", **login) for name in CELLS)

    def effects():
        file = folder / "effects.jsonl"
        lines = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
        return [line for line in lines if line["event"] == "began"]

    def is_at_the_gate(cell, since):
        assert not loading.done(), loading.result()
        fresh = set(load.runs[since:])  # Starts go round the cells, so each coordinates one of any three.
        return len(fresh) >= len(CELLS) and any(
            (each["cell"], each["node"]) == (cell, "two") and each["run"] in fresh for each in effects()
        )

    async with a as a, b as b, c as c:
        await a.publish(write(folder, THREE_STEPS))
        load = Load([a, b, c])
        loading = asyncio.create_task(load.keep_starting())
        try:
            for turn, name in enumerate(CELLS):
                # Each cell is told to stop while it is inside a step that cannot end before it drains.
                box = boxes[name]
                await until(partial(is_at_the_gate, name, since=len(load.runs) + 1))
                grace = int(services[name]["stop_grace_period"].removesuffix("s"))
                stopping = asyncio.create_task(asyncio.to_thread(box.stop, grace))
                await until(lambda: "is draining" in box.log.read_text())  # noqa: B023
                (folder / "gates" / load.gate).touch()
                await stopping
                box.start()
                await asyncio.to_thread(healthy, box, services[name])
                load.gate = str(turn + 1)
        finally:
            load.going = False
            await loading
        (folder / "gates" / load.gate).touch()

        trust = Home(folder / "home").trust()
        handed_over = 0
        for run in load.runs:
            assert (await a.wait(run, PATIENCE)).status == "completed"
            report = verify(await a.export(run), trust)
            assert report.verdict is Verdict.COMPLETE, report
            handed_over += len(report.runs[0].coordinators) > 1
    print(f"{len(load.runs)} runs, of which {handed_over} were handed over")
    assert handed_over >= len(CELLS)
    ran = Counter((effect["run"], effect["node"]) for effect in effects())
    assert ran == {(run, node): 1 for run in load.runs for node in ("one", "two", "three")}
    # The cells' home is mounted read-only.
    assert keys == {
        file: file.read_bytes()
        for file in (folder / "home").rglob("*")
        if file.is_file() and "marks" not in file.parts
    }
