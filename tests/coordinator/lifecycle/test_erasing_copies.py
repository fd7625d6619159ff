"""An erasure finds a customer's copies in a batch, whatever was erased or rerun there before."""

import pytest

from cellmesh.coordinator.lifecycle import copies, erasure, redaction, tracing
from cellmesh.coordinator.runs import notices, summaries
from cellmesh.journal.redaction import Choice
from cellmesh.journal.store.contract import Put, scan
from tests.coordinator.lifecycle.test_erase import KEY, MARK, SENDS, secrets, traces
from tests.support.api import served
from tests.support.cli import Cli
from tests.support.runs import until, write
from tests.support.skills import COMMON
from tests.support.upkeep import WAITS, upkept

__all__ = ["secrets"]

PEOPLE = [{"id": "customer-1", "name": "Yann"}, {"id": "customer-2", "name": MARK}]
BATCH = """
nodes:
  each:
    type: parallel
    over: input.people
    tolerate: ${{ input.?tolerate.orValue(0) }}
    body:
      nodes:
        bill:
          type: subgraph
          workflow: child.yaml
          input: {value: "${{ item }}", month: January}
          correlation: ${{ item.id }}
        greet: {type: skill, skill: echo, input: {value: "${{ item.name }}"}}
"""
"""Every child's input has the month."""
STAYS = "  other: {type: skill, skill: echo, input: {value: stays}}"
BILLS = "metadata: {name: child, output: billed}\nnodes: {bill: {type: parallel}}"
LOOKS_UP = """
nodes:
  look: {type: skill, skill: look_up}
metadata: {name: child, output: OUTPUT}
"""


@pytest.fixture
async def mesh(tmp_path):
    answers = iter(["Yann", MARK])

    def look_up():
        return next(answers)

    async with upkept(tmp_path, skills=[*COMMON, look_up]) as mesh:
        write(tmp_path, BILLS, "child")
        yield mesh


async def erase(mesh, *customers):
    return [(await mesh.client.erase(correlation=each)).complete for each in customers]


async def billed(mesh):
    """The children, in the order of their items."""
    top = min(each.id for each in (await mesh.client.runs()).runs if each.parent is None)
    return [child for _, child in sorted([each async for each in copies.children(mesh.storage, top)])]


async def redact(mesh, *runs, **options):
    for run in runs:
        summary, _ = await summaries.read(mesh.store, run)
        planned = await redaction.plan(mesh.storage, summary, Choice(everything=True), **options)
        await redaction.perform(mesh.storage, planned)


async def test_after_another_customer_of_the_batch(mesh, secrets):
    batch = await mesh.run(
        BATCH + "  other: {type: skill, skill: echo, input: {value: stays}}", {"people": PEOPLE}
    )
    assert await erase(mesh, "customer-1", "customer-2") == [True, True]
    assert await traces(mesh, secrets) == set()
    assert "stays" in (await mesh.client.payloads(batch.id, "other"))[0].text


async def test_when_two_customers_had_to_wait_for_the_batch_to_end(mesh, secrets):
    batch = await mesh.start(BATCH + "  hear: {type: inbox, agent: other}", {"people": PEOPLE})

    async def are_billed():
        return len((await mesh.client.runs(workflow="child", status="completed")).runs) == 2

    await until(are_billed)
    assert await erase(mesh, "customer-1", "customer-2") == [False, False]
    await mesh.client.send("other", "go")
    await mesh.client.wait(batch)
    assert await erase(mesh, "customer-1", "customer-2") == [True, True]
    assert await traces(mesh, secrets) == set()


async def test_after_another_sender_to_the_same_run(mesh, secrets):
    await mesh.run(SENDS, {"name": "Yann", "kind": "order"}, correlation="customer-1")
    await mesh.run(SENDS, {"name": MARK, "kind": "order"}, correlation=KEY)
    await mesh.run("""
nodes:
  first: {type: inbox, agent: desk}
  second: {type: inbox, agent: desk}
  greet: {type: skill, skill: echo, input: {value: "${{ nodes.second.name }}"}}
edges: [{from: first, to: second}, {from: second, to: greet}]
""")
    assert await erase(mesh, "customer-1", KEY) == [True, True]
    assert await traces(mesh, secrets) == set()


async def test_a_redaction_after_that_of_another_child(mesh, secrets):
    await mesh.run(BATCH, {"people": PEOPLE})
    await redact(mesh, *await billed(mesh))
    assert await traces(mesh, secrets) == set()


async def test_a_redaction_takes_the_rest_of_the_childs_item(mesh, secrets):
    await mesh.run(BATCH.replace("${{ item }}", "${{ item.id }}"), {"people": PEOPLE})
    await redact(mesh, (await billed(mesh))[1])
    assert await traces(mesh, secrets) == set()


@pytest.mark.parametrize("key", ["correlation", "label", None])
async def test_a_redaction_spares_the_other_items_and_can_be_repeated(mesh, secrets, key):
    dated = BATCH.replace('"${{ item.name }}"', '[January, "${{ item.name }}"]')
    dated = dated.replace("correlation:", f"{key}:" if key else "#")
    batch = await mesh.run(dated + STAYS, {"people": PEOPLE})
    first, second = await billed(mesh)
    before = [await texts(mesh, batch.id, f"each[1]/{node}") for node in ("bill", "greet")]
    await redact(mesh, first, first)
    assert [await texts(mesh, batch.id, f"each[1]/{node}") for node in ("bill", "greet")] == before
    if key:
        for each in PEOPLE:
            assert (await mesh.client.erase(**{key: each["id"]})).complete
    else:
        await redact(mesh, second)
    assert await traces(mesh, secrets) == set()
    assert "stays" in (await texts(mesh, batch.id, "other"))[0]


async def test_after_a_redaction_of_a_child_in_their_item_that_has_no_key(mesh, secrets):
    posts = '        post: {type: subgraph, workflow: child.yaml, input: {value: "${{ item.name }}"}}\n'
    batch = await mesh.run(BATCH + posts + STAYS, {"people": PEOPLE})
    *_, bill, post = await billed(mesh)
    await redact(mesh, post)
    assert MARK in (await mesh.client.payloads(bill))[0].text
    assert await erase(mesh, "customer-2", "customer-1") == [True, True]
    assert await traces(mesh, secrets) == set()
    assert "stays" in (await texts(mesh, batch.id, "other"))[0]


async def test_after_a_redaction_that_left_the_reruns_alone(mesh, secrets):
    opens = "  open: {type: skill, skill: fail, input: {when: WHEN}}\nedges: [{from: open, to: each}]"
    batch = await mesh.run(BATCH + opens.replace("WHEN", "false"), {"people": PEOPLE})
    broken = write(mesh.folder, BATCH + opens.replace("WHEN", "true"), "broken")
    rerun = await mesh.finish((await mesh.client.rerun(batch.id, node="open", workflow=broken)).id)
    await redact(mesh, (await billed(mesh))[1], reruns=False)
    assert MARK in (await mesh.client.payloads(rerun.id))[0].text
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()


async def test_in_a_batch_that_failed_before_their_turn_and_was_rerun(mesh, secrets):
    failed = await mesh.run(BATCH, {"people": PEOPLE, "tolerate": 0.5})
    mended = write(mesh.folder, BATCH.replace("input.?tolerate.orValue(0)", "0"), "mended")
    rerun = await mesh.finish((await mesh.client.rerun(failed.id, workflow=mended)).id)
    assert (failed.status, rerun.status) == ("failed", "completed")
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()


async def test_in_the_results_that_a_rerun_of_the_batch_reused(mesh, secrets):
    write(mesh.folder, LOOKS_UP.replace("OUTPUT", "0"), "child")
    quiet = "\n".join(line for line in BATCH.splitlines() if "greet" not in line and "input:" not in line)
    await mesh.run(quiet, {"people": [{"id": "customer-1"}]})
    batch = await mesh.run(quiet, {"people": [{"id": "customer-2"}]})
    await mesh.finish((await mesh.client.rerun(batch.id)).id)
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()


async def test_of_a_result_that_only_the_rerun_got(mesh, secrets):
    write(mesh.folder, LOOKS_UP.replace("OUTPUT", '["${{ input.value.id }}", "${{ nodes.look }}"]'), "child")
    greets = BATCH.replace("item.name", "nodes.bill[1]") + "      edges: [{from: bill, to: greet}]"
    batch = await mesh.run(greets, {"people": [{"id": "customer-2"}]})
    await mesh.finish((await mesh.client.rerun(batch.id, node="each")).id)
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()


async def test_a_repeat_takes_no_more_from_the_batch(mesh, secrets):
    batch = await mesh.run(
        BATCH + "  other: {type: skill, skill: echo, input: {value: stays}}", {"people": PEOPLE}
    )
    await mesh.start(WAITS, correlation="customer-2")
    assert await erase(mesh, "customer-2", "customer-2") == [False, False]
    assert await traces(mesh, secrets) == set()
    assert "stays" in (await mesh.client.payloads(batch.id, "other"))[0].text


async def test_of_what_their_item_used_and_never_gave_to_their_run(mesh, secrets):
    batch = await mesh.run(BATCH.replace("${{ item }}", "${{ item.id }}"), {"people": PEOPLE})
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()
    assert "Yann" in (await mesh.client.payloads(batch.id, "each[0]/greet"))[0].text


async def test_in_a_rerun_that_begins_during_the_erasure(mesh, secrets, monkeypatch):
    opens = "  open: {type: skill, skill: fail, input: {when: WHEN}}\nedges: [{from: open, to: each}]"
    batch = await mesh.run(BATCH + opens.replace("WHEN", "false"), {"people": PEOPLE})
    broken, redact = write(mesh.folder, BATCH + opens.replace("WHEN", "true"), "broken"), erasure.redact

    async def rerun_first(*arguments):
        monkeypatch.setattr(erasure, "redact", redact)
        await mesh.finish((await mesh.client.rerun(batch.id, node="open", workflow=broken)).id)
        await redact(*arguments)

    monkeypatch.setattr(erasure, "redact", rerun_first)
    assert await erase(mesh, "customer-2", "customer-2") == [False, True]
    assert await traces(mesh, secrets) == set()


async def test_the_command_says_that_it_did_not_search_a_batch_that_started_no_run_for_them(mesh, secrets):
    batch = await mesh.run("nodes: {open: {type: skill, skill: fail}}", {"people": PEOPLE})
    cli = Cli(mesh.folder, CELLMESH_HOME=mesh.home.path)
    said = cli("erase", "--correlation", "customer-2", "--yes")
    assert "Erased 0 runs" in said.stdout and "Other runs were not searched" in said.stderr
    assert "not searched" in (await mesh.client.erase(correlation="customer-2")).notes[-1]
    cli("redact", batch.id, "--text", MARK)
    assert await traces(mesh, secrets) == set()


async def test_but_not_in_the_item_that_another_customer_has_in_a_rerun(mesh, secrets):
    posts = '        post: {type: subgraph, workflow: child.yaml, input: {value: "${{ item.name }}"}}'
    batch = await mesh.run(BATCH + posts, {"people": PEOPLE})
    turned = (BATCH + posts).replace("input.people", """'[input.people[1], input.people[0]]'""")
    rerun = await mesh.client.rerun(batch.id, node="each", workflow=write(mesh.folder, turned, "turned"))
    await mesh.finish(rerun.id)
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()
    children = (await mesh.client.runs(workflow="child")).runs
    kept = [(await mesh.client.payloads(each.id))[0].text or "" for each in children]
    assert sum("Yann" in text for text in kept) == 4


async def texts(mesh, run, step):
    return [each.text for each in await mesh.client.payloads(run, step)]


async def test_another_item_keeps_a_value_that_only_begins_like_theirs(mesh, secrets):
    people = [{"id": "customer-1", "name": "Anna"}, {"id": "customer-10", "name": "Annabel"}]
    batch = await mesh.run(BATCH, {"people": people})
    before = [await texts(mesh, batch.id, f"each[1]/{node}") for node in ("bill", "greet")]
    assert await erase(mesh, "customer-1") == [True]
    assert [await texts(mesh, batch.id, f"each[1]/{node}") for node in ("bill", "greet")] == before


@pytest.mark.parametrize("few", [0, 200])
async def test_of_a_payload_that_their_item_lost_to_an_earlier_erasure(mesh, secrets, monkeypatch, few):
    monkeypatch.setattr(tracing, "_FEW_NEEDLES", few)
    rated = BATCH.replace("${{ item }}", "${{ item.id }}").replace(
        '"${{ item.name }}"', '[flat, "${{ item.name }}"]'
    )
    outside = """
  last: {type: skill, skill: echo, input: {value: "to ${{ input.people[1].name }}"}}
  other: {type: skill, skill: echo, input: {value: stays}}
"""
    batch = await mesh.run(rated + outside, {"people": PEOPLE})
    assert await erase(mesh, "customer-1", "customer-2") == [True, True]
    assert await traces(mesh, secrets) == set()
    assert "stays" in (await texts(mesh, batch.id, "other"))[0]


async def test_a_key_of_the_batch_itself_spares_nothing_above_it(mesh, secrets):
    write(mesh.folder, BATCH, "batch")
    await mesh.run(
        """
nodes:
  group: {type: subgraph, workflow: batch.yaml, input: "${{ input }}", correlation: batch-7}
""",
        {"people": PEOPLE},
    )
    assert await erase(mesh, "customer-2") == [True]
    assert await traces(mesh, secrets) == set()


@pytest.mark.parametrize("by", ["correlation", "label"])
@pytest.mark.parametrize("archived", [False, True])
async def test_a_batch_is_not_found_by_the_label_that_it_lost(mesh, by, archived):
    label, document = f"{MARK}, customer-2", BATCH.replace("correlation:", f"{by}:")
    batch = await mesh.run(document, {"people": PEOPLE}, label=label, correlation="batch-7")
    index = (await summaries.read(mesh.store, batch.id))[0].indexes[0]
    if archived:
        await mesh.archive()
    assert await mesh.keys(index)
    assert (await mesh.client.erase(**{by: "customer-2"})).complete
    assert (await mesh.client.runs(label=label)).runs == []
    assert not await mesh.keys(index)
    assert [each.id for each in (await mesh.client.runs(correlation="batch-7")).runs] == [batch.id]


@pytest.mark.parametrize("by", ["correlation", "label"])
async def test_a_batch_is_still_erased_by_its_own_key_that_it_lost_as_a_copy(mesh, by):
    document = BATCH.replace("correlation:", f"{by}:")
    batch = await mesh.run(document, {"people": PEOPLE}, **{by: "customer-20"})
    assert (await mesh.client.erase(**{by: "customer-2"})).complete
    assert batch.id in (await mesh.client.erase(**{by: "customer-20"})).runs


@pytest.mark.parametrize("act", ["erase", "redact"])
async def test_in_an_unsent_notice_of_the_batch(tmp_path, act):
    write(tmp_path, BILLS, "child")
    sets = '  keep: {type: parallel, set: {last: "${{ input.people[1].name }}"}}'
    async with served(tmp_path, skills=COMMON) as site:
        shop, storage = await site.client("shop"), site.storage

        async def unsent():
            queued = [item async for item in scan(storage.store, notices.QUEUES)]
            return [notices.Queued.read(storage.keyring, item).standing.variables for item in queued]

        await storage.store.commit([Put(notices.announcement_key("default", "shop"), b"")])
        batch = await shop.start(write(tmp_path, BATCH + sets), {"people": PEOPLE}, notify_variables=["last"])
        await shop.wait(batch.id)
        assert await unsent() == [{"last": MARK}]
        if act == "erase":
            assert (await site.local().erase(correlation="customer-2")).complete
        else:
            summary, _ = await summaries.read(storage.store, batch.id)
            await redaction.perform(storage, await redaction.plan(storage, summary, Choice(texts=[MARK])))
        assert await unsent() == [None]
