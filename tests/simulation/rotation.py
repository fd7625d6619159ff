"""Cells' keys and the level keys rotate during the storm. The old level keys are gone before the audit."""

import asyncio

from cellmesh.coordinator.lifecycle.rewrapping import rewrap
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.levels import Grant
from tests.simulation.scenario import Scenario


class Rotation(Scenario):
    async def act(self):
        await asyncio.gather(self._rotate_levels(), *map(self._renew, self.mesh.hosts.values()))

    async def _renew(self, host):
        for most in (0.2, 1, 12):
            await self.mesh.people.dawdle(most)
            host.renew()

    async def _rotate_levels(self):
        mesh = self.mesh
        await mesh.people.dawdle(12)
        mesh.hand_out(mesh.grant.rotated(mesh.trust, mesh.root, range(len(mesh.trust.levels)), 0))
        self.world.counts["rotation"] += 1
        await self._rewrap()

    async def check(self):
        mesh = self.mesh
        while await self._rewrap():
            pass
        mesh.hand_out(Grant(mesh.grant.newest, mesh.grant.keys[len(mesh.trust.levels) :]))

    async def _rewrap(self):
        return (await retrying(lambda: rewrap(self.mesh.storage))).count
