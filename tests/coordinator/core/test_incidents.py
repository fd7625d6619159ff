import asyncio

import pytest

from cellmesh import Conflict, Invalid, Rejected, Transient, Uncertain
from tests.support.runs import until, write
from tests.support.waits import do, site_fixture  # noqa: F401


def paying(settings):
    return f"""
    nodes:
      pay: {do("pay", settings)}
      mail:
        type: skill
        skill: do
        input: {{name: mail, value: "${{{{ nodes.?pay.orValue('nothing') }}}}"}}
      other: {do("other")}
    edges: [{{from: pay, to: mail}}]
    """


async def held(site, text, input=None):
    run = await site.start(text, input)
    await site.reached(run, "held")
    return run


@pytest.mark.parametrize("cell", ["running", "stopped"])
@pytest.mark.parametrize(
    ("action", "status", "output"),
    [
        ("retry", "completed", {"mail": "pay", "other": "other"}),
        ("supply", "completed", {"mail": "by hand", "other": "other"}),
        ("skip", "completed", {"mail": "nothing", "other": "other"}),
        ("cancel_branch", "completed", {"other": "other"}),
        ("fail", "failed", None),
    ],
)
async def test_each_action_on_a_held_failure(site, cell, action, status, output):
    site.faults["pay"] = [Rejected("card declined")]
    run = await held(site, paying("on_failure: hold"))
    await site.parked(run)
    view = await site.client.get(run)
    assert (view.status, [(step.node, step.why) for step in view.steps]) == (
        "held",
        [("pay", "card declined")],
    )
    if cell == "stopped":
        await site.down()
    await site.client.resolve(
        run, action, output="by hand" if action == "supply" else None, operator="on-call"
    )
    with pytest.raises(Conflict):
        await site.client.resolve(run, "retry")
    if cell == "stopped":
        await site.up()
    ended = await site.finish(run)
    assert (ended.status, ended.output) == (status, output)
    (entry,) = await site.entries(run, "operator")
    assert (entry.outcome, entry.detail["by"]) == (action, "on-call")


async def test_a_step_is_held_after_its_retries_and_retry_gives_it_as_many_again(site):
    site.faults["pay"] = [Transient()] * 3
    run = await held(site, paying("on_failure: hold, retry: {attempts: 2, backoff: 1ms}"))
    assert site.calls.count("pay") == 2
    await site.client.resolve(run, "retry")
    assert (await site.finish(run)).status == "completed"
    assert len({key for name, key in zip(site.calls, site.keys, strict=True) if name == "pay"}) == 1
    assert site.calls.count("pay") == 4


@pytest.mark.parametrize(("fault", "calls"), [(Transient, 2), (OSError, 2), (Uncertain, 2), (Rejected, 1)])
async def test_the_class_of_an_error_decides_whether_it_is_retried(site, fault, calls):
    site.faults["pay"] = [fault()]
    await site.run(paying("retry: {attempts: 3, backoff: 1ms}"))
    assert site.calls.count("pay") == calls


async def test_under_on_crash_hold_an_uncertain_step_is_held_and_not_retried(site):
    site.faults["pay"] = [Transient(), Uncertain("no answer")]
    run = await held(site, paying("on_crash: hold, retry: {attempts: 5, backoff: 1ms}"))
    await site.client.resolve(run, "supply", output="found in the bank's log")
    assert (await site.finish(run)).output["mail"] == "found in the bank's log"
    assert site.calls.count("pay") == 2


async def test_under_on_crash_hold_a_step_whose_cell_went_away_is_held_and_not_run_again(site):
    run = await site.start(
        "nodes: {pay: {type: skill, skill: do, input: {name: pay, hang: true}, on_crash: hold}}"
    )
    await until(lambda: site.calls)
    await site.restart()
    await site.reached(run, "held")
    await site.restart()
    await site.client.resolve(run, "skip")
    assert ((await site.finish(run)).status, site.calls) == ("completed", ["pay"])


GUARDS = {
    "gate": 'type: gate, effects: {customer: "${{ input.missing }}"}',
    "contract": "type: contract, clauses: [{name: small, check: input.missing < 5}]",
    "approval": "type: human_approval, approvers: [clerk], timeout: 1ms",
}


@pytest.mark.parametrize("guard", GUARDS)
async def test_no_action_is_a_way_around_a_gate_a_contract_or_an_approval(site, guard):
    run = await held(
        site,
        f"""
        nodes:
          guard: {{{GUARDS[guard]}, on_failure: hold}}
          other: {do("other")}
          meet: {{type: join, strategy: all}}
          pay: {do("pay")}
        edges: [{{from: guard, to: meet}}, {{from: other, to: meet}}, {{from: meet, to: pay}}]
        """,
    )
    assert (await site.step(run, "held")).actions == ("retry", "cancel_branch", "fail")
    for action in ("supply", "skip"):
        with pytest.raises(Conflict, match="takes one of: retry, cancel_branch, fail"):
            await site.client.resolve(run, action)
    await site.client.resolve(run, "retry")
    await site.reached(run, "held", 2)
    await site.client.resolve(run, "cancel_branch")
    await site.finish(run)
    assert site.calls == ["other"]


async def test_a_refusal_is_never_an_incident(site):
    ended = await site.run("nodes: {guard: {type: gate, effects: {customer: -1}, on_failure: hold}}")
    assert ended.status == "refused"


async def test_fail_takes_the_error_edge(site):
    site.faults["pay"] = [Rejected()]
    nodes = f"nodes: {{pay: {do('pay', 'on_failure: hold')}, rescue: {do('rescue')}}}"
    run = await held(site, nodes + "\nedges: [{from: pay, to: rescue, case: error}]")
    await site.client.resolve(run, "fail")
    assert (await site.finish(run)).output == {"rescue": "rescue"}


async def test_one_of_several_incidents_is_named_by_its_path(site):
    site.faults["pay"] = [Rejected()] * 2
    body = f"{{nodes: {{pay: {do('pay', 'on_failure: hold')}}}}}"
    run = await site.start(f'nodes: {{each: {{type: parallel, over: "[1, 2]", body: {body}}}}}')
    await site.reached(run, "held", 2)
    with pytest.raises(Invalid, match=r"each\[0\]/pay"):
        await site.client.resolve(run, "retry")
    await site.client.resolve(run, "supply", node="each[1]/pay", output=7)
    await site.client.resolve(run, "retry", node="pay")
    assert (await site.finish(run)).output == {"each": [{"pay": "pay"}, {"pay": 7}]}


async def test_retrying_a_held_fan_out_does_not_repeat_its_completed_items(site):
    site.faults["b"] = [Rejected()]
    run = await held(
        site,
        """
        nodes:
          each:
            type: parallel
            over: "['a', 'b', 'c']"
            max_concurrency: 1
            on_failure: hold
            body: {nodes: {work: {type: skill, skill: do, input: {name: "${{ item }}"}}}}
        """,
    )
    await site.restart()
    await site.client.resolve(run, "retry")
    assert ((await site.finish(run)).status, site.calls) == ("completed", ["a", "b", "b", "c"])


async def test_retrying_a_held_subgraph_starts_a_new_child(site):
    site.faults["work"] = [Rejected()]
    write(site.folder, f"nodes: {{work: {do('work')}}}", "child")
    run = await held(site, "nodes: {call: {type: subgraph, workflow: child.yaml, on_failure: hold}}")
    await site.client.resolve(run, "retry")
    assert (await site.finish(run)).output == {"call": {"work": "work"}}
    assert await site.child(run) != await site.child(run, 2)


async def test_of_two_operators_at_once_one_is_heard(site):
    site.faults["pay"] = [Rejected()]
    run = await held(site, paying("on_failure: hold"))
    actions = ["skip", "fail"]
    told = await asyncio.gather(*(site.client.resolve(run, each) for each in actions), return_exceptions=True)
    await site.finish(run)
    heard = [action for action, error in zip(actions, told, strict=True) if not isinstance(error, Conflict)]
    assert [entry.outcome for entry in await site.entries(run, "operator")] == heard


async def test_cancel_closes_an_incident(site):
    site.faults["pay"] = [Rejected()]
    run = await held(site, paying("on_failure: hold"))
    await site.client.cancel(run)
    assert ((await site.finish(run)).status, "mail" in site.calls) == ("cancelled", False)


async def test_a_supplied_message_must_fit_the_form_and_gets_its_defaults(site):
    run = await held(
        site,
        """
        nodes:
          ask:
            type: inbox
            link: true
            timeout: 1ms
            on_failure: hold
            form: {type: object, required: [count], properties: {count: {type: integer}, unit: {default: kg}}}
        """,
    )
    with pytest.raises(Invalid, match=r"ask is still held: .*count"):
        await site.client.resolve(run, "supply", output={"count": "many"})
    await site.client.resolve(run, "supply", output={"count": 2})
    assert (await site.finish(run)).output == {"ask": {"count": 2, "unit": "kg"}}


async def test_a_value_supplied_to_a_switch_does_not_pass_its_case_by(site):
    text = """
    nodes:
      pick: {type: conditional, switch: input.amount, on_failure: hold}
      free: {type: parallel}
      bill: {type: parallel}
    edges: [{from: pick, to: free, case: 0}, {from: pick, to: bill, case: default}]
    """
    run = await held(site, text, {})
    with pytest.raises(Invalid, match=r"pick is still held: .*the same number as the case 0"):
        await site.client.resolve(run, "supply", output="0.00")
    await site.client.resolve(run, "supply", output=0)
    assert list((await site.finish(run)).output) == ["free"]
    run = await held(site, text, {})
    await site.client.resolve(run, "supply", output="3.00")
    assert list((await site.finish(run)).output) == ["bill"]


@pytest.mark.parametrize(("key", "wrong"), [("switch", [[True], {}]), ("if", ["true", 1, None, []])])
async def test_a_conditional_is_supplied_only_what_it_could_give(site, key, wrong):
    text = f"""
    nodes:
      pick: {{type: conditional, {key}: input.missing, on_failure: hold}}
      then: {{type: parallel}}
    edges: [{{from: pick, to: then, case: true}}]
    """
    run = await held(site, text, {})
    for output in wrong:
        with pytest.raises(Invalid, match=f"pick is still held: an? `{key}` gives"):
            await site.client.resolve(run, "supply", output=output)
    await site.client.resolve(run, "supply", output=True)
    assert list((await site.finish(run)).output) == ["then"]
