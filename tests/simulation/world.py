"""One seed: a mesh, some runs, a storm, and then calm until everything has ended."""

import asyncio
import gc
import logging
import random
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pkgutil import resolve_name

from tests.simulation import aftermath, features
from tests.simulation.administration import Administration
from tests.simulation.cold_records import ColdRecords
from tests.simulation.concurrency import Concurrency
from tests.simulation.databases import Databases
from tests.simulation.documents import Author
from tests.simulation.limits import Limits
from tests.simulation.loop import PROCESS, Loop
from tests.simulation.mesh import Mesh
from tests.simulation.network import Network
from tests.simulation.remotes import Remotes
from tests.simulation.replacements import replacements
from tests.simulation.reruns import Reruns
from tests.simulation.retention import Retention
from tests.simulation.rotation import Rotation
from tests.simulation.schedules import Schedules
from tests.simulation.weather import Weather

CELLS = {"eu-1": "secret", "us-1": "secret", "eu-2": "internal", "us-2": "confidential"}
SCENARIOS = {
    "limits": Limits,
    "concurrency": Concurrency,
    "databases": Databases,
    "schedules": Schedules,
    "reruns": Reruns,
    "remotes": Remotes,
    "rotation": Rotation,
    "administration": Administration,
    "cold records": ColdRecords,
    "retention": Retention,
}
HEALING_SECONDS = 900
LOOK_SECONDS = 0.2

_resolved = cache(resolve_name)


class Broken(Exception):
    """A seed failed. The message says how."""


@dataclass
class Outcome:
    fingerprint: str
    """Of the time and key of every write."""
    counts: Counter
    """Faults, node types, kinds of entry, and what the scenarios saw."""


def simulate(seed, named=(), verbose=False):
    """Raises `Broken`. Under one PYTHONHASHSEED, a seed always takes the same course."""
    on = features.draw(seed, named)
    author = Author(random.Random(seed), on)
    workflows = author.documents()
    stormy = World(seed, on, named, author, verbose)
    endings = stormy.run(workflows)
    if "steady" in on:
        calm = World(seed, on & {"steady", "remotes"}, (), author, False).run(workflows)
        if calm != endings:
            raise Broken(f"faults changed the result from {calm!r:.600} to {endings!r:.600}")
    bodies = [
        body for mesh in stormy.meshes for journal in mesh.referee.journals.values() for body in journal
    ]
    counts = stormy.counts + Counter(body.kind.value for body in bodies)
    completed = (body.path[-1][0].rstrip("0123456789") for body in bodies if body.kind == "completed")
    counts.update(name for name in completed if "-" not in name)
    return Outcome(stormy.fingerprint.hexdigest()[:16], counts)


class World(logging.Handler):
    def __init__(self, seed, on, named, author, verbose):
        super().__init__()
        self.seed, self.features, self.author, self.verbose = seed, on, author, verbose
        self.random = random.Random(f"world {seed}")
        self.loop = Loop()
        self.counts, self.fingerprint = Counter(), sha256()
        self.weather = Weather(self, random.Random(f"weather {seed}"), named)
        self.network = Network(self)
        self.meshes, self.processes, self.hosts = [], [], {}
        self.actors = []
        """Tasks that must end before the seed does."""
        self._replaced = ExitStack()
        self._failure = None
        self.over = False

    def run(self, workflows):
        """For each workflow, whether its run completed, and the output."""
        self.note(f"features and faults: {', '.join(sorted(self.features))}")
        with self._replaced:
            self._inhabit()
            main = self.loop.create_task(self._play(workflows))
            main.add_done_callback(lambda _: self.loop.stop())
            try:
                self.loop.run_forever()
            finally:
                self._replaced.callback(self._tear_down)
            if self._failure is None and main.exception() is not None:
                self._escaped(self.loop, {"exception": main.exception()})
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

    def act(self, coroutine):
        self.actors.append(task := self.home.clients.spawn(coroutine))
        return task

    async def until_no(self, left):
        """`left` gives what has yet to happen, if anything."""
        while what := left():
            if self.loop.now > self.weather.ended + HEALING_SECONDS:
                self.fail(f"{HEALING_SECONDS} s after the last fault, {what}")
            await asyncio.sleep(LOOK_SECONDS)

    async def weather_out(self, at_stake, unfinished):
        """A storm while anything is at stake, and then calm until nothing is unfinished."""
        await self.weather.storm(lambda: self._busy() or at_stake())
        await self.until_no(lambda: self._busy() or at_stake())
        while self.weather.catch_up() or unfinished():
            await asyncio.sleep(LOOK_SECONDS)
            await self.until_no(unfinished)
        # A check could share a read, or a group of commits, with a request that was lost in the storm.
        await self.until_no(lambda: self.loop.now <= self.weather.last_failure and "a request is failing")

    async def _play(self, workflows):
        self._found()
        home, scenarios = self.home, self.home.scenarios
        await self.until_no(lambda: any(host.cell is None for host in home.hosts.values()))
        for scenario in scenarios:
            await home.clients.spawn(scenario.prepare())
        self.starts = [self.act(home.people.start(workflow)) for workflow in workflows]
        for scenario in scenarios:
            self.act(scenario.act())
        await self.weather_out(self._at_stake, self._unfinished)
        for scenario in scenarios:
            await scenario.check()
        for mesh in reversed(self.meshes):
            await aftermath.check(mesh)
        endings = [await home.people.ending(start.result()) for start in self.starts]
        for scenario in scenarios:
            await scenario.afterwards()
        return endings

    def _busy(self):
        return not all(task.done() for task in self.actors) and "a caller still waits"

    def _at_stake(self):
        return next(filter(None, map(aftermath.at_stake, self.meshes)), None)

    def _unfinished(self):
        return next(filter(None, map(aftermath.unfinished, self.meshes)), None)

    def _found(self):
        home = self.home = Mesh(self, "home")
        home.scenarios += [scenario(self) for name, scenario in SCENARIOS.items() if name in self.features]
        settings, tasks = {}, []
        for scenario in home.scenarios:
            self._replace(scenario.replacements())
            settings |= scenario.settings()
            tasks += scenario.background_tasks()
        sizes = (2, 3, 3, 4) if "placement" in self.features else (2, 2, 2, 2, 2, 3)
        cells = self.random.choice(sizes) if self.weather.brews else 2
        for name in list(CELLS)[:cells]:
            home.add_host(name, CELLS[name], settings, tasks)

    def _replace(self, by_name):
        """As `patch` does, at a twentieth of its cost."""
        for name, replacement in by_name.items():
            path, _, attribute = name.rpartition(".")
            owner = _resolved(path)
            self._replaced.callback(setattr, owner, attribute, vars(owner)[attribute])
            setattr(owner, attribute, replacement)

    def _inhabit(self):
        stack = self._replaced
        self._replace(replacements(self))
        random.seed(self.seed)
        logging.getLogger("cellmesh").addHandler(self)
        stack.callback(logging.getLogger("cellmesh").removeHandler, self)
        self.loop.set_exception_handler(self._escaped)
        gc.disable()  # When it runs differs from one process to the next, and it closes generators.
        stack.callback(gc.enable)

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
            self.loop.tasks = pending
            for task in pending:
                task.cancel()
            self.loop.after(0.1, self.loop.stop)
            self.loop.run_forever()
        self.loop.close()
