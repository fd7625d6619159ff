"""Worker processes under the real pool: they start slowly, fail to load, die, and will not stop."""

import asyncio
import os
import time
from threading import Event

from cellmesh.cell.worker.pool import Pool
from cellmesh.cell.worker.protocol import (
    Alive,
    Begin,
    Close,
    Ended,
    Kill,
    Noted,
    Ready,
    Stop,
    Unaware,
    Unloadable,
)
from cellmesh.cell.worker.skills import Skills
from cellmesh.cell.worker.supervisor import DEADLINE
from cellmesh.dsl.code import Code
from cellmesh.dsl.values import decode, encode
from cellmesh.executors.functions.descriptions import Description, Parameters
from cellmesh.executors.functions.failures import classify
from cellmesh.executors.functions.pinning import Program
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.ports import Rejected, Transient, Uncertain
from cellmesh.executors.tool import DESCRIBE
from tests.simulation.effects import KILLED, scripted_skills
from tests.simulation.features import UNLOADABLE, WORKER_DEATH
from tests.simulation.loop import PROCESS
from tests.simulation.referee import INTENT

WITHOUT_RARE = "eu-2"
"""It also has an older release of `work`, which a node that names its code must never get."""


def skills_of(world, cell):
    names = ["work"] if cell == WITHOUT_RARE else ["work", "rare"]
    return Skills(
        pool=Pool(names, {}, {}, world.random.choice((1, 2))), release="r1" if cell == WITHOUT_RARE else "r2"
    )


class SimulatedProcess:
    """A `WorkerProcess`. It stands still with its cell, and finds on waking whether the lease ran out."""

    def __init__(self, world, everyone, launch, load, listener):
        self._world, self._everyone, self._launch, self._listener = world, everyone, launch, listener
        self._cell, self._skills = PROCESS.get(), scripted_skills(world)
        self._calls, self._steps = {}, {}
        self._dead = self.exiting = False
        everyone.append(self)
        anything = Parameters(others=True)
        skills = [
            Description(name=os.fsdecode(each), origin="", parameters=anything, code=Code("0" * 64))
            for each in load.sources
        ]
        # Of the workers that start together, each may find other files.
        edition = b"%d" % world.random.randrange(2)
        read = None if load.program else Program([], [], {}, {b"work.py": edition})
        self._program = load.program or read
        host, first = world.hosts[self._cell.name], Ready(skills, read)
        # A cell whose first workers do not load does not start.
        if host.process is self._cell and host.cell is not None and world.weather.strikes(UNLOADABLE):
            first = Unloadable("ConnectionError: its lifespan cannot open")
        world.loop.call_later(world.weather.spread(0.05, world.weather.pace), self._say, first)

    def send(self, message):
        match message:
            case Begin(id):
                assert self._program == self._listener._group.load.program, "a cell runs a mix of code"
                self._cell.mesh.referee.sent_to_workers.add(INTENT.get())
                self._calls[id] = self._cell.spawn(self._run(message, INTENT.get()))
            case Stop(id) if self._world.random.random() < 0.5:
                self._world.loop.call_soon(self._say, Unaware(id))
            case Stop(id):
                self._world.loop.call_soon(self._calls[id].cancel)
            case Kill():
                self._world.loop.call_soon(self._say, Alive())
            case Close():
                self._die("exited with status 0")

    def kill(self):
        self._die("was killed by signal 9")

    def drain_output(self):
        """It prints nothing."""

    def _has_lease(self):
        return time.monotonic() < DEADLINE.unpack(os.pread(self._launch.lease_file, DEADLINE.size, 0))[0]

    def _lives(self):
        if not (self._dead or self._world.over or self._has_lease()):
            self._die(None)
        return not self._dead

    def _say(self, message):
        if self._lives():
            self._listener.heard(message)

    def _die(self, how):
        if not self._dead:
            self._dead = True
            self._world.loop.call_later(self._world.weather.spread(0.001, 0.3), self._exit, how)

    def _exit(self, how):
        for call in self._calls.values():
            call.cancel(KILLED)
        self._everyone.remove(self)
        self._listener.exited(how)

    async def _run(self, begin, intent):
        if not self._lives():
            return
        world, context = (
            self._world,
            begin.facts.context({}, Event(), lambda note: self._say(Noted(begin.id, note))),
        )
        INTENT.set(intent)
        self._check_alone(intent)
        self._steps[begin.id] = intent
        if world.weather.strikes(WORKER_DEATH):
            world.loop.call_later(world.weather.spread(0.001, 1), self._die, "was killed by signal 11")
        try:
            arguments = decode(begin.arguments)
            effect = Effect(EffectKind.SKILL, begin.skill, DESCRIBE if arguments is None else "")
            outcome = encode(await self._skills.perform(effect, arguments or {}, context))
        except (Transient, Rejected, Uncertain, asyncio.CancelledError) as error:
            outcome = classify(error)
        del self._steps[begin.id]
        self._say(Ended(begin.id, outcome))

    def _check_alone(self, intent):
        """Neither an earlier attempt of the step may be running, nor one of the step that it undoes."""
        steps = self._cell.mesh.referee.by_intent
        step = steps.get(intent)
        for other in (each for each in self._everyone if each._cell.mesh is self._cell.mesh):
            for running in (steps[each] for each in other._steps.values()):
                undoes = step is not None and step.path == (*running.path, ("compensate", None))
                follows = step is running or (undoes and step.run == running.run)
                if follows and not other._cell.dead and other._has_lease():
                    self._world.fail(f"stop means stop: {step} began while {running} still ran")
