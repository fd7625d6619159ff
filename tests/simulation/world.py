"""One seed: a mesh, some runs, a storm, and then calm until everything has ended."""

import asyncio
import gc
import logging
import random
import traceback
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from cellmesh.cell.config import Config
from cellmesh.cell.home.folder import Home
from cellmesh.cell.peers.server import PeerServer
from cellmesh.cell.runtime.cell import Cell
from cellmesh.cell.runtime.membership import NameTaken
from cellmesh.cell.worker.worker import Attempt, Worker
from cellmesh.coordinator.ledger import sequencer
from cellmesh.coordinator.lifecycle import archive
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.dsl.expr import zones
from cellmesh.journal.certificates import Identity, Purpose, Trust, certify, root_text
from cellmesh.journal.keys import Key
from cellmesh.journal.store.contract import Unavailable
from tests.simulation import administration, aftermath
from tests.simulation.documents import VOTERS, Author
from tests.simulation.effects import scripted_providers
from tests.simulation.limits import Limits
from tests.simulation.loop import PROCESS, Event, Loop, Process, Thread, sleep
from tests.simulation.memory import remembered
from tests.simulation.network import Network, Wire
from tests.simulation.people import People
from tests.simulation.referee import INTENT, Referee
from tests.simulation.rotation import Rotation
from tests.simulation.store import Blobs, Connection, Database
from tests.simulation.weather import Weather
from tests.simulation.workers import SimulatedProcess, skills_of

CELLS = {"eu-1": "secret", "us-1": "secret", "eu-2": "internal", "us-2": "confidential"}
STRAGGLER_SECONDS = 15
"""After a storm, how long a write may still be on its way."""
HEALING_SECONDS = 900

_OWNERS = ContextVar("owners")
_LAWS = [zones.installed(name) for name in ("UTC", "Asia/Tokyo", "America/Lima")]


class Broken(Exception):
    """A seed failed. The message says how."""


@dataclass
class Outcome:
    fingerprint: str
    """Of the time and key of every write."""
    counts: Counter
    """Faults, node types and kinds of entry."""


def simulate(seed, verbose=False):
    """Raises `Broken`. Under one PYTHONHASHSEED, a seed always takes the same course."""
    chooser = random.Random(seed)
    author = Author(chooser, steady=chooser.random() < 0.35)
    workflows = [author.document() for _ in range(chooser.randint(1, 2))]
    workflows += workflows[: chooser.randint(0, 1)]
    stormy = World(seed, author, verbose)
    endings = stormy.run(workflows, chooser.uniform(10, 40))
    if author.steady and (calm := World(seed, author, False).run(workflows, 0)) != endings:
        raise Broken(f"faults changed the result from {calm!r:.600} to {endings!r:.600}")
    bodies = [body for journal in stormy.referee.journals.values() for body in journal]
    counts = stormy.weather.counts + Counter(body.kind.value for body in bodies)
    counts.update(body.path[-1][0].rstrip("0123456789") for body in bodies if body.kind == "completed")
    return Outcome(stormy.referee.fingerprint.hexdigest()[:16], counts)


class Host:
    """A machine that starts its cell again whenever it ends."""

    def __init__(self, world, name):
        self._world, self._name = world, name
        self.identity = world.enroll(Purpose.CELL, name, topology={"region": name[:2]}, clearance=CELLS[name])
        self._config = Config(
            name=name,
            store="simulated://",
            slots=world.random.choice((1, 2, 64)),
            cost=world.random.choice((1.0, 2.0, 3.0)),
            lease_ttl=world.random.choice((2.0, 5.0, 5.0)),
            drain_seconds=world.random.choice((1.0, 25.0)),
            skill_policy=world.limits.policy,
        )
        self._start()

    def restart(self, seconds):
        self.process.kill()
        self.cell = None
        self._world.loop.after(seconds, self._start)

    def _start(self):
        if self._world.over:
            return
        self.cell, self.stopping = None, asyncio.Event()
        self.process = self._world.process(self._name)
        self.process.spawn(self._serve())

    async def _serve(self):
        world = self._world
        background_tasks = [archive.keep_archiving, partial(sequencer.keep_sequencing, identity=world.ledger)]
        home, storage = Home(Path("unused")), world.storage(self.process, self.identity.certificate.clearance)
        skills = skills_of(world, self._name)
        cell = Cell(
            home,
            self._config,
            storage,
            self.identity,
            skills,
            url=self._name,
            background_tasks=background_tasks,
        )
        try:
            async with cell.running():
                self.cell = cell
                ends = [asyncio.create_task(event.wait()) for event in (self.stopping, cell.stopped)]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        except (Unavailable, NameTaken) as error:
            if self.cell is not None:
                world.fail(f"{self._name} gave up: {error}")
        await skills.pool.close()
        self.restart(world.weather.spread(0.1, 3))


class World(logging.Handler):
    def __init__(self, seed, author, verbose):
        super().__init__()
        self.seed, self.author, self.verbose = seed, author, verbose
        self.random = random.Random(f"world {seed}")
        self.loop = Loop()
        self.weather = Weather(self, random.Random(f"weather {seed}"))
        self.limits = Limits(self, random.Random(f"limits {seed}"))
        self.processes, self.hosts, self.files = [], {}, {}
        self.settled = asyncio.Event()
        self._failure = None
        self.over = False

    def run(self, workflows, storm_seconds):
        """For each workflow, whether its run completed, and the output."""
        workflows = [*workflows, *self.limits.crowds()]
        with self._inhabited():
            main = self.loop.create_task(self._play(workflows, storm_seconds))
            main.add_done_callback(lambda _: self.loop.stop())
            self.loop.run_forever()
            if self._failure is not None:
                raise Broken(self._failure)
            return main.result()

    def fail(self, reason):
        if self._failure is None and not self.over:
            self._failure = f"at {self.loop.now:.3f} s, {reason}"
            self.loop.stop()

    def note(self, text):
        if self.verbose and not self.over:
            print(f"{self.loop.now:9.4f} {text}")

    def emit(self, record):
        """A cell logs an error when it holds a run as damaged, or when a background task raises."""
        self.note(f"{PROCESS.get().name} logs: {record.getMessage()}")
        if record.levelno >= logging.ERROR:
            self.fail(f"{PROCESS.get().name} logged: {record.getMessage()}")

    def process(self, name):
        self.processes.append(Process(self.loop, name))
        return self.processes[-1]

    def keyring(self, clearance=None):
        return self.rotation.keyring(clearance)

    def storage(self, process, clearance=None):
        wire = Wire(self, process)
        return Storage(
            Connection(self.database, wire), Blobs(self.files, wire), self.trust, self.keyring(clearance)
        )

    def enroll(self, purpose, name, **claims):
        key = Key(self.random.randbytes(32))
        return Identity.of(key, certify(self._root, purpose=purpose, name=name, public=key.public, **claims))

    async def _play(self, workflows, storm_seconds):
        self._found()
        starts = [
            self.clients.spawn(self.people.start(workflow, f"start-{number}"))
            for number, workflow in enumerate(workflows)
        ]
        self.rotation.begin()
        self.people.meddling.append(self.clients.spawn(administration.administer(self)))
        if storm_seconds:
            await self.weather.storm(storm_seconds, lambda: self._busy(starts) or aftermath.at_stake(self))
            self.note("the storm is over")
        self.loop.after(STRAGGLER_SECONDS if storm_seconds else 0, self.settled.set)
        deadline = self.loop.now + HEALING_SECONDS
        while left := aftermath.unfinished(self) or self.limits.leftover() or self._busy(starts):
            if self.loop.now > deadline:
                raise Broken(f"{HEALING_SECONDS} s after the last fault, {left}")
            await asyncio.sleep(1)
        await self.rotation.finish()
        runs = [start.result() for start in starts]
        aftermath.check_answers(self, runs)
        await aftermath.check_messages(self)
        aftermath.check_compensation(self)
        aftermath.check_finally(self)
        await sequencer.checkpoint(self.storage(self.clients), None)
        await administration.check_records(self)
        client, endings = self.people.client, []
        for run in runs:
            aftermath.audit(self, await client.export(run))
            await aftermath.check_attributes(self, ended := await client.get(run))
            endings.append((ended.status == "completed", ended.output))
        return endings

    def _busy(self, starts):
        return not all(task.done() for task in (*starts, *self.people.meddling)) and "a caller still waits"

    def _found(self):
        self._root = Key(self.random.randbytes(32))
        self.trust = Trust(root_text(self._root))
        self.rotation = Rotation(self, self._root)
        self.ledger = self.enroll(Purpose.LEDGER, "ledger")
        self.voters = {VOTERS[0]: self.enroll(Purpose.PERSON, VOTERS[0])}
        self.database = Database()
        self.database.largest_page = self.random.choice((2, 1000, 1000))
        self.referee = Referee(self, self.author.facts)
        self.database.observer = self.referee.commit
        self.clients = self.process("clients")
        self.people = People(self, self.author.steady)
        for name in list(CELLS)[: self.random.randint(2, 4)]:
            self.hosts[name] = Host(self, name)

    def _inhabited(self):
        """Clocks, randomness, threads, sockets and effects are replaced. All else is the product's own."""
        stack, loop, network = ExitStack(), self.loop, Network(self)
        answer, start, context = PeerServer.answer, Worker.start, Attempt.facts

        def watched_context(attempt):
            INTENT.set(attempt.job.intent)
            return context(attempt)

        async def watched_answer(peer_server, message):
            _OWNERS.set(self.referee.owners())
            return await answer(peer_server, message)

        def watched_start(worker, job, report, stopping, holder=None, *more):
            if holder is not None:
                self.referee.job_taken(job, _OWNERS.get())
            return start(worker, job, report, stopping, holder, *more)

        for name, replacement in {
            "time.monotonic": loop.time,
            "time.time_ns": loop.wall_ns,
            "time.sleep": sleep,
            "os.urandom": random.Random(f"entropy {self.seed}").randbytes,
            "cellmesh.cell.runtime.membership.threading": SimpleNamespace(Thread=Thread, Event=Event),
            "cellmesh.coordinator.driver.snapshotter.EVERY": self.random.choice((-10, 4, 64)),
            "cellmesh.coordinator.driver.snapshotter.WHEN_PARKING": self.random.choice((1, 12)),
            "cellmesh.coordinator.driver.snapshotter.SPILL_SIZE": self.random.choice(
                (0, 32 * 1024, 32 * 1024)
            ),
            "cellmesh.coordinator.runs.segments.TRIM_ENTRIES": self.random.choice((1, 8, 512)),
            "cellmesh.coordinator.runs.segments.PACK_SEGMENTS": self.random.choice((2, 90)),
            "cellmesh.coordinator.core.iterations.MAX_BURST": self.random.choice((600, 2**20)),
            **remembered(),
            # A release of tzdata changes the law every second.
            "cellmesh.dsl.expr.zones.installed_release": lambda: f"{int(loop.time()):012}",
            "cellmesh.dsl.expr.zones.installed": lambda name: _LAWS[int(loop.time()) % len(_LAWS)],
            "cellmesh.cell.runtime.lease_session.Direct": lambda config: network,
            "os.cpu_count": lambda: 2,
            "cellmesh.cell.worker.pool.WorkerProcess": partial(SimulatedProcess, self, []),
            "cellmesh.cell.runtime.cell.providers": partial(scripted_providers, self),
            "cellmesh.cell.peers.server.PeerServer.answer": watched_answer,
            "cellmesh.cell.worker.worker.Worker.start": watched_start,
            "cellmesh.cell.worker.worker.Attempt.facts": watched_context,
        }.items():
            stack.enter_context(patch(name, replacement))
        random.seed(self.seed)
        logging.getLogger("cellmesh").addHandler(self)
        stack.callback(logging.getLogger("cellmesh").removeHandler, self)
        loop.set_exception_handler(self._escaped)
        gc.disable()  # When it runs differs from one process to the next, and it closes generators.
        stack.callback(gc.enable)
        stack.callback(self._tear_down)
        return stack

    def _escaped(self, loop, context):
        error = context.get("exception")
        if error is not None and "Future exception was never retrieved" not in context.get("message", ""):
            self.fail("an exception escaped:\n" + "".join(traceback.format_exception(error)))

    def _tear_down(self):
        """Every task and thread is brought to its end now, so that none runs during a later seed."""
        self.over = True
        self.weather.cease()
        for process in self.processes:
            process.dead = False
            process.thaw()
        self.loop.callbacks = 0
        while pending := [task for task in self.loop.tasks if not task.done()]:
            for task in pending:
                task.cancel()
            self.loop.after(0.1, self.loop.stop)
            self.loop.run_forever()
        self.loop.close()
