"""Attributes: when they appear, how runs are found by them, and that they go with the payloads."""

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.coordinator.lifecycle import archive, retention
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, summaries
from cellmesh.dsl.load import load_data
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.store.contract import scan
from tests.support.api import document, served
from tests.support.runs import until

ASK = {"type": "inbox", "link": True}
ORDER = document(
    "order",
    [{"from": "quote", "to": "ship"}],
    {
        "attributes": {
            "customer": "${{ input.customer }}",
            "price": "${{ nodes.quote.price }}",
            "stage": "${{ vars.stage }}",
            "parcel": "${{ nodes.ship }}",
        }
    },
    quote=ASK | {"set": {"stage": "quoted"}},
    ship=ASK | {"set": {"stage": "shipped"}},
)


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


async def found(mesh, **attributes):
    return [run.id for run in (await mesh.runs(attributes=attributes)).runs]


async def finished(mesh, customer="Zoë & Co=1"):
    run = (await mesh.start(ORDER, {"customer": customer})).id
    await mesh.signal(run, {"price": 12.0})
    await mesh.signal(run, "parcel-77")
    return await mesh.wait(run)


async def test_each_appears_with_its_data_and_follows_it(site):
    mesh = await site.client("shop")
    run = await mesh.start(ORDER, {"customer": "Zoë & Co=1"})
    assert (run.attributes, run.attribute_faults) == ({"customer": "Zoë & Co=1"}, {})
    assert await found(mesh, customer="Zoë & Co=1") == [run.id]
    await mesh.signal(run.id, {"price": 12.0})
    assert await found(mesh, price=12, stage="quoted") == await found(mesh, price="12") == [run.id]
    assert await found(mesh, price=12, stage="shipped") == await found(mesh, stage="12") == []
    await mesh.signal(run.id, "parcel-77")
    assert (await mesh.wait(run.id)).attributes["parcel"] == "parcel-77"
    assert (await found(mesh, stage="quoted"), await found(mesh, stage="shipped")) == ([], [run.id])
    assert await found(await site.client("other"), stage="shipped") == []


async def test_they_last_from_a_start_with_no_cell_through_restarts_to_a_cancel(tmp_path):
    home = Home(tmp_path / "home").create()
    async with connected(home, configure()) as storage:
        run = (await (client := LocalClient(storage)).start(ORDER, {"customer": 7})).id
        assert await found(client, customer=7) == [run]
    async with cellmesh.open(home.path) as mesh:
        await mesh.signal(run, {"price": 5})
        await until(lambda: found(mesh, price=5))
    async with cellmesh.open(home.path) as mesh:
        await mesh.cancel(run)
        assert (await mesh.wait(run)).attributes == {"customer": "7", "price": "5", "stage": "quoted"}


async def test_one_that_cannot_be_computed_says_why_and_fails_no_run(site):
    mesh = site.local()
    run = (await mesh.start(ORDER)).id
    await mesh.signal(run, {"cost": 1})
    await mesh.signal(run, ["a", "list"])
    ended = await mesh.wait(run)
    assert (ended.status, ended.attributes) == ("completed", {"stage": "shipped"})
    assert list(ended.attribute_faults) == ["price", "parcel"]
    assert "must be text" in ended.attribute_faults["parcel"]


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"a": "${{ nodes.absent }}"}, "unknown node"),
        ({"a": "${{ now }}"}, "not a name here"),
        ({"a": "${{ handles.ask }}"}, "not a name here"),
        ({"a": "input.customer"}, "plain text"),
        ({"a=b": "${{ input.a }}"}, "letters"),
        ({"a": ["${{ input.a }}"]}, "text"),
        (["customer"], "map"),
    ],
)
def test_a_wrong_declaration_is_a_fault_of_the_document(attributes, words):
    with pytest.raises(cellmesh.DocumentError, match=words):
        load_data(document(metadata={"attributes": attributes}, ask=ASK), NODE_TYPES)


async def test_they_are_never_in_clear_and_go_on_redaction_and_retention(site):
    mesh, store = site.local(), site.storage.store
    redacted, kept = await finished(mesh), await finished(mesh, "someone else")
    indexes = [(await summaries.read(store, run.id))[0].attributes for run in (redacted, kept)]

    async def stored():
        return [item async for item in scan(store, "")]

    async def traces(run, indexes):
        marks = (f"attributes/{run.id}", *(f"{each}-/{summaries.backwards(run.id)}" for each in indexes))
        return sum(item.key in marks for item in await stored())

    assert not any(b"parcel-77" in item.key.encode() + item.value for item in await stored())
    await archive.rewrite(site.storage, kept.id, lambda journal: journal)
    await archive.rewrite(site.storage, redacted.id, lambda journal: journal.redacting([0]))
    assert ((await mesh.get(redacted.id)).attributes, await found(mesh, price=12)) == ({}, [kept.id])
    assert (await traces(redacted, indexes[0]), await traces(kept, indexes[1])) == (0, 5)
    await retention.sweep(site.storage, Retention(finished_run_days=30), clock.now() + 31 * DAY)
    assert await traces(kept, indexes[1]) == 0


async def test_a_cell_that_may_not_serve_a_run_does_not_confirm_a_guess(tmp_path):
    placed = ORDER | {"metadata": ORDER["metadata"] | {"placement": {"topology": {"region": "eu"}}}}
    async with served(tmp_path) as site:
        run = (await site.local().start(placed, {"customer": "ada"})).id
        shop = await site.client("shop")
        assert ((await shop.get(run)).attributes, await found(shop, customer="ada")) == ({}, [])
        assert await found(site.local(), customer="ada") == [run]
