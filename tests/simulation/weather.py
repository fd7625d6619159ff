"""The faults of one seed. Each seed has only some kinds, since a few at a time reach deeper than all."""

import asyncio
from collections import Counter
from functools import partial

from msgspec.structs import replace

from tests.simulation.network import STALL_SECONDS, STORE

OF_MESSAGES = (
    "lost request",
    "lost reply",
    "late write",
    "slow",
    "stall",
    "lost message",
    "late message",
    "repeated message",
)
OF_PROCESSES = (
    "crash",
    "freeze",
    "drain",
    "partition",
    "cut from store",
    "outage",
    "compaction",
    "skew",
    "quota",
)
BAD_MOMENT = "bad moment"
DAMAGE = "damaged snapshot"
WORKER_DEATH = "worker death"
KINDS = (*OF_MESSAGES, *OF_PROCESSES, BAD_MOMENT, DAMAGE, WORKER_DEATH)


class Weather:
    def __init__(self, world, random):
        self._world, self._loop, self._random = world, world.loop, random
        self.counts = Counter()
        self._rates = {}
        self._kinds = []
        self._cuts = Counter()

    async def storm(self, seconds, at_stake):
        """Break things for so long, or until nothing is at stake, and then mend them all."""
        random, end = self._random, self._loop.now + seconds
        self._rates = {
            kind: self.spread(0.05, 0.5) if "message" in kind or "late" in kind else self.spread(0.005, 0.1)
            for kind in OF_MESSAGES
            if random.random() < (0.7 if "message" in kind else 0.4)
        }
        self._rates[BAD_MOMENT] = self.spread(0.02, 0.25)
        self._rates[DAMAGE] = random.choice((0, 0.1, 0.5))
        self._rates[WORKER_DEATH] = random.choice((0, 0.1, 0.7))
        self._kinds = [random.choice(("crash", "freeze")), *random.sample(OF_PROCESSES, random.randint(0, 4))]
        calm = self.spread(2, 15)
        while self._loop.now < end and at_stake():
            await asyncio.sleep(min(random.expovariate(1 / calm), end - self._loop.now))
            self._befall(random.choice(list(self._world.hosts.values())).process)
        self.cease()

    def cease(self):
        self._rates, self._kinds = {}, []
        self._cuts = Counter()
        self._world.database.share = 0
        for process in self._world.processes:
            process.skew, process.fuse = 0, None
            process.thaw()

    def spread(self, least, most):
        """Each order of magnitude is as likely as the next."""
        return least * (most / least) ** self._random.random()

    def strikes(self, kind):
        if kind not in self._rates or self._random.random() >= self._rates[kind]:
            return False
        self.counts[kind] += 1
        return True

    def latency(self):
        return self.spread(0.01, 1.5) if self.strikes("slow") else 0.0002 + 0.003 * self._random.random()

    def is_cut(self, source, target):
        return self._cuts.get((source, target), 0) > 0

    def at_a_bad_moment(self, process):
        """Chance alone seldom hits the instants around a write or a message, so they are aimed at."""
        if process.name in self._world.hosts and self.strikes(BAD_MOMENT):
            process.fuse = self._random.choice((0, 0, 1, 2, 3, 5, 8)), partial(self._befall, process)

    def stalls(self, process):
        """Whether it freezes past its lease with a request half sent, which goes out when it wakes."""
        if process.name not in self._world.hosts or not self.strikes("stall"):
            return False
        self._world.note(f"stall: {process.name}")
        process.freeze()
        self._loop.after(STALL_SECONDS, process.thaw)
        return True

    def _befall(self, process):
        if process.dead or not self._kinds:
            return
        random, world, name = self._random, self._world, process.name
        kind, seconds = (
            random.choice(self._kinds),
            random.choice((self.spread(0.1, 5), random.uniform(5, 12))),
        )
        self.counts[kind] += 1
        world.note(f"{kind}: {name}, {seconds:.1f} s")
        self._damage_snapshots()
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
                self._outage(seconds)
            case "compaction":
                world.database.compact()
            case "quota":
                world.database.share = random.choice((75, 90, 90))
                self._loop.after(seconds, setattr, world.database, "share", 0)
            case "skew":
                random.choice([process, world.clients]).skew = random.choice((-1, 1)) * self.spread(0.1, 90)

    def _outage(self, seconds):
        self._cut([(each.name, STORE) for each in self._world.processes], seconds)
        if self._random.random() < 0.5:  # A new leader gives every lease a fresh start.
            for lease in self._world.database.deadlines:
                self._world.database.deadlines[lease] += seconds

    def _damage_snapshots(self):
        """At the time of another fault, since that is when they are read."""
        world, random = self._world, self._random
        items = world.database.items
        for key in world.database.under("snapshot/"):
            if self.strikes(DAMAGE):
                other = items[random.choice(world.database.under("snapshot/"))].value
                items[key] = replace(items[key], value=random.choice((self._spoilt(items[key].value), other)))
        for name in [name for name in world.files if "/snapshot-" in name]:
            if self.strikes(DAMAGE):
                world.files[name] = self._spoilt(world.files[name])

    def _spoilt(self, data):
        at = self._random.randrange(len(data) or 1)
        flipped = data[:at] + bytes(byte ^ 1 for byte in data[at : at + 1]) + data[at + 1 :]
        return self._random.choice((flipped, data[:at], b""))

    def _cut(self, ways, seconds):
        self._cuts.update(ways)
        self._loop.after(seconds, self._cuts.subtract, ways)
