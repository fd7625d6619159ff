"""Some cells have the built-in database, which recognises a repeat. The others declare a `default`."""

import asyncio
from collections import Counter
from contextlib import nullcontext

from cellmesh.cell.home.service_folder import FolderId
from cellmesh.journal.records import Kind
from tests.simulation.documents import Facts
from tests.simulation.loop import PROCESS
from tests.simulation.scenario import Scenario

_FOLDER = "cellmesh.cell.home.service_folder.ServiceFolder"


class Databases(Scenario):
    def __init__(self, world):
        super().__init__(world)
        self._built_in = {}
        self._remembered, self._writes, self._answers = set(), Counter(), Counter()

    def replacements(self):
        return {
            "cellmesh.cell.runtime.cell.built_in_offers": self._offers,
            f"{_FOLDER}.identify": lambda folder, create: FolderId("shared", 1),
            f"{_FOLDER}.announce": lambda folder: asyncio.sleep(0),
        }

    async def act(self):
        author, retry = self.world.author, {"attempts": 2, "backoff": "50ms"}
        insert = {
            "type": "service_call",
            "service": "data",
            "op": "execute",
            "sql": "INSERT INTO t SELECT 1",
        }
        insert |= self.random.choice(({}, {"retry": retry}, {"timeout": "300ms"}))
        author.facts["insert"] = Facts()
        each = {"type": "parallel", "over": "[0, 1]", "body": {"nodes": {"insert": insert}}, "retry": retry}
        await self.mesh.people.start(author.plain("inserts", {"each": each}))

    def entry(self, body):
        if body.kind is Kind.OPERATOR:
            self._answers[body.run, body.path] += 1

    def effect(self, step, effect, arguments, context):
        if effect.name == "data" and not (self._built_in[PROCESS.get()] and self._is_repeat(context)):
            self.world.counts["statement"] += 1
            self._writes[place := (step.run, step.path)] += 1
            if self._writes[place] > 1 + self._answers[place]:
                self.world.fail(f"databases: {step} wrote again, and no operator had asked for that")
        return nullcontext()

    def _offers(self, config):
        """A cell may come back with another config."""
        is_built_in = self._built_in.setdefault(PROCESS.get(), self.random.random() < 0.6)
        return {"service:data"} if is_built_in else set()

    def _is_repeat(self, context):
        known = context.effect_key in self._remembered
        self._remembered.add(context.effect_key)
        return known
