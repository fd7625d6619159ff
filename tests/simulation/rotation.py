"""In one seed of four the level keys rotate during the storm, and the old ones are gone before the audit."""

import asyncio
import random

from cellmesh.coordinator.lifecycle.rewrapping import rewrap
from cellmesh.coordinator.runs.storage import retrying
from cellmesh.journal.encryption import Keyring
from cellmesh.journal.levels import Grant, Levels


class Rotation:
    def __init__(self, world, root):
        self._world, self._root, self._keyrings = world, root, []
        self._grant = Grant.generate(world.trust, root)
        self._task = None

    def keyring(self, clearance):
        trust = self._world.trust
        rank = trust.levels.index(clearance or trust.levels[-1])
        keyring = Keyring(
            trust.levels, Levels.checked(trust, self._grant.newest), self._grant.up_to(rank).keys
        )
        self._keyrings.append((keyring, rank))
        return keyring

    def begin(self):
        if self._world.seed % 4 == 3:
            self._task = self._world.clients.spawn(self._rotate())

    async def finish(self):
        if self._task is not None:
            await self._task
            while await self._rewrap():
                pass
            self._hand_out(Grant(self._grant.newest, self._grant.keys[len(self._world.trust.levels) :]))

    async def _rotate(self):
        world = self._world
        await asyncio.sleep(random.Random(f"rotation {world.seed}").expovariate(1 / 3))
        self._hand_out(self._grant.rotated(world.trust, self._root, range(len(world.trust.levels)), 0))
        world.weather.counts["rotation"] += 1
        await self._rewrap()

    def _hand_out(self, grant):
        self._grant = grant
        for keyring, rank in self._keyrings:
            keyring.update(Levels.checked(self._world.trust, grant.newest), grant.up_to(rank).keys)

    async def _rewrap(self):
        storage = self._world.storage(self._world.clients)
        return (await retrying(lambda: rewrap(storage))).count
