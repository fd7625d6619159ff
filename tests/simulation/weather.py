"""The faults of one seed."""

import asyncio
from collections import Counter
from functools import partial

from msgspec.structs import replace

from tests.simulation.features import DAMAGE, FAULTS, OF_MESSAGES, OF_PROCESSES, UNLOADABLE, WORKER_DEATH
from tests.simulation.network import STORE

BAD_MOMENT = "bad moment"


class Weather:
    def __init__(self, world, random, severe):
        """The faults among `severe` strike often."""
        self._world, self._loop, self._random, self._severe = world, world.loop, random, severe
        self._counts = world.counts
        self.brews = not world.features.isdisjoint(FAULTS)
        self.pace = 1 if "slow" in world.features else 0.3
        """Of steps, people and faults: how long they take."""
        self.blows = 0
        """How many more times the storm may hit a process."""
        self.ended = 0
        """When the latest storm did, or will at the latest."""
        self.last_failure = 0.0
        """When the last request that it has lost will fail."""
        self.calm = asyncio.Event()
        self._lease = 5 if "slow" in world.features else 3
        self._rates, self._kinds, self._exposed = {}, [], 0
        self._cuts = Counter()
        self._stragglers = {}

    async def storm(self, at_stake):
        """Break things for a while, or until nothing is at stake, and then mend them all."""
        random, loop, on = self._random, self._loop, self._world.features
        if self.brews:
            self.calm.clear()
            self._brew(on)
            self.ended = loop.now + random.uniform(10, 40) * max(self.pace, 0.5)
        lull = self.spread(2, 15)
        while loop.now < self.ended and at_stake():
            await asyncio.sleep(0.2)
            if random.random() < 0.2 / lull:
                self._befall(random.choice(list(self._world.hosts.values())).process)
        self.cease()
        self.ended = loop.now
        self._world.note("the storm is over")

    def _brew(self, on):
        random = self._random
        for kind in filter(on.__contains__, OF_MESSAGES):
            least, most = (0.05, 0.5) if "message" in kind or "late" in kind else (0.01, 0.1)
            self._rates[kind] = most if kind in self._severe else self.spread(least, most)
        for kind in filter(on.__contains__, (DAMAGE, WORKER_DEATH, UNLOADABLE)):
            self._rates[kind] = 0.6 if kind in self._severe else random.choice((0.15, 0.6))
        self._rates[BAD_MOMENT] = 0.02 if "stall" in self._severe else self.spread(0.04, 0.3)
        self._kinds = [kind for kind in OF_PROCESSES if kind in on]
        self._kinds += [kind for kind in OF_PROCESSES if kind in self._severe] * 3
        self._exposed = 1 if "latency" in self._severe else random.choice((0.1, 0.3, 1))
        self.blows = random.choice((1, 2, 2, 3, 3, 4, 8))

    def cease(self):
        self._rates, self._kinds, self._exposed = {}, [], 0
        self._cuts = Counter()
        self.calm.set()
        for mesh in self._world.meshes:
            mesh.database.share = 0
        for process in self._world.processes:
            process.skew, process.fuse = 0, None
            process.thaw()

    def later(self, seconds, callback, *arguments):
        """A straggler: it happens after so long, or once there is nothing else to wait for."""
        self._stragglers[straggler := partial(callback, *arguments)] = None
        self._loop.after(seconds, self._arrive, straggler)

    def catch_up(self):
        """Every straggler arrives now. False if there was none."""
        for straggler in self._stragglers:
            self._loop.after(0, self._arrive, straggler)
        return bool(self._stragglers)

    def _arrive(self, straggler):
        if straggler in self._stragglers:
            del self._stragglers[straggler]
            straggler()

    def spread(self, least, most):
        """Each order of magnitude is as likely as the next."""
        return least * (most / least) ** self._random.random()

    def strikes(self, kind):
        if kind not in self._rates or self._random.random() >= self._rates[kind]:
            return False
        self._counts[kind] += 1
        return True

    def spares(self, way):
        """Whether a read or a renewal is answered at once. Most find nothing new, and a delay costs CPU."""
        return way not in self._cuts and self._random.random() >= self._exposed

    def latency(self):
        return self.spread(0.01, 1.5) if self.strikes("latency") else 0.0002 + 0.003 * self._random.random()

    def is_cut(self, source, target):
        return (source, target) in self._cuts

    def at_a_bad_moment(self, process):
        """Chance alone seldom hits the instants around a write or a message, so they are aimed at."""
        if self._is_target(process) and self.strikes(BAD_MOMENT):
            process.fuse = self._random.choice((0, 0, 1, 2, 3, 5, 8)), partial(self._befall, process)

    def stall(self, process, chances=1):
        """For how long, if it freezes past its lease with a request half sent, which goes out as it wakes."""
        if not (self._is_target(process) and any(self.strikes("stall") for _ in range(chances))):
            return 0
        self.blows -= 1
        seconds = self._random.choice((self._lease + 1, self._lease_left(process) + self.spread(1e-4, 0.01)))
        self._world.note(f"stall: {process.name}, {seconds:.3f} s")
        process.freeze()
        self._loop.after(seconds, process.thaw)
        return seconds

    def _lease_left(self, process):
        database, now = process.mesh.database, self._loop.now
        ends = (end for lease, end in database.deadlines.items() if database.holders[lease] is process)
        return max(now, *ends, 0) - now

    def _is_target(self, process):
        """Most blows are saved for cells that have work."""
        hosts = self._world.hosts
        if self.blows <= 0 or process.name not in hosts:
            return False
        return hosts[process.name].has_work() or self._random.random() < 0.3

    def _befall(self, process):
        if process.dead or not self._kinds or self.blows <= 0:
            return
        random, world, name, mesh = self._random, self._world, process.name, process.mesh
        kind, lease = random.choice(self._kinds), self._lease
        seconds = random.choice((self.spread(0.1, lease), random.uniform(lease, lease + 7 * self.pace)))
        self.blows -= 1
        self._counts[kind] += 1
        world.note(f"{kind}: {name}, {seconds:.1f} s")
        self._damage_snapshots(mesh)
        match kind:
            case "crash":
                world.hosts[name].restart(seconds)
            case "freeze":
                process.freeze()
                self._loop.after(seconds, process.thaw)
            case "drain":
                world.hosts[name].stopping.set()
            case "partition":
                ways = [way for other in world.hosts for way in ((name, other), (other, name))]
                self._cut(random.sample(ways, random.randint(1, len(ways))), seconds)
            case "cut from store":
                self._cut([(name, STORE)], seconds)
            case "outage":
                self._outage(mesh, seconds)
            case "compaction":
                mesh.database.compact()
            case "quota":
                mesh.database.share = random.choice((75, 90, 90))
                self._loop.after(seconds, setattr, mesh.database, "share", 0)
            case "skew":
                random.choice([process, mesh.clients]).skew = random.choice((-1, 1)) * self.spread(0.1, 90)

    def _outage(self, mesh, seconds):
        self._cut([(name, STORE) for name in (*mesh.hosts, mesh.clients.name)], seconds)
        if self._random.random() < 0.5:  # A new leader gives every lease a fresh start.
            for lease in mesh.database.deadlines:
                mesh.database.deadlines[lease] += seconds

    def _damage_snapshots(self, mesh):
        """At the time of another fault, since that is when they are read."""
        random, items, stored = self._random, mesh.database.items, mesh.database.under("snapshot/")
        for key in stored:
            if self.strikes(DAMAGE):
                other = items[random.choice(stored)].value
                items[key] = replace(items[key], value=random.choice((self._spoilt(items[key].value), other)))
        for name in [name for name in mesh.files if "/snapshot-" in name]:
            if self.strikes(DAMAGE):
                mesh.files[name] = self._spoilt(mesh.files[name])

    def _spoilt(self, data):
        at = self._random.randrange(len(data) or 1)
        flipped = data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]
        return self._random.choice((flipped, data[:at], b""))

    def _cut(self, ways, seconds):
        self._cuts.update(ways)
        self._loop.after(seconds, self._cuts.__isub__, Counter(ways))
