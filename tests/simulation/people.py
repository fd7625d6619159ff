"""Callers, voters, senders and operators. They use the real client, and ask again when unsure."""

import asyncio
import re
from contextlib import suppress
from itertools import count

from cellmesh.cell.client.errors import Conflict, Misplaced, NotFound, Unproven
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.journal.chain import SPILL_SIZE
from cellmesh.journal.records import Kind, path_text
from cellmesh.journal.store.contract import Unavailable
from tests.simulation.documents import BAIT, TOO_HIGH, VOTERS
from tests.simulation.migrations import revised
from tests.simulation.network import STORE_SECONDS

PATIENCE_SECONDS = 20


class People:
    def __init__(self, mesh):
        self._mesh, self._world, self._referee = mesh, mesh.world, mesh.referee
        self._random, self._steady = mesh.world.random, "steady" in mesh.world.features
        self.client = LocalClient(mesh.storage)
        self.started = []
        self._keys = count()

    async def call(self, request, tenant=DEFAULT_TENANT):
        """Through a cell, which may die in the middle, or straight on the store. None if nobody knows."""
        host = self._random.choice([*self._mesh.hosts.values(), None])
        process, storage, cell = self._mesh.clients, self._mesh.storage, None
        if host is not None and host.cell is not None:
            process, storage, cell = host.process, host.cell.storage, host.cell

        async def ask():
            return await attempt(request(LocalClient(storage, cell, tenant)))

        call = process.spawn(ask())
        return call.result() if (await asyncio.wait([call], timeout=PATIENCE_SECONDS / 4))[0] else None

    async def insist(self, request):
        while (answer := await self.call(request)) is None:
            await self.dawdle(1)
        return answer

    async def start(self, workflow, account="anyone"):
        world, key, given = self._world, f"start-{next(self._keys)}", {"bait": BAIT, "account": account}
        await self.dawdle(2)
        run = await self.insist(
            lambda client: client.start(workflow, given, key=key, label=key, correlation=account)
        )
        self.started.append(run.id)
        self.may_meddle(run.id, key)
        if "migrations" in world.features:
            world.act(self._migrate(run.id, workflow))
        return run.id

    def may_meddle(self, run, key):
        if "meddling" in self._world.features and not self._steady:
            self._world.act(self._meddle(run, key))

    async def ending(self, run):
        ended = await self._mesh.storage.ending(run)
        return self._referee.journals[run][-1].outcome == "completed", ended.output

    def see(self, step, body):
        """Someone attends to each wait and each incident that a journal shows."""
        spawn, random = self._mesh.clients.spawn, self._random
        if body.kind is Kind.HELD:
            for _ in range(1 if self._steady else random.randint(1, 2)):
                spawn(self._until_answered(step, body, Kind.OPERATOR, self._resolve))
        elif body.detail["for"] == Kind.VOTE:
            for voter in random.sample(VOTERS, random.choice((2, 2, 3))):
                spawn(self._until_answered(step, body, Kind.VOTE, self._vote, voter))
        elif body.detail["for"] == "link":
            for _ in range(random.randint(1, 2)):
                spawn(self._until_answered(step, body, Kind.MESSAGE, self._signal))
        elif body.detail["for"] != "child":
            spawn(self._send(body))

    async def dawdle(self, most):
        await asyncio.sleep(self._world.weather.spread(0.01, most * self._world.weather.pace))

    async def _until_answered(self, step, body, kind, answer, *more):
        await self.dawdle(12)
        while step.awaits is body:
            if await attempt(answer(step, path_text(body.path), *more)):
                self._referee.acknowledged[body.run, body.path, kind] += 1
                return
            await asyncio.sleep(1)

    async def _vote(self, step, node, voter):
        rejects = not self._steady and self._random.random() < 0.1
        person = self._mesh.voters[voter] if voter == VOTERS[0] else voter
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
            action = "retry" if hopeful or step.silent else "fail"
        await self.client.resolve(
            step.run, action, node=node, output="supplied" if action == "supply" else None
        )
        return True

    async def _send(self, body):
        await self.dawdle(12)
        node, name = body.path[-1][0], f"{body.run}-{body.seq}"
        large = int(re.sub(r"\D", "", node)) % 8 == 0
        message = {"for": node if self._steady else "anyone", "filler": "x" * (SPILL_SIZE + 1) * large}
        decoys = {f"{name}-{TOO_HIGH}": TOO_HIGH} if body.seq % 3 == 0 else {}
        for id, level in {**decoys, name: None}.items():
            while await attempt(self.client.send("desk", message, id=id, clearance=level)) is None:
                await self.dawdle(1)
            self._referee.sent.append(id)

    async def _migrate(self, run, workflow):
        chance = self._random
        for _ in range(chance.randint(1, 3)):
            await self.dawdle(8)
            if self._referee.has_ended(run):
                return
            edited = revised(workflow, self._world.author, chance, chance.randint(1, 3))
            if (moved := await attempt(self.client.migrate(run, edited))) and moved.outcome == "migrated":
                self._referee.acknowledged[run, (), Kind.MIGRATE] += 1
                workflow = chance.choice((workflow, edited))

    async def _meddle(self, run, key):
        await self.dawdle(10)
        match self._random.choice(("cancel", "pause", "set")):
            case "cancel":
                await attempt(self._cancel_by(key))
            case "set":
                await attempt(self.client.set_variable(run, "outside", 1))
            case "pause":
                unsure = await attempt(self.client.pause(run)) is None and not self._referee.has_ended(run)
                await self.dawdle(10)
                unsure |= await attempt(self.client.resume(run)) is None
                if unsure:  # A pause that failed may still land, and a resume may not have.
                    await self._world.weather.calm.wait()
                    self._world.weather.catch_up()
                    await asyncio.sleep(STORE_SECONDS)
                    await self.client.resume(run)

    async def _cancel_by(self, key):
        await self.client.apply(await self.client.select("cancel", {"key": key}))


async def attempt(call):
    """None if it was refused, or if nobody knows."""
    with suppress(Unavailable, Conflict, Misplaced, NotFound, TimeoutError):
        async with asyncio.timeout(PATIENCE_SECONDS):
            return await call
    return None
