import pytest

from cellmesh import Rejected
from tests.support.runs import until, write
from tests.support.waits import do, site_fixture  # noqa: F401

NUDGE = '{type: skill, skill: do, input: {name: nudge, value: "${{ input }}"}}'
WAITS = ["type: inbox, agent: desk", "type: subgraph, workflow: child.yaml"]


def reminding(remind, node=WAITS[0]):
    return f"nodes: {{wait: {{{node}, remind: {{{remind}}}}}}}"


@pytest.mark.parametrize("node", WAITS)
async def test_reminders_repeat_under_their_own_effect_keys_and_stop_with_the_wait(site, node):
    write(site.folder, "nodes: {take: {type: inbox, agent: desk}}", "child")
    run = await site.start(reminding(f"after: 10ms, every: 30ms, do: {NUDGE}", node), "A-7")
    await until(lambda: len(site.calls) >= 3)
    await site.client.send("desk", None)
    assert (await site.finish(run)).status == "completed"
    assert (site.seen["nudge"], len(set(site.keys))) == ("A-7", len(site.calls))
    assert (await site.nodes(run, "intent"))[1:3] == ["wait/remind[1]/do", "wait/remind[2]/do"]


async def test_without_every_there_is_one_reminder_also_across_a_restart(site):
    run = await site.start(reminding(f"after: 10ms, do: {NUDGE}", "type: human_approval, approvers: [clerk]"))
    await site.reached(run, "completed")
    await site.restart()
    await site.parked(run)
    await site.client.approve(run, site.person("clerk"))
    assert ((await site.finish(run)).status, site.calls) == ("completed", ["nudge"])


async def test_a_wait_that_ends_first_sends_none(site):
    await site.client.send("desk", None)
    assert (await site.run(reminding(f"after: 1h, do: {NUDGE}"))).status == "completed"
    assert site.calls == []


async def test_a_reminder_that_fails_does_not_change_the_outcome_or_stop_the_next(site):
    site.faults["nudge"] = [Rejected("no such address")]
    run = await site.start(reminding(f"after: 10ms, every: 30ms, do: {do('nudge')}"))
    await until(lambda: len(site.calls) >= 2)
    await site.client.send("desk", "here")
    assert (await site.finish(run)).output == {"wait": "here"}


async def test_a_reminder_that_hangs_is_stopped_with_the_wait(site):
    run = await site.start(
        reminding("after: 10ms, do: {type: skill, skill: do, input: {name: n, hang: true}}")
    )
    await until(lambda: site.calls)
    await site.client.send("desk", "here")
    assert (await site.finish(run)).output == {"wait": "here"}
    assert await site.nodes(run, "failed") == ["wait/remind[1]/do"]


async def test_reminders_that_fell_due_while_no_cell_ran_are_sent_as_one(site, later):
    run = await site.start(reminding(f"after: 1h, every: 1h, do: {NUDGE}"))
    await site.parked(run)
    await site.down()
    later(hours=10)
    await site.up()
    await site.reached(run, "completed")
    await site.parked(run)
    await site.client.cancel(run)
    assert ((await site.finish(run)).status, site.calls) == ("cancelled", ["nudge"])


async def test_a_second_attempt_of_the_wait_counts_its_reminders_on(site):
    node = "type: inbox, agent: desk, timeout: 200ms, retry: {attempts: 2, backoff: 1ms}"
    ended = await site.run(reminding(f"after: 1ms, do: {NUDGE}", node))
    assert await site.nodes(ended.id, "intent") == ["wait", "wait/remind[1]/do", "wait", "wait/remind[2]/do"]


async def test_a_second_attempt_of_a_node_around_the_wait_counts_its_reminders_on(site):
    body = reminding(f"after: 1ms, do: {NUDGE}")
    around = "type: parallel, over: '[1]', timeout: 1s, retry: {attempts: 2, backoff: 1ms}"
    ended = await site.run(f"nodes: {{each: {{{around}, body: {{{body}}}}}}}")
    reminders = [node for node in await site.nodes(ended.id, "intent") if "remind" in node]
    assert reminders == ["each[0]/wait/remind[1]/do", "each[0]/wait/remind[2]/do"]
