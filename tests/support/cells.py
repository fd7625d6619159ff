"""Real `cellmesh cell` processes on SQLite or etcd, which a test can kill, freeze and cut off.

async with mesh(tmp_path) as cells:                  # or mesh(tmp_path, etcd.address)
    a, b = await cells.add("a"), await cells.add("b", "--topology", "zone=b", skills=FILE)
    run = await cells.start("nodes: {one: {type: skill, skill: work}}")
    (await cells.coordinator(run)).kill()
    await cells.finish(run)                          # ended, and its bundle verifies

`cells.client` goes straight to the store and is no cell. `a.url` is the cell's HTTP address.
"""

import asyncio
import json
import os
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import asynccontextmanager
from pathlib import Path

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.cell.worker import members
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import retrying
from tests.support import forked
from tests.support.cli import PROGRAM, environment, reaches_state
from tests.support.needs import free_port
from tests.support.relay import Relay
from tests.support.replays import replay_store
from tests.support.runs import Bench, until

SKILLS = Path(__file__).with_name("cell_skills.py")
STEADY_LEASE = 20
"""Seconds. A loaded machine does not cost a cell this lease; a test that waits one out passes a short one."""


class CellProcess:
    def __init__(self, folder, name, arguments, url, env, fresh):
        self.name, self.url, self._fresh = name, url, fresh
        self._folder, self._arguments, self._env = folder, arguments, env
        self._log = folder / f"{name}-{os.urandom(2).hex()}.log"
        self.process = None
        self.peer_relay = None
        self.store_relays = []

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def spawn(self):
        """Also restarts it. `ready` waits until it has joined."""
        command = [PROGRAM, "cell", *self._arguments]
        with open(os.devnull) as nothing, self._log.open("ab") as log:
            self._log_start = log.tell()
            if self._fresh:
                self.process = subprocess.Popen(
                    command, cwd=self._folder, env=self._env, stdin=nothing, stdout=log, stderr=log
                )
            else:
                streams = [file.fileno() for file in (nothing, log, log)]
                self.process = forked.Popen(command, self._folder, self._env, streams)
        return self

    async def says(self, text):
        """Wait for a text in what it has logged since it was last started."""

        def said():
            ended = self.process.poll() is not None
            found = text.encode() in self._log.read_bytes()[self._log_start :]
            assert found or not ended, f"{self.name} ended without saying {text!r}:\n{self.log}"
            return found

        await until(said)

    async def ready(self):
        await self.says("is ready at")
        return self

    async def status(self, path):
        def ask():
            try:
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    self.url + path
                ) as got:
                    return got.status
            except urllib.error.HTTPError as error:
                return error.code

        return await asyncio.to_thread(ask)

    async def exit_status(self):
        await until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        self.process.terminate()

    def freeze(self):
        """On etcd only: SQLite does not survive a writer that is frozen inside a write."""
        self.process.send_signal(signal.SIGSTOP)
        reaches_state(self.process.pid, "T")

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cells(Bench):
    def __init__(self, folder, storage, store, blobs):
        super().__init__(folder, LocalClient(storage))
        self.storage, self.store, self.blobs = storage, store, blobs
        self.processes = []
        (folder / "gates").mkdir(exist_ok=True)

    def spawn(self, name, *flags, skills=SKILLS, lease=STEADY_LEASE, config=None, relayed=False, env=None):
        """`config` is its config file's data. With `relayed` it has a `peer_relay` and `store_relays`."""
        port, store = free_port(), self.store
        arguments = ["--home", self.home.path, "--name", name, "--listen", f"127.0.0.1:{port}"]
        arguments += ["--lease-ttl", lease, *(["--skills", skills] if skills else [])]
        if config is not None:
            (self.folder / f"{name}.json").write_text(json.dumps(config))
            arguments += ["--config", f"{name}.json"]
        peer_relay, store_relays = Relay(port) if relayed else None, []
        if relayed:
            arguments += ["--advertise", f"http://127.0.0.1:{peer_relay.port}"]
        if relayed and store:
            targets, slash, namespace = store.removeprefix("etcd://").partition("/")
            store_relays = [Relay(int(target.rpartition(":")[2])) for target in targets.split(",")]
            store = f"etcd://{','.join(f'127.0.0.1:{each.port}' for each in store_relays)}{slash}{namespace}"
        arguments += [*(["--store", store] if store else []), *flags]
        cell = CellProcess(
            self.folder,
            name,
            list(map(str, arguments)),
            f"http://127.0.0.1:{port}",
            environment(**{"TEST_MESH_FOLDER": self.folder, "CELLMESH_BLOBS": self.blobs} | (env or {})),
            fresh=bool(env),
        )
        cell.peer_relay, cell.store_relays = peer_relay, store_relays
        self.processes.append(cell.spawn())
        return cell

    async def add(self, name, *flags, **options):
        return await self.spawn(name, *flags, **options).ready()

    async def several(self, names, *flags, **options):
        """Each has the label `zone=NAME`."""
        started = [self.spawn(name, "--topology", f"zone={name}", *flags, **options) for name in names]
        return [await cell.ready() for cell in started]

    async def members(self):
        live = await retrying(lambda: members.live(self.storage.store, self.storage.trust))
        return {member.name: member for member, _ in live}

    async def coordinator(self, run, *, other_than=None):
        """Wait until a cell owns the run."""

        async def owner():
            item = await retrying(lambda: self.storage.store.get(keys.owner(run)))
            names = [
                name for name, m in (await self.members()).items() if item and m.lease == int(item.value)
            ]
            return next((c for c in self.processes[::-1] if c.name in names and c is not other_than), None)

        return await until(owner)

    def open_gate(self, name):
        (self.folder / "gates" / name).touch()

    def effects(self, event="began", **wanted):
        """What the skills themselves wrote down."""
        file = self.folder / "effects.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        wanted["event"] = event
        return [line for line in map(json.loads, lines) if wanted.items() <= line.items()]

    async def effect(self, event="began", **wanted):
        return (await until(lambda: self.effects(event, **wanted)))[0]


@asynccontextmanager
async def mesh(folder, store=None, blobs=None):
    """Kills its cells on the way out. None of them may have logged a traceback."""
    home = Home(folder / "home").create()
    blobs = blobs or home.blobs_address
    async with connected(home, configure(store=store, blobs=blobs)) as storage:
        cells = Cells(folder, storage, store, blobs)
        try:
            yield cells
        finally:
            for cell in cells.processes:
                cell.kill()
                for relay in filter(None, [cell.peer_relay, *cell.store_relays]):
                    relay.close()
                print(f"--- {cell.name}\n{cell.log[-3000:]}")
        if store is not None:  # The store of a home is replayed after every test.
            await replay_store(storage)
    assert not [cell.name for cell in cells.processes if "Traceback" in cell.log]
