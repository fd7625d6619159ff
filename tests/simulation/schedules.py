"""A schedule falls due a few times during the storm. An admin may trigger it, and backfill those times."""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.service.schedules.management import AGENDA
from cellmesh.cell.service.schedules.scheduler import keep_scheduling
from cellmesh.journal.records import Kind
from tests.simulation.concurrency import UnderWay
from tests.simulation.loop import EPOCH
from tests.simulation.scenario import Scenario

NAME = "ticks"
LABEL = f"schedule:{NAME}"
TRIGGERED = "triggered"


def _moment(second):
    return datetime.fromtimestamp(EPOCH + second, UTC)


def _correlation(moment):
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"


class Schedules(Scenario):
    def __init__(self, world):
        super().__init__(world)
        random = self.random
        self._overlap = random.choice(("skip", "queue", "allow", "allow"))
        self._catch_up = random.choice(("none", "last", "all"))
        self._grace = random.choice((1, 60, 60))
        self._seconds = self._times = ()
        self._promised = set()
        """The correlations that an admin was told have a run."""
        self._may_miss = False
        self._under_way = UnderWay(self.mesh)

    def replacements(self):
        return {"cellmesh.cell.service.schedules.scheduler.GRACE_SECONDS": self._grace}

    def background_tasks(self):
        return [keep_scheduling]

    async def prepare(self):
        client, day = self.mesh.people.client, _moment(0)
        await client.publish(self.world.author.skills("tick", 1))
        first = math.ceil(self.world.loop.now + 0.1)
        self._seconds = sorted(self.random.sample(range(first, first + 5), self.random.randint(2, 3)))
        self._times = [_correlation(_moment(second)) for second in self._seconds]
        cron = f"{','.join(map(str, self._seconds))} {day.minute} {day.hour} {day.day} {day.month} *"
        await client.save_schedule(
            NAME,
            workflow="tick",
            cron=cron,
            timezone="+00:00",
            overlap=self._overlap,
            catch_up=self._catch_up,
        )

    async def act(self):
        people, world = self.mesh.people, self.world
        if self.random.random() < 0.25:
            await people.dawdle(10)
            await people.insist(lambda client: client.trigger_schedule(NAME, key="once"))
            self._promised.add(TRIGGERED)
        if self.random.random() < 0.3:  # At the moment when the clock does the same.
            await asyncio.sleep(self.random.choice(self._seconds) + self.random.random() / 2 - world.loop.now)
            firings = await people.insist(self._backfill)
            self._promised.update(_correlation(each.due) for each in firings)
        await world.until_no(self._still_due)
        self._may_miss = world.counts["skew"] or world.loop.now > self._seconds[0] + self._grace

    async def _backfill(self, client):
        with suppress(Invalid):  # By a clock that is behind, the times have yet to come.
            return await client.backfill_schedule(NAME, _moment(0))

    def _still_due(self):
        [key] = self.mesh.database.under(AGENDA)
        return int(key.split("/")[1]) <= EPOCH + self._seconds[-1] and "schedules: a time is still due"

    def entry(self, body):
        labels, world = self.mesh.referee.labels[body.run], self.world
        if labels.label != LABEL:
            return
        if body.kind is Kind.START:
            world.counts["scheduled run"] += 1
            early = labels.correlation > _correlation(_moment(world.loop.now))
            if early and labels.correlation != TRIGGERED and not world.counts["skew"]:
                world.fail(f"schedules: the run for {labels.correlation} started before its time")
        if len(runs := self._under_way.after(body, LABEL)) > 1 and self._overlap != "allow":
            world.fail(f"schedules: {runs} overlap")

    async def check(self):
        runs = Counter(each.correlation for each in self.mesh.referee.labels.values() if each.label == LABEL)
        missable = {"none": self._times, "last": self._times[:-1], "all": []}[self._catch_up]
        certain = [time for time in self._times if not (self._may_miss and time in missable)]
        if self._overlap == "skip":  # A time is skipped only for another run.
            certain = [] if runs else certain
        for time in sorted({*runs, *certain, *self._promised}):
            if runs[time] != 1 or time not in (*self._times, *self._promised):
                self.world.fail(f"schedules: the time {time} has {runs[time]} runs")
