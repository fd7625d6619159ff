"""Two admins rerun the seed's first run as soon as it has ended."""

import asyncio
from contextlib import nullcontext

from cellmesh.cell.client.errors import Conflict
from cellmesh.dsl.values import decode
from cellmesh.executors.machine import EffectKind
from cellmesh.journal.records import Kind
from tests.simulation.scenario import Scenario

ALWAYS_AGAIN = {"finally", "compensate", "remind"}
UNKNOWN = {"uncertain", "unusable", "lost", "crashed", "stuck"}


class Reruns(Scenario):
    def __init__(self, world):
        super().__init__(world)
        self._old, self._answers = None, []
        self._cut = set()
        """The node that the rerun is from, and those downstream of it."""
        self._results = {}
        """The arguments of each effect that the rerun is to reuse, by its path through children."""
        self._ruled = set()
        self._unknown = set()
        """The run and path of each step that had an attempt with an unknown outcome."""
        self._keys = {}
        """By path through children, the arguments and effect key that the rerun is to go on with."""

    async def act(self):
        world, referee = self.world, self.mesh.referee
        old = self._old = await world.starts[0]
        await world.until_no(lambda: not referee.has_ended(old) and f"the run {old} has not ended")
        node = None
        if all(body.kind is not Kind.MIGRATE for body in referee.journals[old]):
            document = decode(world.author.loaded[referee.journals[old][0].detail["digest"]].source)[
                "document"
            ]
            node = self.random.choice([None, *document["nodes"]])
            self._note_results(node, document["edges"])
        world.weather.blows += 2
        self._answers = await asyncio.gather(*(self._rerun(node, key) for key in ("one", "other")))

    async def _rerun(self, node, key):
        async def ask(client):
            try:
                return (await client.rerun(self._old, node, key=key)).id
            except Conflict as refusal:
                return refusal

        if isinstance(answer := await self.mesh.people.insist(ask), str):
            self.mesh.people.may_meddle(answer, key)
        return answer

    def _note_results(self, node, edges):
        self._cut = {node}
        while further := {edge["to"] for edge in edges if edge["from"] in self._cut} - self._cut:
            self._cut |= further
        steps = [step for step in self.mesh.referee.steps.values() if self._place(step)[0] == self._old]
        undone = {step.path[-2][0] for step in steps if step.path[-1][0] == "compensate"}
        for step in steps:
            path = self._place(step)[1]
            if step.completed and step.begun and (undone | self._cut | ALWAYS_AGAIN).isdisjoint(dict(path)):
                self._results[path] = step.arguments
        places = [self._place(step)[1] for step in steps]
        for step, path in zip(steps, places, strict=True):
            unknown = step.begun and not step.completed and (step.run, step.path) in self._unknown
            # A child that was relaunched had several keys at one place.
            if unknown and places.count(path) == 1 and (undone | ALWAYS_AGAIN).isdisjoint(dict(path)):
                self._keys[path] = step.arguments, self.mesh.referee.key_of(step.run, step.path)

    def _place(self, step):
        """Its topmost run, and its path from there."""
        run, path = step.run, step.path
        while parent := self.mesh.referee.journals[run][0].detail.get("parent"):
            run, path = parent["run"], (*map(tuple, parent["path"]), *path)
        return run, path

    def _in_rerun(self, step):
        return "rerun" in self.mesh.referee.journals[step.run][0].detail

    def entry(self, body):
        if body.kind is Kind.FAILED and body.cell and body.detail["fault"] in UNKNOWN:
            self._unknown.add((body.run, body.path))
        if body.kind is Kind.OPERATOR and body.outcome == "supply":
            self._unknown.discard((body.run, body.path))
        if body.kind is Kind.OPERATOR and self._in_rerun(body):
            self._ruled.add(self._place(body)[1])
        if body.kind is Kind.COMPLETED and "reused" in (body.detail or ()):
            self.world.counts["reused step"] += 1
            if self._place(body)[1][0][0] in self._cut:
                self.world.fail(f"reruns: {body.path} is reused, although the rerun is from before it")

    def effect(self, step, effect, arguments, context):
        path = self._place(step)[1]
        if self._in_rerun(step) and self._results.get(path) == arguments and path not in self._ruled:
            self.world.fail(f"reruns: {step} ran again, although its old result stands")
        if self._in_rerun(step) and effect.kind is not EffectKind.MODEL:
            self._check_key(step, path, arguments, context.effect_key)
        return nullcontext()

    def _check_key(self, step, path, arguments, key):
        if (owner := self.mesh.referee.steps[key]) is not step:
            self.world.counts["inherited key"] += 1
            differs = owner.begun and owner.arguments != arguments
            if owner.completed or differs or self._place(owner) != (self._old, path):
                self.world.fail(f"reruns: {step} has the effect key of {owner}, which is another request")
        if path in self._keys and self._keys[path] != (arguments, key) and path not in self._ruled:
            self.world.fail(f"reruns: {step} has a new effect key, although it may have taken effect")

    async def check(self):
        made = [run for run, start in self.mesh.referee.tops().items() if "rerun" in start]
        if len(made) != 1 or made != [each for each in self._answers if isinstance(each, str)]:
            self.world.fail(f"reruns: the admins were told {self._answers}, and the reruns are {made}")
        self.world.counts["rerun"] += 1
