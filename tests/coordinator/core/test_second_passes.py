"""What a step keeps when a node around it is tried again."""

import pytest

from cellmesh import Rejected, Transient, Uncertain
from tests.support.runs import PATIENCE
from tests.support.waits import do, site_fixture  # noqa: F401

TWICE = "retry: {attempts: 2, backoff: 1ms}"


def sending(name, value, more=""):
    return f"{{type: skill, skill: do, input: {{name: {name}, value: '${{{{ {value} }}}}'}}, {more}}}"


async def test_a_step_keeps_its_arguments_with_its_effect_key(site):
    site.faults["pay"] = [Uncertain()]
    body = f"{{nodes: {{pay: {sending('pay', 'string(now)')}}}}}"
    run = await site.start(
        f"nodes: {{each: {{type: parallel, over: '[1]', on_failure: hold, body: {body}}}}}"
    )
    await site.reached(run, "held")
    first = site.seen["pay"]
    await site.client.resolve(run, "retry")
    assert (await site.finish(run)).output == {"each": [{"pay": first}]}
    assert site.keys == [site.keys[0]] * 2


@pytest.mark.parametrize("held", ["inner", "outer"])
async def test_a_fan_out_keeps_its_items(site, held):
    site.faults["y"] = [Rejected()]
    hold = {held: "on_failure: hold"}
    run = await site.start(f"""
        nodes:
          list: {do("list", "set: {items: [x, y]}")}
          outer:
            type: parallel
            over: "[1]"
            {hold.get("outer", "")}
            body:
              output: ${{{{ nodes.inner }}}}
              nodes:
                inner:
                  type: parallel
                  over: vars.items
                  max_concurrency: 1
                  {hold.get("inner", "")}
                  body: {{nodes: {{one: {{type: skill, skill: do, input: {{name: "${{{{ item }}}}"}}}}}}}}
        edges: [{{from: list, to: outer}}]
    """)
    await site.reached(run, "held")
    await site.client.set_variable(run, "items", ["z", "y", "x"])
    await site.client.resolve(run, "retry")
    assert (await site.finish(run)).output == {"outer": [[{"one": "x"}, {"one": "y"}]]}
    assert site.calls == ["list", "x", "y", "y"]


async def test_a_completed_step_neither_adds_to_a_variable_again_nor_takes_another_edge(site):
    site.faults["last"] = [Transient()]
    run = await site.run(f"""
        metadata: {{name: flow, output: "${{{{ vars.total }}}}"}}
        nodes:
          zero: {do("zero", "set: {total: 0}")}
          loop:
            type: climb
            max_iterations: 1
            until: "true"
            {TWICE}
            body:
              nodes:
                add: {do("add", "set: {total: '${{ vars.total + 5 }}'}")}
                small: {do("small")}
                large: {do("large")}
                last: {do("last")}
              edges:
                - {{from: add, to: small, when: vars.total <= 5}}
                - {{from: add, to: large, when: vars.total > 5}}
                - {{from: small, to: last}}
        edges: [{{from: zero, to: loop}}]
    """)
    assert (run.output, site.calls) == (5, ["zero", "add", "small", "last", "last"])


def in_doubt_then_retried(tolerate):
    """`pay` is in doubt in the first item. The second fails, and so the fan-out is tried again."""
    one = "{type: skill, skill: do, input: {name: '${{ item }}'}, on_crash: hold}"
    settings = f'over: \'["pay", "other"]\', max_concurrency: 1, tolerate: {tolerate}, {TWICE}'
    return f"nodes: {{each: {{type: parallel, {settings}, body: {{nodes: {{one: {one}}}}}}}}}"


async def test_a_branch_that_an_operator_cancelled_stays_cancelled(site):
    site.faults = {"pay": [Uncertain()], "other": [Transient()]}
    run = await site.start(in_doubt_then_retried(0))
    await site.reached(run, "held")
    await site.client.resolve(run, "cancel_branch")
    assert ((await site.finish(run)).status, site.calls) == ("completed", ["pay", "other", "other"])


async def test_a_step_in_doubt_that_an_operator_failed_is_held_again(site):
    site.faults = {"pay": [Uncertain()], "other": [Transient()]}
    run = await site.start(in_doubt_then_retried(1))
    await site.reached(run, "held")
    await site.client.resolve(run, "fail")
    await site.reached(run, "held", 2)
    assert ((await site.client.get(run)).status, site.calls) == ("held", ["pay", "other"])


PAY = {"output": {"calls": [{"name": "bank_pay", "arguments": {}}]}}


async def agent_run(site, settings, turns, calls):
    text = f"nodes: {{ask: {{type: agent, model: small, prompt: Pay, tools: [bank.pay], {settings}}}}}"
    return await site.start(text, mock={"models": {"small": turns}, "tools": {"bank.pay": calls}})


@pytest.mark.parametrize("errors", [["uncertain"] * 2, ["transient"] * 2, ["uncertain", "rejected"]])
async def test_a_model_is_not_told_of_a_call_that_it_would_repeat_under_another_key(site, errors):
    calls = [*({"error": error} for error in errors), {"output": "paid"}]
    run = await agent_run(site, TWICE, [PAY, PAY, {"output": "Paid"}], calls)
    assert (await site.client.wait(run, PATIENCE)).status == "failed"
    assert (await site.nodes(run, "intent"))[-2:] == ["ask[2]/tool"] * 2


async def test_a_call_whose_rejection_the_model_has_heard_is_not_made_again(site):
    turns = [PAY, PAY, {"error": "rejected"}, {"output": "Paid"}]
    run = await agent_run(site, "on_failure: hold", turns, [{"error": "rejected"}, {"output": "paid"}])
    await site.reached(run, "held")
    await site.client.resolve(run, "retry")
    assert (await site.client.wait(run, PATIENCE)).status == "completed"
    paid = [node for node in await site.nodes(run, "completed") if node.endswith("tool")]
    assert paid == ["ask[0]/tool", "ask[4]/tool"]
