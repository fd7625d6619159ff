"""A home that the release of format 1 wrote opens whole, and its runs keep their rules."""

import json
from pathlib import Path

from cellmesh.dsl.data import read_data
from tests.support.released import run_released
from tests.support.runs import opened, write
from tests.support.skills import COMMON

OLD_RULES = """
metadata:
  name: old_rules
  output: {gross: "${{ input.net + input.net * 20 / 100 }}", text: "${{ 2 * 1.5 }} EUR"}
nodes:
  when: {type: contract, schema: {format: date-time}, value: "${{ input.when }}"}
  price: {type: contract, schema: {multipleOf: 0.01}, value: "${{ input.price }}"}
  works: {type: skill, skill: echo}
  breaks: {type: skill, skill: fail}
  alert: {type: skill, skill: echo}
  note: {type: skill, skill: echo}
edges:
  - {from: works, to: alert, case: error}
  - {from: breaks, to: alert, case: error}
  - {from: price, to: note, case: breached}
"""
CHILD = """
metadata: {name: child, output: "${{ nodes.hear / 2 }}"}
nodes:
  hear: {type: inbox, agent: child}
"""
WAITING = """
metadata:
  name: waiting
  output: "${{ [vars.amount, nodes.loop.state, nodes.each, nodes.child, nodes.held, nodes.after] }}"
nodes:
  quote: {type: skill, skill: echo, set: {amount: 600}, compensate: {type: skill, skill: echo}}
  review: {type: human_approval, approvers: [ann, bob], quorum: 2, title: "Refund ${{ vars.amount }}"}
  loop:
    type: climb
    state: 0
    max_iterations: 5
    until: state > 0
    body: {output: "${{ nodes.hear / 2 }}", nodes: {hear: {type: inbox, agent: loop}}}
  each:
    type: parallel
    over: [1, 2]
    tolerate: 1
    body:
      output: ${{ nodes.hear }}
      nodes:
        first: {type: skill, skill: echo, input: {value: "${{ 1 / (item - 1) }}"}}
        hear: {type: inbox, agent: each}
      edges: [{from: first, to: hear}]
  child: {type: subgraph, workflow: child.yaml}
  held: {type: skill, skill: fail, on_failure: hold}
  after: {type: subgraph, workflow: child.yaml}
edges:
  - {from: quote, to: review}
  - {from: child, to: after}
"""


async def test_finished_archived_and_waiting_runs_go_on_and_verify(tmp_path):
    for name, text in (("old_rules", OLD_RULES), ("child", CHILD), ("waiting", WAITING)):
        # As JSON, since the release's YAML library is not installed.
        data = read_data(write(tmp_path, text, name))
        (tmp_path / f"{name}.yaml").write_text(json.dumps(data))
    runs = json.loads(run_released(1, tmp_path, Path(__file__).with_name("make_format_1.py")))
    assert list((tmp_path / "home/blobs").rglob(f"*{runs['archived']}*"))

    async with opened(tmp_path, COMMON) as bench:
        mesh, waiting = bench.client, runs["waiting"]
        for name in ("archived", "finished"):
            ended = await bench.finish(runs[name])
            assert (ended.status, ended.output) == ("completed", {"gross": 238, "text": "3.0 EUR"})

        await mesh.resume(waiting)
        await mesh.approve(waiting, "bob", node="review")
        await mesh.resolve(waiting, "supply", node="held", output="supplied")
        for agent, message in (("loop", 7), ("each", "heard"), ("child", 9), ("child", 11)):
            await mesh.send(agent, message)
        assert (await bench.finish(waiting)).output == [700, 3, [None, "heard"], 4, "supplied", 5]

        given = {"net": 199, "price": 19.99, "when": "tomorrow"}
        new = await bench.finish((await mesh.start("old_rules", given)).id)
        assert (new.status, new.error) == ("refused", "when: the contract is breached: schema")
