"""The records of archived runs move to the blob store at once, while a reader keeps looking for them."""

import asyncio

from cellmesh.cell.client.errors import NotFound
from cellmesh.coordinator.lifecycle import cold_records
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.cold.kinds import ARCHIVED
from cellmesh.coordinator.runs.cold.mover import NOTES
from tests.simulation.scenario import Scenario


class ColdRecords(Scenario):
    def replacements(self):
        settings = {"KEPT_RUNS": 0, "RUNS_PER_STEP": 1, "AGE_SECONDS": 0, "ROUND_SECONDS": 1.0}
        return {
            **{f"{cold_records.__name__}.{name}": value for name, value in settings.items()},
            "cellmesh.coordinator.runs.cold.trees.BLOCK_BYTES": self.random.choice((1024, 128 * 1024)),
            "cellmesh.coordinator.runs.cold.tier.FIRST_LAYER_KEYS": self.random.choice((4, 50_000)),
        }

    def background_tasks(self):
        return [] if "upkeep" in self.world.features else [cold_records.keep_moving]

    async def act(self):
        """It lasts until they have moved, and so does the storm."""
        world, mesh = self.world, self.mesh
        runs = [await start for start in world.starts]
        await world.until_no(lambda: not mesh.referee.has_ended(runs[0]) and f"{runs[0]} has not ended")
        world.weather.blows += 2
        reader = asyncio.create_task(self._keep_reading())
        await world.until_no(
            lambda: mesh.database.under(keys.summary(runs[0])) and f"{runs[0]} has not moved"
        )
        reader.cancel()

    async def _keep_reading(self):
        while True:
            await self.mesh.people.call(self._read)
            await asyncio.sleep(self.random.uniform(0, 1))

    async def _read(self, client):
        """A listing has each run once, whether its keys are in the store, in the blob store or in both."""
        known = list(self.mesh.referee.tops())
        pages = [await client.runs()]
        while pages[-1].cursor:
            pages.append(await client.runs(cursor=pages[-1].cursor))
        listed = [run.id for page in pages for run in page.runs]
        if wrong := [run for run in known if listed.count(run) != 1]:
            self.world.fail(f"cold records: {wrong[0]} is listed {listed.count(wrong[0])} times")
        for run in known[:1]:
            try:
                await client.get(run)
            except NotFound:
                self.world.fail(f"cold records: {run} is not found")

    def unfinished(self):
        left = [key for prefix in (ARCHIVED, keys.RUNS, NOTES) for key in self.mesh.database.under(prefix)]
        return left and f"cold records: the store still holds {left[0]}"

    async def check(self):
        self.world.counts["cold run"] += len(self.mesh.referee.journals)
        await self._read(self.mesh.people.client)
