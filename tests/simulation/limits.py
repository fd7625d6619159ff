"""In some seeds a skill has a limit, which is checked by what really runs."""

from contextlib import contextmanager

from cellmesh.cell.sharing import usage
from cellmesh.executors.effects.config import Limit, Rate, SkillPolicy
from tests.simulation.referee import INTENT

SKILL = "work"
SHARE = 0.15
"""Of the seeds, which have a limit."""


class Limits:
    def __init__(self, world, random):
        self._world = world
        rate = Rate(calls=random.randint(1, 3), seconds=random.choice((0.5, 2)))
        most = random.randint(1, 3)
        limits = Limit(concurrency=most), Limit(rate=rate), Limit(rate=rate, concurrency=most)
        self._limit = random.choice(limits) if random.random() < SHARE else None
        self.policy = SkillPolicy(limits={SKILL: self._limit} if self._limit else {})
        self._running = {}
        self._placed_at = []

    def crowds(self):
        """Runs that compete for the limit."""
        return [self._world.author.crowd(SKILL)] * 2 if self._limit else []

    @contextmanager
    def calling(self, effect, context):
        step, intent = self._world.referee.steps.get(context.effect_key), INTENT.get()
        if self._limit and effect.name == SKILL and not effect.op and step and intent in step.placed:
            self._world.weather.counts["limited call"] += 1
            self._running[intent] = step.placed[intent].detail["lease"], context.cancelled
            self._check_concurrency()
            self._check_rate(step.placed[intent].time)
        try:
            yield
        finally:
            self._running.pop(intent, None)

    def leftover(self):
        """What a live cell still holds, once every run has ended."""
        database = self._world.database
        for key in database.under(usage.USAGE):
            record = usage.decode(database.items[key].value)
            entries = *(each for each in record.holders if not each.orphan), *record.waiters, *record.calls
            if left := [entry for entry in entries if entry.lease in database.deadlines]:
                return f"a limit still has {left[0]}"
        for name, host in self._world.hosts.items():
            dispatcher = host.cell.session.dispatcher
            if dispatcher.peer_demands or any(
                each.held.counts for each in dispatcher.worker_handles.values()
            ):
                return f"{name} still counts a run's share of slots"
        return None

    def _check_concurrency(self):
        """An attempt that was given up, or whose cell has lost its lease, no longer counts."""
        live = self._world.database.deadlines
        running = sum(lease in live and not stopped.is_set() for lease, stopped in self._running.values())
        if running > (self._limit.concurrency or running):
            self._world.fail(f"limits: {running} calls run at once under {self._limit}")

    def _check_rate(self, time):
        """By the time of placing, since a storm can delay a job for any time after that."""
        times = self._placed_at = sorted([*self._placed_at, time])
        if (rate := self._limit.rate) is not None and not self._world.weather.counts["skew"]:
            for first, last in zip(times, times[rate.calls :], strict=False):
                if last - first < rate.seconds * 1000:
                    self._world.fail(f"limits: {rate.calls + 1} calls in {last - first} ms under {rate}")
