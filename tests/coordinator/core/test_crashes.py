import json
from functools import partial
from itertools import pairwise, permutations

import pytest

import cellmesh
from tests.support.crashes import timelines
from tests.support.runs import opened, write

BRANCHING = """
metadata: {name: flow, output: "${{ [nodes.end, vars.first] }}"}
nodes:
  first: {type: skill, skill: note, input: {value: 1.0}, set: {first: "${{ output }}"}}
  large: {type: conditional, if: nodes.first > 0}
  never: {type: skill, skill: note, input: {value: never}}
  fair: {type: gate, effects: {us: 0.5}}
  each:
    type: parallel
    over: "[1, 2, 3]"
    max_concurrency: 2
    body:
      nodes:
        twice: {type: skill, skill: note, input: {value: "${{ item * 2 }}"}}
  late: {type: skill, skill: note, delay: 10ms, input: {value: 12345678901234567890123}}
  met: {type: join}
  end: {type: skill, skill: note, input: {value: "${{ nodes.met }}"}}
edges:
  - {from: first, to: large}
  - {from: large, to: never, case: false}
  - {from: large, to: fair, case: true}
  - {from: fair, to: each}
  - {from: first, to: late}
  - {from: never, to: met}
  - {from: each, to: met}
  - {from: late, to: met}
  - {from: met, to: end}
"""


def test_a_crash_at_any_commit_boundary_ends_in_the_same_output(tmp_path):
    told = timelines(write(tmp_path, BRANCHING), "each")
    assert sum(timeline.deaths for timeline in told) >= 10
    expected = [{"each": [{"twice": 2}, {"twice": 4}, {"twice": 6}], "late": 12345678901234567890123}, 1.0]
    for timeline in told:
        assert (timeline.status, repr(timeline.output)) == ("completed", repr(expected))
        assert "never" not in [value for _, _, value in timeline.effects]
        timeline.check_nothing_completed_ran_again()


DECIDING = {
    "contract": (
        "{type: contract, clauses: [{name: positive, check: nodes.before > 0}]}",
        {"satisfied": True, "clauses": [{"name": "positive", "satisfied": True}]},
    ),
    "consensus": (
        '{type: consensus, answers: ["${{ nodes.before }}", 1, 2]}',
        {"answer": 1, "support": 0.666666666667, "dissent": [2]},
    ),
    "climb": (
        """{type: climb, state: 0, max_iterations: 5, every: 5ms, until: state == 2,
            body: {output: "${{ nodes.up }}",
                   nodes: {up: {type: skill, skill: note, input: {value: "${{ state + 1 }}"}}}}}""",
        {"state": 2, "score": None, "iterations": 2, "verdict": None},
    ),
}


@pytest.mark.parametrize("kind", DECIDING)
def test_a_deciding_node_survives_a_crash_at_any_point(tmp_path, kind):
    node, expected = DECIDING[kind]
    text = f"""
        nodes:
          before: {{type: skill, skill: note, input: {{value: 1}}}}
          middle: {node}
          after: {{type: skill, skill: note, input: {{value: "${{{{ nodes.middle }}}}"}}}}
        edges: [{{from: before, to: middle}}, {{from: middle, to: after}}]
    """
    told = timelines(write(tmp_path, text), "each")
    assert len(told) > 4
    for timeline in told:
        assert timeline.output == {"after": expected}
        timeline.check_nothing_completed_ran_again()


class Nesting:
    """Builds graphs that turn a number into a number, and the same function in Python."""

    def __init__(self, folder):
        self.folder, self.files = folder, 0

    def graph(self, kinds, x):
        if not kinds:
            return {"nodes": {"leaf": self.note(f"{x} + 1")}, "output": "${{ nodes.leaf }}"}
        return getattr(self, kinds[0])(kinds[1:], x)

    def note(self, expression):
        return {"type": "skill", "skill": "note", "input": {"value": f"${{{{ {expression} }}}}"}}

    def climb(self, inner, x):
        node = {"type": "climb", "state": f"${{{{ {x} }}}}", "until": "iteration == 2", "max_iterations": 2}
        return {
            "nodes": {"up": node | {"body": self.graph(inner, "state")}},
            "output": "${{ nodes.up.state }}",
        }

    def parallel(self, inner, x):
        node = {"type": "parallel", "over": f"[{x}, {x} * 2]", "body": self.graph(inner, "item")}
        return {"nodes": {"each": node}, "output": "${{ nodes.each[0] + nodes.each[1] * 3 }}"}

    def join(self, inner, x):
        """A race, in which the branch that wins depends on the number, so that passes differ."""
        even, odd = f"even{len(inner)}", f"odd{len(inner)}"
        nodes = {
            "which": {"type": "conditional", "if": f"{x} % 2 == 0"},
            even: {"type": "parallel", "over": f"[{x}]", "body": self.graph(inner, "item")},
            odd: {"type": "parallel", "over": f"[{x} + 1]", "body": self.graph(inner, "item")},
            "loser": self.note("[-1]") | {"delay": "1h"},
            "met": {"type": "join", "strategy": "any", "rest": "cancel"},
        }
        edges = [{"from": "which", "to": even, "case": True}, {"from": "which", "to": odd, "case": False}]
        edges += [{"from": name, "to": "met"} for name in (even, odd, "loser")]
        return {"nodes": nodes, "edges": edges, "output": "${{ nodes.met[0] }}"}

    def subgraph(self, inner, x):
        node = {"type": "subgraph", "workflow": self.file(inner).name, "input": {"x": f"${{{{ {x} }}}}"}}
        return {"nodes": {"child": node}, "output": "${{ nodes.child }}"}

    def file(self, kinds):
        graph = self.graph(kinds, "input.x")
        self.files += 1
        metadata = {"name": f"level{self.files}", "output": graph.pop("output")}
        path = self.folder / f"level{self.files}.json"
        path.write_text(json.dumps({"cellmesh": 1, "metadata": metadata, **graph}))
        return path

    def value(self, kinds, x):
        if not kinds:
            return x + 1
        inner = partial(self.value, kinds[1:])
        return {
            "climb": lambda: inner(inner(x)),
            "parallel": lambda: inner(x) + inner(x * 2) * 3,
            "join": lambda: inner(x + x % 2),
            "subgraph": lambda: inner(x),
        }[kinds[0]]()


KINDS = ("climb", "parallel", "join", "subgraph")


@pytest.mark.parametrize(("outer", "inner"), [*pairwise(KINDS * 2)][:4] + [(kind, kind) for kind in KINDS])
def test_nestings_are_right_on_a_later_pass_through_many_crashes(tmp_path, outer, inner):
    nesting, kinds = Nesting(tmp_path), ("climb", outer, inner)
    (timeline,) = timelines(nesting.file(kinds), "often", {"x": 2})
    assert (timeline.status, timeline.output) == ("completed", nesting.value(kinds, 2))
    assert timeline.deaths > 0
    timeline.check_nothing_completed_ran_again()


async def test_every_nesting_is_right_without_a_crash(tmp_path):
    nesting = Nesting(tmp_path)
    pairs = [("climb", outer, inner) for outer in KINDS for inner in KINDS]
    async with opened(tmp_path, [cellmesh.skill(name="note")(lambda value: value)]) as bench:
        for kinds in [*pairs, *permutations(KINDS)]:
            run = await bench.client.start(nesting.file(kinds), {"x": 2})
            assert (await bench.finish(run.id)).output == nesting.value(kinds, 2), kinds
