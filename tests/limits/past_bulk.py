"""Attributes, bulk operations and backfills."""

from datetime import UTC, datetime, timedelta

import pytest

import cellmesh
from cellmesh.cell.client import bulk
from cellmesh.cell.service.runs import bulk as jobs
from cellmesh.cell.service.schedules import manual
from cellmesh.coordinator.runs import attributes
from cellmesh.dsl import keys
from tests.limits.stated import async_edge, stated
from tests.support.api import LINK, document, served
from tests.support.runs import until

START = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
async def mesh(tmp_path):
    async with served(tmp_path) as site:
        await site.local().publish(LINK)
        yield site.local()


@stated("Attributes of a document", keys.MAX_ATTRIBUTES)
async def test_attributes(most, mesh):
    """All of them change in the commit of the seal."""

    async def run(count):
        declared = {f"a{n}": "${{ vars.?v.orValue(0) }}" for n in range(count)}
        ask = LINK["nodes"]["ask"] | {"set": {"v": 1}}
        started = await mesh.start(document(metadata={"attributes": declared}, ask=ask), key=str(count))
        await mesh.signal(started.id)
        assert (await mesh.wait(started.id, 30)).attributes == dict.fromkeys(declared, "1")

    await async_edge(run, most, cellmesh.DocumentError, "attributes")


@stated("An attribute's value", attributes.MAX_LENGTH)
async def test_attribute_value(most, mesh):
    declared = document(metadata={"attributes": {"a": "${{ input }}"}}, **LINK["nodes"])
    fits, past = [await mesh.start(declared, "x" * size) for size in (most, most + 1)]
    assert fits.attributes and "past the limit" in past.attribute_faults["a"]


@stated("Runs that one bulk call acts on", bulk.MAX_BATCH)
async def test_batch(most, mesh):
    for _ in range(most + 1):
        await mesh.start("link")
    first = await mesh.call(bulk.Bulk(verb="cancel", live=True))
    rest = await mesh.call(bulk.Bulk(verb="cancel", live=True, cursor=first.cursor))
    assert (len(first.outcomes), len(rest.outcomes), rest.cursor) == (most, 1, None)


@stated("Live runs that one signal goes to", jobs.MAX_SIGNALLED, lowered=2)
async def test_signalled(most, mesh, monkeypatch):
    async def signal(count):
        for _ in range(count):
            await mesh.start("link", correlation=str(count))
        await mesh.signal_all(correlation=str(count))

    monkeypatch.setattr(jobs, "MAX_SIGNALLED", most)
    await async_edge(signal, most, cellmesh.ClientError, "in bulk")


@stated("Due times of one backfill", manual.MAX_BACKFILL, lowered=3)
async def test_backfill(most, mesh, monkeypatch):
    monkeypatch.setattr(manual, "MAX_BACKFILL", most)
    await mesh.save_schedule("job", "link", "@daily")
    await async_edge(
        lambda days: mesh.backfill_schedule("job", START, START + timedelta(days)),
        most,
        cellmesh.Invalid,
        "split",
    )


@stated("Queued runs that a trigger adds to", manual.MAX_BACKLOG, lowered=2)
async def test_backlog(most, mesh, monkeypatch):
    monkeypatch.setattr(manual, "MAX_BACKLOG", most)
    await mesh.save_schedule("job", "link", "@daily")
    first = await mesh.trigger_schedule("job")
    await waiting(mesh, first.id)
    for _ in range(most):
        await mesh.trigger_schedule("job")
    with pytest.raises(cellmesh.Overloaded, match="Repeat"):
        await mesh.trigger_schedule("job")


async def waiting(mesh, run):
    async def left_the_queue():
        return all(step.state != "in_line" for step in (await mesh.get(run)).steps)

    await until(left_the_queue)
