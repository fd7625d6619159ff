"""A skill has a limit, which is checked by what really runs."""

from contextlib import contextmanager

from cellmesh.cell.sharing import usage
from cellmesh.executors.effects.config import Limit, Rate, SkillPolicy
from tests.simulation.referee import INTENT
from tests.simulation.scenario import Scenario

SKILL = "work"


class Limits(Scenario):
    def __init__(self, world):
        super().__init__(world)
        random = self.random
        rate, most = Rate(calls=random.randint(1, 3), seconds=random.choice((0.5, 2))), random.randint(1, 2)
        self._limit = random.choice(
            (Limit(concurrency=most), Limit(rate=rate), Limit(rate=rate, concurrency=most))
        )
        self._running = {}
        self._placed_at = []

    def settings(self):
        return {"skill_policy": SkillPolicy(limits={SKILL: self._limit})}

    async def act(self):
        crowd = self.world.author.skills("crowd", 3)
        for _ in range(2):
            self.world.act(self.mesh.people.start(crowd))

    @contextmanager
    def effect(self, step, effect, arguments, context):
        intent = INTENT.get()
        if effect.name == SKILL and not effect.op and intent in step.placed:
            self.world.counts["limited call"] += 1
            self._running[intent] = step.placed[intent].detail["lease"], context.cancelled
            self._check_concurrency()
            self._check_rate(step.placed[intent].time)
        try:
            yield
        finally:
            self._running.pop(intent, None)

    def unfinished(self):
        """What a live cell still holds, once every run has ended."""
        database = self.mesh.database
        for key in database.under(usage.USAGE):
            record = usage.decode(database.items[key].value)
            entries = *(each for each in record.holders if not each.orphan), *record.waiters, *record.calls
            if left := [entry for entry in entries if entry.lease in database.deadlines]:
                return f"a limit still has {left[0]}"
        return None

    def _check_concurrency(self):
        """An attempt that was given up, or whose cell has lost its lease, no longer counts."""
        live = self.mesh.database.deadlines
        running = sum(lease in live and not stopped.is_set() for lease, stopped in self._running.values())
        if running > (self._limit.concurrency or running):
            self.world.fail(f"limits: {running} calls run at once under {self._limit}")

    def _check_rate(self, time):
        """By the time of placing, since a storm can delay a job for any time after that."""
        times = self._placed_at = sorted([*self._placed_at, time])
        if (rate := self._limit.rate) is not None and not self.world.counts["skew"]:
            for first, last in zip(times, times[rate.calls :], strict=False):
                if last - first < rate.seconds * 1000:
                    self.world.fail(f"limits: {rate.calls + 1} calls in {last - first} ms under {rate}")
