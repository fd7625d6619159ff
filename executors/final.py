"""`metadata.finally`: a body that runs once as its run ends. It is no node type, but runs as a step."""

from cellmesh.dsl.model import Graph
from cellmesh.executors.machine import Answer, Executor, Iterate, Iteration, Next, Result, Turn, passed_up


class Final(Executor, frozen=True, kw_only=True):
    body: Graph

    def start(self, turn: Turn) -> Next:
        return Next(None, Iterate(0, numbered=False))

    def iteration(self, turn: Turn, state: None, index: int) -> Iteration:
        return Iteration(self.body, {})

    def resume(self, turn: Turn, state: None, answer: Answer) -> Result:
        return passed_up(answer) if isinstance(answer, Result) else Result()
