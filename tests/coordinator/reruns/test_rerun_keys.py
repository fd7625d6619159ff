"""A rerun goes on with a step that may have taken effect under its old effect key, or asks an operator."""

import asyncio
from contextlib import nullcontext

import pytest

from cellmesh import Invalid, Rejected, Uncertain
from tests.coordinator.reruns.test_rerun_repeats import valued
from tests.coordinator.reruns.test_reruns import CALL, again, chain, undone
from tests.support.effects import EVERYONE
from tests.support.runs import write
from tests.support.scripted import asks_for, says, scripted
from tests.support.waits import do, site_fixture  # noqa: F401


def each(items):
    return f"{{type: parallel, over: {items}, body: {{nodes: {{pay: {valued('pay', 'item')}}}}}}}"


async def held(site, run, node=None, **options):
    site.calls.clear()
    new = (await site.client.rerun(run.id, node, **options)).id
    await site.reached(new, "held")
    assert site.calls == []
    return new


async def configured(site, text):
    (config := site.folder / "cell.yaml").write_text(text)
    await site.down()
    await site.up(config=config)


async def test_a_payment_that_timed_out_is_charged_once(site):
    charges = {}

    async def charge(request):
        if (key := request.headers["Idempotency-Key"]) not in charges:
            charges[key] = {"charge": len(charges) + 1}
            await asyncio.Event().wait()
        return charges[key]

    async with scripted(charge, charge) as bank:
        tool = {"url": bank.url, "endpoints": {"charge": {"path": "/charges"}}, "timeout_seconds": 1}
        await configured(site, str({"tools": {"bank": tool | {"allow": EVERYONE}}}))
        old = await site.run(chain(pay="{type: tool, tool: bank.charge, input: {amount: 40}}"))
        new = await again(site, old)
    assert (old.status, new.output, len(charges)) == ("failed", {"pay": {"charge": 1}}, 1)


@pytest.mark.parametrize(
    ("node", "start"), [(None, None), (None, "pay"), (CALL, "pay/pay"), (each([1]), None)]
)
async def test_the_key_lasts_through_reruns_until_the_step_completes(site, node, start):
    write(site.folder, chain(pay=None), "child")
    site.faults["pay"] = [Uncertain(), Rejected()]
    run = await site.run(chain(pay=node))
    run = await again(site, await again(site, run, start), start)
    assert (run.status, site.keys) == ("completed", [site.keys[0]] * 3)
    await again(site, run, "pay")
    assert site.keys[3] != site.keys[0]


@pytest.mark.parametrize(
    ("node", "fault", "keys"), [(None, TimeoutError, 1), (None, Rejected, 2), (undone("pay"), Uncertain, 3)]
)
async def test_only_a_rejected_or_compensated_step_gets_a_new_key(site, node, fault, keys):
    site.faults["pay"] = [fault()]
    await again(site, await site.run(chain(pay=node)))
    assert (site.calls, len(set(site.keys))) == (["pay"], keys)


@pytest.mark.parametrize(
    ("action", "calls"), [("retry", ["pay"]), ("supply", []), ("skip", []), ("fail", [])]
)
async def test_other_arguments_wait_for_an_operator(site, action, calls):
    site.faults["pay"] = [Uncertain()]
    new = await held(site, await site.run(chain(pay=valued("pay", "run.id"))))
    await site.restart()
    await site.client.resolve(new, action, output="paid" if action == "supply" else None)
    ended = await site.finish(new)
    assert (site.calls, len(set(site.keys))) == (calls, 1 + len(calls))
    if action in ("skip", "fail"):
        await held(site, ended)
    else:
        assert ((await again(site, ended)).output, site.calls) == (ended.output, [])


async def test_a_step_that_holds_on_a_crash_waits_and_is_retried_under_its_key(site):
    site.faults["pay"] = [Uncertain()]
    old = await site.start(chain(pay=do("pay", "on_crash: hold")))
    await site.step(old, "held")
    await site.client.resolve(old, "fail")
    new = await held(site, await site.finish(old))
    await site.restart()
    await site.client.resolve(new, "retry")
    assert ((await site.finish(new)).status, site.keys) == ("completed", [site.keys[0]] * 2)


@pytest.mark.parametrize(("value", "keys"), [("run.id", 1), ("nodes.first", 2)])
async def test_a_transient_failure_keeps_its_key_unless_the_step_reads_other_data(site, value, keys):
    site.faults["pay"] = [ConnectionRefusedError()]
    old = await site.run(chain(first="{type: parallel}", pay=valued("pay", "run.id")))
    fixed = write(site.folder, chain(first="{type: parallel}", pay=valued("pay", value)), "fixed")
    assert ((await again(site, old, workflow=fixed)).status, len(set(site.keys))) == ("completed", keys)


@pytest.mark.parametrize("faults", [[], [ConnectionRefusedError()], [Uncertain()]])
async def test_a_document_that_renames_or_moves_a_step_that_has_run_is_refused(site, faults):
    site.faults["pay"] = list(faults)
    old = await site.run(chain(pay=None))
    write(site.folder, chain(pay=None), "child")
    for nodes in {"charge": do("pay")}, {"each": each([1])}, {"pay": CALL}:
        with pytest.raises(Invalid, match=r"the step 'pay' .* give that node the old id"):
            await site.client.rerun(old.id, workflow=write(site.folder, chain(**nodes), "renamed"))
    renamed = write(site.folder, chain(charge=do("pay")), "renamed")
    with pytest.raises(Invalid) if faults else nullcontext():
        await again(site, old, "charge", workflow=renamed)
    assert site.calls == ([] if faults else ["pay"])


async def test_a_document_that_gives_the_id_of_a_step_to_another_call_and_moves_the_step_is_refused(site):
    pay, look = do("pay"), "{type: service_call, service: data, op: query, sql: select 1}"
    old = await site.run(chain(a=pay, b=look))
    for nodes in {"a": look, "b": pay}, {"a": look, "b": look, "c": pay}:
        with pytest.raises(Invalid, match=r"the step 'a' was done"):
            await site.client.rerun(old.id, workflow=write(site.folder, chain(**nodes), "shifted"))
    new = await again(site, old, "a", workflow=write(site.folder, chain(a=look, b=look), "changed"))
    assert (new.status, site.calls) == ("completed", [])


@pytest.mark.parametrize("faults", [[], [ConnectionRefusedError()], [Uncertain()]])
async def test_a_document_that_swaps_two_steps_of_one_skill_is_refused(site, faults):
    site.faults["pay"] = list(faults)
    one, two, three = (valued("pay", str(amount)) for amount in (1, 2, 3))
    old = await site.run(chain(a=one, b=two))
    for nodes in {"a": two, "b": one}, {"b": one, "a": two}, {"b": one, "a": three}, {"a": three, "c": one}:
        with pytest.raises(Invalid, match=r"the step 'a' .* Its node '[bc]'"):
            await site.client.rerun(old.id, workflow=write(site.folder, chain(**nodes), "swapped"))
    new = await again(site, old, workflow=write(site.folder, chain(b=two, a=one), "reordered"))
    assert (new.status, site.calls) == ("completed", ["pay"] * 2 * len(faults))


async def test_two_steps_that_are_swapped_and_respelt_are_not_done_twice(site):
    old = await site.run(chain(a=valued("pay", "1"), b=valued("pay", "2")))
    swapped = chain(b=valued("pay", "1.0"), a=valued("pay", "2.0"))
    await held(site, old, workflow=write(site.folder, swapped, "swapped"))


async def test_a_document_that_swaps_two_children_of_one_workflow_is_refused(site):
    write(site.folder, chain(pay=valued("pay", "input.n")), "child")
    one, two = (f"{{type: subgraph, workflow: child.yaml, input: {{n: {n}}}}}" for n in (1, 2))
    old = await site.run(chain(a=one, b=two))
    with pytest.raises(Invalid, match=r"the step 'a/pay' was done.* Its node 'b'"):
        await site.client.rerun(old.id, workflow=write(site.folder, chain(b=one, a=two), "swapped"))


async def test_steps_that_are_written_alike_are_told_apart_by_their_edges(site):
    write(site.folder, chain(a=do("pay"), b=do("pay")), "child")
    old = await site.run(chain(call=CALL))
    write(site.folder, chain(b=do("pay"), a=do("pay")), "child")
    with pytest.raises(Invalid, match=r"the step 'call/a' was done.* Its node 'call/b'"):
        await site.client.rerun(old.id, workflow=write(site.folder, chain(call=CALL), "swapped"))
    write(site.folder, chain(b=do("pay")), "child")
    new = await again(site, old, workflow=write(site.folder, chain(call=CALL), "shorter"))
    assert (new.status, site.calls) == ("completed", [])


async def test_a_step_with_an_unknown_outcome_may_be_dropped_but_not_replaced_later(site):
    site.faults["pay"] = [Uncertain()]
    old = await site.run(chain(first=None, pay=None))
    new = await again(site, old, workflow=write(site.folder, chain(first=None), "dropped"))
    with pytest.raises(Invalid, match="'pay' may have taken effect"):
        await again(site, new, workflow=write(site.folder, chain(first=None, charge=None), "replaced"))


async def test_an_item_that_has_moved_waits_for_an_operator(site):
    site.faults["pay"] = [Uncertain()]
    old = await site.run(chain(each=each([1])))
    new = await held(site, old, workflow=write(site.folder, chain(each=each([0, 1])), "moved"))
    assert await site.nodes(new, "held") == ["each"]


async def test_a_key_that_a_later_rerun_has_had_is_not_used_again(site):
    site.faults["pay"] = [Uncertain()]
    old = await site.run(chain(pay=None))
    await again(site, old)
    await held(site, old, again=True)


async def test_a_relaunched_child_does_not_use_a_key_that_was_undone(site):
    write(site.folder, chain(pay=None, last=None), "child")
    site.faults = {"pay": [Uncertain()], "last": [Rejected()]}
    old = await site.run(chain(call=CALL))
    write(site.folder, chain(pay=undone("pay"), last=None), "child")
    retried = chain(call=CALL.replace("}", ", retry: {attempts: 2, backoff: 1ms}}"))
    new = (await site.client.rerun(old.id, workflow=write(site.folder, retried, "retried"))).id
    await site.reached(await site.child(new, 2), "held")
    assert (site.calls, site.keys[1]) == (["pay", "pay", "last", "undo-pay"], site.keys[0])


async def test_an_agents_call_keeps_its_key_and_a_new_turn_before_it_waits(site):
    call = asks_for("do", {"name": "pay"})
    async with scripted(call, call, says("Paid")) as model:
        await configured(site, str({"models": {"small": {"url": model.url, "allow": EVERYONE}}}))
        site.faults["pay"] = [Uncertain(), Uncertain()]
        old = await site.run(chain(ask="{type: agent, model: small, prompt: Pay, skills: [do]}"))
        new = await held(site, await again(site, old), "ask")
        assert len(model.requests) == 1
        await site.client.resolve(new, "retry")
        assert ((await site.finish(new)).status, site.keys) == ("completed", [site.keys[0]] * 3)


async def test_an_edited_agent_is_asked_anew_and_a_call_that_then_differs_waits(site):
    first, second = (asks_for("do", {"name": "pay", "value": value}) for value in (19, 20))
    async with scripted(first, says("Paid"), second) as model:
        await configured(site, str({"models": {"small": {"url": model.url, "allow": EVERYONE}}}))
        text = chain(ask="{type: agent, model: small, prompt: Pay, skills: [do]}")
        edited = write(site.folder, text.replace("Pay", "Please pay"), "edited")
        await held(site, await site.run(text), workflow=edited)
        assert len(model.requests) == 3
