"""Callers, voters, senders and operators. They use the real client, and ask again when unsure."""

import asyncio
import random
import re
from contextlib import suppress

from cellmesh.cell.client.errors import Conflict, NotFound, Unproven
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.records import Kind, path_text
from cellmesh.journal.store.contract import Unavailable
from tests.simulation.documents import BAIT, TOO_HIGH, VOTERS
from tests.simulation.migrations import revised

PATIENCE_SECONDS = 20


class People:
    def __init__(self, world, steady):
        self._world, self._random, self._referee, self._steady = world, world.random, world.referee, steady
        self.client = LocalClient(world.storage(world.clients))
        self.meddling = []

    async def start(self, workflow, key):
        """Through a cell, which may die in the middle, or straight on the store."""
        await self._dawdle(8)
        while True:
            host = self._random.choice([*self._world.hosts.values(), None])
            process, client = self._world.clients, self.client
            if host is not None and host.cell is not None:
                process, client = host.process, LocalClient(host.cell.storage, host.cell)
            call = process.spawn(_start(client, workflow, key))
            if (await asyncio.wait([call], timeout=PATIENCE_SECONDS / 4))[0] and (run := call.result()):
                if not self._steady and self._random.random() < 0.4:
                    self.meddling.append(self._world.clients.spawn(self._meddle(run.id, key)))
                if (chance := random.Random(f"migrations {self._world.seed} {key}")).random() < 0.4:
                    self.meddling.append(self._world.clients.spawn(self._migrate(run.id, workflow, chance)))
                return run.id
            await self._dawdle(1)

    def see(self, step, body):
        """Someone attends to each wait and each incident that a journal shows."""
        spawn, random = self._world.clients.spawn, self._random
        if body.kind is Kind.HELD:
            for _ in range(1 if self._steady else random.randint(1, 2)):
                spawn(self._until_answered(step, body, Kind.OPERATOR, self._resolve))
        elif body.detail["for"] == Kind.VOTE:
            for voter in VOTERS:
                spawn(self._until_answered(step, body, Kind.VOTE, self._vote, voter))
        elif body.detail["for"] == "link":
            for _ in range(random.randint(1, 2)):
                spawn(self._until_answered(step, body, Kind.MESSAGE, self._signal))
        else:
            spawn(self._send(body))

    async def _dawdle(self, most):
        await asyncio.sleep(self._world.weather.spread(0.01, most))

    async def _until_answered(self, step, body, kind, answer, *more):
        await self._dawdle(12)
        while step.awaits is body:
            if await _try(answer(step, path_text(body.path), *more)):
                self._referee.acknowledged[body.run, body.path, kind] += 1
                return
            await asyncio.sleep(1)

    async def _vote(self, step, node, voter):
        rejects = not self._steady and self._random.random() < 0.1
        person = self._world.voters[voter] if voter == VOTERS[0] else voter
        try:
            await (self.client.reject if rejects else self.client.approve)(step.run, person, node=node)
        except Unproven:  # The wait may have begun again since the ballot was signed.
            return False
        return True

    async def _signal(self, step, node):
        await self.client.signal(step.run, {"bait": BAIT}, node=node)
        return True

    async def _resolve(self, step, node):
        if not self._steady:
            action = self._random.choice(("retry", "retry", "supply", "skip", "cancel_branch", "fail"))
        else:
            hopeful = step.fault in ("lost", "uncertain", "crashed") or step.path[-1][0] == "compensate"
            action = "retry" if hopeful else "fail"
        await self.client.resolve(
            step.run, action, node=node, output="supplied" if action == "supply" else None
        )
        return True

    async def _send(self, body):
        await self._dawdle(12)
        node, name = body.path[-1][0], f"{body.run}-{body.seq}"
        large = int(re.sub(r"\D", "", node)) % 8 == 0
        message = {"for": node if self._steady else "anyone", "filler": "x" * (SPILL_SIZE + 1) * large}
        decoys = {f"{name}-{TOO_HIGH}": TOO_HIGH} if body.seq % 3 == 0 else {}
        for id, level in {**decoys, name: None}.items():
            while await _try(self.client.send("desk", message, id=id, clearance=level)) is None:
                await self._dawdle(1)
            self._referee.sent.append(id)

    async def _migrate(self, run, workflow, chance):
        for _ in range(3):
            await asyncio.sleep(chance.uniform(0, 2) ** 3)
            edited = revised(workflow, self._world.author, chance, chance.randint(1, 3))
            if (moved := await _try(self.client.migrate(run, edited))) and moved.outcome == "migrated":
                self._referee.acknowledged[run, (), Kind.MIGRATE] += 1
                workflow = chance.choice((workflow, edited))

    async def _meddle(self, run, key):
        await self._dawdle(10)
        match self._random.choice(("cancel", "pause", "set")):
            case "cancel":
                await _try(self._cancel_by(key))
            case "set":
                await _try(self.client.set_variable(run, "outside", 1))
            case "pause":
                await _try(self.client.pause(run))
                await self._dawdle(10)
                await _try(self.client.resume(run))
                await self._world.settled.wait()  # A pause that failed may still land, until then.
                await self.client.resume(run)

    async def _cancel_by(self, key):
        await self.client.apply(await self.client.select("cancel", {"key": key}))


async def _start(client, workflow, key):
    return await _try(client.start(workflow, {"bait": BAIT}, key=key, label=key))


async def _try(call):
    """None if it was refused, or if nobody knows."""
    with suppress(Unavailable, Conflict, NotFound, TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await call
    return None
