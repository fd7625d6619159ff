"""More runs start than `metadata.concurrency` lets in. The seed's child workflows have a limit too."""

from collections import defaultdict

from cellmesh.journal.records import Kind
from tests.simulation.scenario import Scenario


class UnderWay:
    """The runs of each queue, from their first step on a cell to their seal."""

    def __init__(self, mesh):
        self._journals, self._runs = mesh.referee.journals, defaultdict(set)

    def after(self, body, queue):
        """A run that is cancelled while it waits takes no slot, not even for its `finally`."""
        runs, is_placed = self._runs[queue], body.kind is Kind.EXECUTING and body.cell
        if body.kind is Kind.SEAL:
            runs.discard(body.run)
        elif is_placed and all(each.kind != Kind.CANCEL for each in self._journals[body.run]):
            runs.add(body.run)
        return sorted(runs)


class Concurrency(Scenario):
    def __init__(self, world):
        super().__init__(world)
        self._under_way = UnderWay(self.mesh)

    async def act(self):
        random, limit = self.random, self.random.choice((1, 1, 2))
        keyed = {"key": "input.account"} if random.random() < 0.5 else {}
        queued = self.world.author.skills("queued", 1, concurrency={"limit": limit, **keyed})
        for _ in range(limit + 2):
            self.world.act(self.mesh.people.start(queued, random.choice("aaab")))

    def entry(self, body):
        start = self.mesh.referee.journals[body.run][0].detail
        if limit := self.world.author.facts[start["workflow"]].limit:
            self.world.counts["limited run"] += body.kind is Kind.SEAL
            account = "key" in limit and self.mesh.referee.labels[body.run].correlation
            runs = self._under_way.after(body, (start["workflow"], account))
            if len(runs) > limit["limit"]:
                self.world.fail(f"concurrency: {runs} are under way at once, past {limit}")
