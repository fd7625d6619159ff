import asyncio
from contextlib import nullcontext

import pytest

from cellmesh import Conflict
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.driver import driver
from cellmesh.coordinator.runs import clock, keys, posting
from cellmesh.executors.machine import Declined
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.store.contract import Put, Untouched
from tests.support.documents import HEAD, text_faults
from tests.support.etcd import Etcd
from tests.support.runs import until
from tests.support.waits import site_fixture, site_in  # noqa: F401


def taking(settings="agent: desk"):
    return f"""
    metadata: {{name: take, output: "${{{{ nodes.take }}}}"}}
    nodes:
      take: {{type: inbox, {settings}}}
    """


BY_ORDER = taking("agent: desk, match: message.order == input.order")


async def waiting(site, text=None, input=None):
    run = await site.start(text or taking(), input)
    await site.reached(run, "waiting")
    return run


async def test_a_message_that_comes_before_its_wait_is_kept_and_delivered(site):
    await site.client.send("desk", {"text": "${{ data }}"}, id="m-1")
    await site.restart()
    ended = await site.run(taking())
    assert ended.output == {"text": "${{ data }}"}
    assert [entry.detail["id"] for entry in await site.entries(ended.id, "message")] == ["m-1"]
    assert [key for prefix in ("inbox/", "claim/", "waiter/") for key in await site.stored(prefix)] == []


@pytest.mark.parametrize("cell", ["running", "stopped"])
@pytest.mark.parametrize("message", [None, "paid"])
async def test_a_message_wakes_a_parked_run(site, cell, message):
    run = await waiting(site)
    await site.parked(run)
    if cell == "stopped":
        await site.down()
    await site.client.send("desk", message)
    if cell == "stopped":
        await site.up()
    ended = await site.finish(run)
    assert (ended.status, ended.output) == ("completed", message)


async def test_a_message_that_lands_while_the_run_is_being_parked_wakes_it(site, monkeypatch):
    commit, sent = driver.Appender.commit, []

    async def after_a_message(self, writes, *conditions):
        if any(isinstance(each, Untouched) for each in conditions) and not sent:
            sent.append(await site.client.send("desk", "just in time"))
        return await commit(self, writes, *conditions)

    monkeypatch.setattr(driver.Appender, "commit", after_a_message)
    assert (await site.run(taking())).output == "just in time"


async def test_a_run_hears_of_a_message_whose_sender_died_right_after_storing_it(site, monkeypatch):
    run = await waiting(site)
    await site.parked(run)
    commit = site.storage.store.commit

    async def dying(*arguments):
        await commit(*arguments)
        raise ConnectionAbortedError

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(site.storage.store, "commit", dying)
        await site.client.send("desk", "last words")
    assert (await site.finish(run)).output == "last words"


async def test_messages_are_taken_in_the_order_sent(site):
    for number in range(12):
        await site.client.send("desk", number)
    ended = await site.run("""
    metadata: {name: drain, output: "${{ nodes.drain.state }}"}
    nodes:
      drain:
        type: climb
        state: []
        until: size(state) == 12
        max_iterations: 12
        body:
          nodes: {take: {type: inbox, agent: desk}}
          output: ${{ state + [nodes.take] }}
    """)
    assert ended.output == list(range(12))


async def test_match_takes_the_first_that_fits_and_wakes_no_other_run(site):
    other = await waiting(site, BY_ORDER, {"order": "A", "bulk": "x" * 20_000})
    await site.parked(other)
    parked = (await site.storage.store.get(keys.summary(other))).modified
    for order, number in [("C", 1), ("B", 2), ("B", 3)]:
        await site.client.send("desk", {"order": order, "number": number})
    assert (await site.run(BY_ORDER, {"order": "B"})).output["number"] == 2
    assert len(await site.stored("inbox/")) == 2
    assert (await site.storage.store.get(keys.summary(other))).modified == parked
    await site.client.send("desk", {"order": "A", "number": 4})
    assert (await site.finish(other)).output["number"] == 4


@pytest.mark.parametrize(
    "match",
    [
        "message == size(input)",
        "has(input.a) && !has(input.z) && message == input.b.c",
        "message == input[input.a].c && now > timestamp('2020-01-01T00:00:00Z')",
        "input.exists(key, key == 'b') && message == input.?z.orValue(2)",
        "message == input.size()",
    ],
)
async def test_a_parked_run_is_woken_whatever_its_match_reads(site, match):
    run = await waiting(site, taking(f'agent: desk, match: "{match}"'), {"a": "b", "b": {"c": 2}})
    await site.parked(run)
    await site.client.send("desk", 2)
    assert (await site.finish(run)).output == 2


async def test_a_match_that_fails_is_an_error_and_the_message_stays(site):
    await site.client.send("desk", {"invoice": 7})
    ended = await site.run(BY_ORDER, {"order": "A"})
    assert (ended.status, "`match` failed" in ended.error) == ("failed", True)
    assert (await site.run(taking())).output == {"invoice": 7}


async def test_inboxes_are_apart_by_agent_and_by_tenant(site):
    await site.client.send("desk/", "other agent")
    await LocalClient(site.storage, tenant="other").send("desk", "other tenant")
    await site.client.send("desk", "ours")
    assert (await site.run(taking('agent: "${{ input.who }}"'), {"who": "desk"})).output == "ours"
    assert "`agent` must be text" in (await site.run(taking('agent: "${{ input.who }}"'), {"who": 7})).error


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
async def test_each_message_is_taken_once_among_competing_runs_while_cells_come_and_go(tmp_path, store):
    with Etcd(tmp_path) if store == "etcd" else nullcontext() as server:
        async with site_in(tmp_path, server and server.address) as site:
            await site.up()
            runs = [await waiting(site) for _ in range(8)]
            sending = asyncio.gather(*(site.client.send("desk", number) for number in range(16)))
            runs += [await site.start(taking()) for _ in range(8)]
            await site.restart()
            await site.up()
            await sending
            assert sorted([(await site.finish(run)).output for run in runs]) == list(range(16))


async def test_waits_of_one_run_do_not_share_a_message(site):
    run = await site.start("""
    nodes:
      each: {type: parallel, over: "[1, 2, 3]", body: {nodes: {take: {type: inbox, agent: desk}}}}
    """)
    await site.reached(run, "waiting", 3)
    for number in range(4):
        await site.client.send("desk", number)
    assert sorted(each["take"] for each in (await site.finish(run)).output["each"]) == [0, 1, 2]
    assert len(await site.stored("inbox/")) == 1


async def test_a_claim_left_by_an_earlier_coordinator_does_not_block_the_message(site):
    await site.client.send("desk", "kept")
    (key,) = await site.stored("inbox/")
    await site.storage.store.commit([Put(keys.owner("0" * 26), b""), Put(f"claim/{key}", b"0" * 26 + b" 1")])
    assert (await site.run(taking())).output == "kept"


async def test_a_message_that_races_a_cancel_is_journalled_or_left_but_never_lost(site):
    async def race(number):
        run = await waiting(site, taking(f"agent: desk-{number}"))

        async def send():
            await asyncio.sleep(0.004 * number)
            await site.client.send(f"desk-{number}", number)

        async def cancel():
            await asyncio.sleep(0.02)
            await site.client.cancel(run)

        await asyncio.gather(send(), cancel())
        await site.finish(run)
        return len(await site.entries(run, "message"))

    taken = sum(await asyncio.gather(*map(race, range(10))))
    assert taken + len(await site.stored("inbox/")) == 10
    assert await site.stored("waiter/") == []


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_wait_that_timed_out_or_was_cancelled_takes_no_later_message(site, how):
    run = await waiting(site, taking("agent: desk, timeout: 50ms" if how == "timeout" else "agent: desk"))
    if how == "cancel":
        await site.down()
        await site.client.cancel(run)
    else:
        await site.reached(run, "timer")
    await site.client.send("desk", "late")
    await site.restart()
    assert (await site.finish(run)).status == ("failed" if how == "timeout" else "cancelled")
    assert (await site.run(taking())).output == "late"


@pytest.mark.parametrize("in_time", [True, False])
async def test_while_no_cell_runs_the_time_of_the_message_decides(site, later, in_time):
    run = await waiting(site, taking("agent: desk, timeout: 1h"))
    await site.down()
    if in_time:
        await site.client.send("desk", "paid")
    later(hours=2)
    await site.client.send("desk", "late")
    await site.up()
    assert (await site.finish(run)).output == ("paid" if in_time else None)
    assert (await site.run(taking())).output == "late"


async def test_a_repeated_id_is_dropped_even_once_taken_and_refused_with_another_body(site):
    sent = await asyncio.gather(*(site.client.send("desk", {"a": 1, "b": 2}, id="m") for _ in range(3)))
    assert sorted(sent) == [False, False, True]
    await site.run(taking())
    assert not await site.client.send("desk", {"b": 2, "a": 1}, id="m")
    with pytest.raises(Conflict, match="already used"):
        await site.client.send("desk", {"a": 2}, id="m")
    assert await site.stored("inbox/") == []


async def test_a_large_message_arrives_whole_and_leaves_no_copy_behind(site):
    large = "x" * 3_000_000
    await asyncio.gather(*(site.client.send("desk", large, id="m") for _ in range(2)))
    assert (await site.run(taking())).output == large
    await site.client.send("desk", large, id="m")
    await until(lambda: not any(path.is_file() for path in site.home.path.glob("blobs/messages/*")))


async def test_a_link_takes_one_of_its_outcomes_with_answers_that_fit_its_form(site):
    run = await site.start("""
    nodes:
      offer:
        type: inbox
        link: true
        outcomes: [accept, decline]
        form: {type: object, properties: {seats: {type: integer, default: 1}}}
      book: {type: skill, skill: do, input: {name: book, value: "${{ nodes.offer.seats }}"}}
      drop: {type: skill, skill: do, input: {name: drop}}
    edges: [{from: offer, to: book, case: accept}, {from: offer, to: drop, case: decline}]
    """)
    await site.reached(run, "waiting")

    async def answer(outcome, payload):
        record = Record(Kind.MESSAGE, clock.now(), (("offer", None),), 1, outcome, payload=payload)
        await posting.post(site.storage, await posting.load_state(site.storage, run), record)

    for outcome, payload, why in [
        (None, b"{}", "one of"),
        ("ok", b"{}", "one of"),
        ("accept", b"[]", "form"),
    ]:
        with pytest.raises(Declined, match=why):
            await answer(outcome, payload)
    await answer("accept", b"{}")
    assert (await site.finish(run)).output == {"book": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "exactly one of"),
        ("agent: desk, link: true", "exactly one of"),
        ("agent: desk, outcomes: [yes]", "goes with `link: true`"),
        ("link: true, outcomes: [timeout]", "a meaning of its own"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    (fault,) = text_faults(f"{HEAD}nodes:\n  take: {{type: inbox, {settings}}}")
    assert message in fault.message
