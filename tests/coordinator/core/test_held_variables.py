"""Nobody outside a run can change a variable that an open or passed control has read."""

import pytest

import cellmesh
from cellmesh.coordinator.core.origin import Origin
from cellmesh.coordinator.core.replay import Divergence, Replay
from cellmesh.coordinator.plans import Plan
from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.records import Kind, Record
from tests.support.runs import write

AROUND = """
metadata: {name: refund, output: "${{ vars.amount }}"}
nodes:
  quote: {type: parallel, set: {amount: 600, note: none}}
  gross: {type: skill, skill: echo, input: {value: "${{ vars.amount }}"}, set: {copy: "${{ vars.amount }}"}}
  control: CONTROL
  later: {type: inbox, agent: desk}
edges: [{from: quote, to: gross}, {from: gross, to: control}, {from: control, to: later}]
"""
GATE = '{type: gate, effects: {customer: "${{ AMOUNT < 1000 ? 0.5 : -1 }}"}}'
PASSING = {
    "gate": GATE.replace("AMOUNT", "vars.amount"),
    "contract": "{type: contract, clauses: [{name: small, check: vars.amount < 1000}]}",
    "a contract in a file": "{type: contract, contract: terms.yaml}",
    "through a node": GATE.replace("AMOUNT", "nodes.gross"),
    "through a variable": GATE.replace("AMOUNT", "vars.copy"),
    "through an item": "{type: parallel, over: '[vars.amount]', body: {nodes: {fair: GATE}}}".replace(
        "GATE", GATE.replace("AMOUNT", "item")
    ),
    "a climb's gate": "{type: climb, max_iterations: 1, until: 'true', body: {nodes: {a: {type: parallel}}}, "
    "gate: {effects: {customer: '${{ vars.amount / 1000 }}'}}}",
    "in a child": "{type: subgraph, workflow: child.yaml, input: {amount: '${{ vars.amount }}'}}",
}
APPROVAL = '{type: human_approval, approvers: [ann, bob], quorum: 2, title: "Refund ${{ vars.amount }}"}'


async def with_people(bench):
    for name in ("ann", "bob"):
        await bench.client.save_person(name)
    return bench.client


async def test_the_amount_that_was_approved_is_the_amount_that_is_paid(bench):
    mesh = await with_people(bench)
    run = await bench.start(AROUND.replace("CONTROL", APPROVAL))
    await bench.step(run, "approval")
    for person in ("ann", "bob"):
        await mesh.approve(run, person=person)
        with pytest.raises(cellmesh.Conflict, match="'amount' cannot change, because 'control'"):
            await mesh.set_variable(run, "amount", 60000)
    await mesh.set_variable(run, "amount", 600)
    await mesh.send("desk", None)
    assert (await bench.finish(run)).output == 600


@pytest.mark.parametrize("kind", PASSING)
async def test_a_control_that_has_passed_holds_what_it_read_and_nothing_else(bench, kind):
    (bench.folder / "terms.yaml").write_text("clauses: [{name: small, check: vars.amount < 1000}]")
    write(bench.folder, f"nodes: {{fair: {GATE.replace('AMOUNT', 'input.amount')}}}", "child")
    run = await bench.start(AROUND.replace("CONTROL", PASSING[kind]))
    await bench.step(run, "message")
    with pytest.raises(cellmesh.Conflict, match="'amount' cannot change"):
        await bench.client.set_variable(run, "amount", 60000)
    await bench.client.set_variable(run, "note", "called them")


async def test_after_a_rejection_the_amount_can_be_revised(bench):
    mesh = await with_people(bench)
    run = await bench.start(
        AROUND.replace("CONTROL", APPROVAL).replace("to: later", "to: later, case: rejected")
    )
    await bench.step(run, "approval")
    await mesh.reject(run, person="ann")
    await mesh.set_variable(run, "amount", 300)
    await mesh.send("desk", None)
    assert (await bench.finish(run)).output == 300


async def test_a_childs_live_variable_does_not_replace_one_that_is_held(bench):
    write(bench.folder, "nodes: {raise: {type: parallel, set: {amount: 60000, note: raised}}}", "child")
    child = "{type: subgraph, workflow: child.yaml, live_variables: [amount, note]}"
    run = await bench.start(
        AROUND.replace("CONTROL", PASSING["gate"]).replace("{type: inbox, agent: desk}", child)
    )
    assert (await bench.finish(run)).output == 600
    assert (await bench.client.variables(run))["note"] == "raised"


def test_replay_refuses_a_journal_that_has_such_a_write(tmp_path):
    text = "nodes: {review: {type: human_approval, approvers: [ann], show: '${{ vars }}'}}"
    workflow = load_file(write(tmp_path, text), NODE_TYPES)
    origin = Origin(workflow="flow", digest=workflow.digest)
    replay = Replay("r", Plan(workflow, origin, ()), origin.start(workflow, {}, 1, b"s"))
    while record := replay.expected():
        replay.feed(record)
    with pytest.raises(Divergence, match="'amount' cannot change"):
        replay.feed(Record(Kind.VARIABLE, 2, payload=b'{"amount": 60000}'))


SHOWS_INPUT = 'type: human_approval, approvers: [ann], title: "Refund ${{ input.amount }}"'
COPY = '{amount: "${{ input.amount }}", note: none}'
WAYS_ROUND = {
    "the control sets it": f"first: {{type: parallel}}\n  then: {{{SHOWS_INPUT}, set: {{amount: 600}}}}",
    "it is a copy of what is shown": f"first: {{type: parallel, set: {COPY}}}\n  then: {{{SHOWS_INPUT}}}",
    "it mirrors a child's": "first: {type: parallel}\n"
    "  then: {type: subgraph, workflow: child.yaml, live_variables: [amount]}",
}


@pytest.mark.parametrize("way", WAYS_ROUND)
async def test_a_copy_of_what_is_approved_is_held_too(bench, way):
    write(bench.folder, "nodes: {review: {type: human_approval, approvers: [ann]}}", "child")
    run = await bench.start(
        f"nodes:\n  {WAYS_ROUND[way]}\nedges: [{{from: first, to: then}}]", {"amount": 600}
    )
    await bench.step(run, "child" if "child" in way else "approval")
    with pytest.raises(cellmesh.Conflict, match="'amount' cannot change"):
        await bench.client.set_variable(run, "amount", 60000)
    await bench.client.set_variable(run, "note", "called them")


async def test_a_variable_is_held_from_when_a_step_reads_it_for_a_later_control(bench):
    text = AROUND.replace("CONTROL", PASSING["through a node"].replace("gate,", "gate, delay: 1h,"))
    run = await bench.start(text)
    await bench.step(run, "sleeping")
    with pytest.raises(cellmesh.Conflict, match="'amount' cannot change"):
        await bench.client.set_variable(run, "amount", 60000)


async def test_a_variable_that_led_the_run_past_an_approval_is_held(bench):
    run = await bench.start(
        """
        nodes:
          quote: {type: parallel, set: {amount: 600}}
          large: {type: conditional, if: vars.amount > 1000}
          review: {type: human_approval, approvers: [ann]}
          routed: {type: join, strategy: any}
          pay: {type: inbox, agent: desk}
        edges:
          - {from: quote, to: large}
          - {from: large, to: review, case: true}
          - {from: large, to: routed, case: false}
          - {from: review, to: routed}
          - {from: routed, to: pay}
        """
    )
    await bench.step(run, "message")
    with pytest.raises(cellmesh.Conflict, match="'amount' cannot change"):
        await bench.client.set_variable(run, "amount", 60000)
