"""A root, a store and the machines that serve them."""

import asyncio
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from cellmesh.cell.config import Config
from cellmesh.cell.home.folder import Home
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.membership import NameTaken
from cellmesh.cell.runtime.upkeep import kept_up
from cellmesh.coordinator.ledger import changes, sequencer
from cellmesh.coordinator.lifecycle import admin_copies, archive
from cellmesh.coordinator.plans import plans_for
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Identity, Purpose, Trust, certify, root_text
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.keys import Key
from cellmesh.journal.levels import Grant, Levels
from cellmesh.journal.signers import Signer
from cellmesh.journal.store.contract import Unavailable
from tests.simulation.documents import VOTERS
from tests.simulation.loop import Process
from tests.simulation.network import Wire
from tests.simulation.people import People
from tests.simulation.referee import Referee
from tests.simulation.store import Blobs, Connection, Database
from tests.simulation.workers import skills_of


class Mesh:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.hosts, self.files, self.scenarios = {}, {}, []
        self.bundles = {}
        """By run, once all have ended."""
        self.root = Key(world.random.randbytes(32))
        self.trust = Trust(root_text(self.root))
        self.grant, self._keyrings = Grant.generate(self.trust, self.root), []
        self.ledger = self.enroll(Purpose.LEDGER, "ledger")
        self.voters = {VOTERS[0]: self.enroll(Purpose.PERSON, VOTERS[0])}
        self.database = Database()
        self.database.largest_page = world.random.choice((2, 1000, 1000))
        self.referee = Referee(self)
        self.database.observer = self.referee.commit
        self.clients = self.process(f"clients of {name}")
        self.storage = self.connect(self.clients)
        """That of the clients, who hold the root's key."""
        self.storage.signer = partial(Signer.of_root, self.trust, self.root)
        self.people = People(self)
        world.meshes.append(self)

    def add_host(self, name, clearance, settings, background_tasks):
        features, tasks = self.world.features, [*background_tasks]
        if not features.isdisjoint(("administration", "schedules", "remotes")):
            tasks += [changes.keep_following, admin_copies.keep_copying]
        if "archive" in features and "upkeep" not in features:
            tasks.append(archive.keep_archiving)
        if "ledger" in features and "upkeep" not in features:
            tasks.append(partial(sequencer.keep_sequencing, identity=self.ledger))
        self.hosts[name] = self.world.hosts[name] = Host(self, name, clearance, settings, tasks)

    def process(self, name):
        self.world.processes.append(process := Process(self.world.loop, name, self))
        return process

    def enroll(self, purpose, name, **claims):
        key = Key(self.world.random.randbytes(32))
        return Identity.of(key, certify(self.root, purpose=purpose, name=name, public=key.public, **claims))

    def connect(self, process, clearance=None):
        wire, keyring = Wire(self.world, process), self.keyring(clearance)
        storage = Storage(Connection(self.database, wire), Blobs(self.files, wire), self.trust, keyring)
        storage.plans = plans_for(self.trust.levels)
        return storage

    def keyring(self, clearance=None):
        levels = self.trust.levels
        rank = levels.index(clearance or levels[-1])
        self._keyrings.append((keyring := Keyring(levels, *self._keys(rank)), rank))
        return keyring

    def hand_out(self, grant):
        """Every process gets its share of these level keys, and loses the others."""
        self.grant = grant
        for keyring, rank in self._keyrings:
            keyring.update(*self._keys(rank))

    def _keys(self, rank):
        return Levels.checked(self.trust, self.grant.newest), self.grant.up_to(rank).keys


class Host:
    """A machine that starts its cell again whenever it ends."""

    def __init__(self, mesh, name, clearance, settings, background_tasks):
        self._mesh, self._world, self._name, self._tasks = mesh, mesh.world, name, background_tasks
        self.identity = mesh.enroll(Purpose.CELL, name, topology={"region": name[:2]}, clearance=clearance)
        choice, slow = self._world.random.choice, "slow" in self._world.features
        self._config = Config(
            name=name,
            store="simulated://",
            slots=choice((1, 2, 64)),
            cost=choice((1.0, 2.0, 3.0)),
            lease_ttl=choice((2.0, 5.0, 5.0)) if slow else choice((2.0, 2.0, 3.0)),
            drain_seconds=choice((1.0, 25.0)),
            **({} if slow else {"remotes": RemoteSettings(poll_seconds=600)}) | settings,
        )
        self._start()

    def has_work(self):
        session = self.cell and self.cell.session
        return bool(session and (session.coordinator.owned_runs or session.worker.attempts))

    def renew(self):
        """A new key, or a new certificate for the old one."""
        old, random = self.identity, self._world.random
        key = random.choice((old.key, Key(random.randbytes(32))))
        was = old.certificate
        claims = {name: getattr(was, name) for name in ("purpose", "name", "topology", "clearance")}
        data = certify(self._mesh.root, public=key.public, not_before=was.not_before + 1, **claims)
        self.identity = Identity.of(key, data)

        async def take(cell):
            cell.take_identity(self.identity)
            self._world.counts["renewal"] += 1

        if self.cell is not None:
            self.process.spawn(take(self.cell))

    def restart(self, seconds):
        self.process.kill()
        self.cell = None
        self._world.weather.later(seconds, self._start)

    def _start(self):
        if self._world.over:
            return
        self.cell, self.stopping = None, asyncio.Event()
        self.process = self._mesh.process(self._name)
        self.process.spawn(self._serve())

    async def _serve(self):
        world, name = self._world, self._name
        storage = self._mesh.connect(self.process, self.identity.certificate.clearance)
        skills, home = skills_of(world, name), Home(Path("unused"))
        cell = Cell(
            home, self._config, storage, self.identity, skills, url=name, background_tasks=self._tasks
        )
        if keeps_up := "upkeep" in world.features:
            storage.ledger_key = lambda: self._mesh.ledger
        try:
            async with cell.running(), kept_up(cell, home) if keeps_up else nullcontext():
                self.cell = cell
                ends = [asyncio.create_task(event.wait()) for event in (self.stopping, cell.stopped)]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except (Unavailable, NameTaken) as error:
            if self.cell is not None:
                world.fail(f"{name} gave up: {error}")
        await skills.pool.close()
        self.restart(world.weather.spread(0.1, 3))
