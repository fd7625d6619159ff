"""What a shared run lost to one customer's erasure stays lost after a restore, and the rest stays."""

import pytest

from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import recovery
from cellmesh.coordinator.lifecycle import retention
from cellmesh.coordinator.lifecycle.retention_policy import DAY, Retention
from cellmesh.coordinator.runs import clock, keys, notices, summaries
from cellmesh.journal.store.contract import Put, scan
from tests.coordinator.lifecycle.test_cold_records import cold, move
from tests.coordinator.lifecycle.test_erasing_copies import (
    BATCH,
    BILLS,
    MARK,
    PEOPLE,
    STAYS,
    billed,
    redact,
    texts,
)
from tests.deploy.test_restored_administration import backup
from tests.support.api import served
from tests.support.cli import Cli
from tests.support.runs import write
from tests.support.skills import COMMON
from tests.support.upkeep import upkept

__all__ = ["backup"]

RATED = BATCH.replace('"${{ item.name }}"', '[flat, "${{ item.name }}"]') + STAYS
"""Each item loses a payload with the other's erasure, since no child is given the rate."""


@pytest.fixture(autouse=True)
def child(tmp_path):
    write(tmp_path, BILLS, "child")


THEIRS = f"{MARK}, customer-2"


@pytest.mark.parametrize(
    ("act", "by", "began", "label"),
    [
        ("erase", "correlation", "before", THEIRS),
        ("erase", "correlation", "before", "nightly"),
        ("erase", "correlation", "after", THEIRS),
        ("erase", "label", "before", THEIRS),
        ("redact", "correlation", "before", THEIRS),
    ],
)
async def test_a_restore_repeats_the_index_and_the_traced_entries(tmp_path, backup, act, by, began, label):
    async def state(mesh):
        indexes = (await summaries.read(mesh.store, batch))[0].indexes
        return (
            indexes,
            await mesh.keys(index),
            (traced := await mesh.store.get(keys.traced(batch))) and traced.value,
        )

    async with upkept(tmp_path) as mesh:
        if began == "after":
            backup()
        batch = (await mesh.run(RATED.replace("correlation:", f"{by}:"), {"people": PEOPLE}, label=label)).id
        [index] = (await summaries.read(mesh.store, batch))[0].indexes
        if began == "before":
            backup()
        else:
            await mesh.archive()
        if act == "erase":
            assert (await mesh.client.erase(**{by: "customer-2"})).complete
        else:
            await redact(mesh, (await billed(mesh))[1])
        erased = _, listed, traced = await state(mesh)
        assert traced and bool(listed) == (label == "nightly")
    backup()
    async with upkept(tmp_path) as mesh:
        assert await state(mesh) == erased
        assert MARK not in repr(await mesh.client.get(batch))
        assert (await mesh.client.erase(**{by: "customer-1"})).complete
        assert "stays" in (await texts(mesh, batch, "other"))[0]


async def test_a_restore_unlists_a_batch_whose_label_outlasted_an_earlier_erasure(tmp_path, backup):
    async with upkept(tmp_path) as mesh:
        batch = (await mesh.run(BATCH, {"people": PEOPLE}, label=THEIRS)).id
        backup()
        for each in PEOPLE:
            await mesh.client.erase(correlation=each["id"])
    backup()
    async with upkept(tmp_path) as mesh:
        assert (await summaries.read(mesh.store, batch))[0].indexes == ()


async def test_a_restore_brings_no_variables_back_to_an_unsent_notice(tmp_path, backup):
    async def unsent(storage):
        queued = [item async for item in scan(storage.store, notices.QUEUES)]
        return [notices.Queued.read(storage.keyring, item).standing.variables for item in queued]

    sets = '  keep: {type: parallel, set: {last: "${{ input.people[1].name }}"}}'
    async with served(tmp_path, skills=COMMON) as site:
        shop = await site.client("shop")
        await site.storage.store.commit([Put(notices.announcement_key("default", "shop"), b"")])
        batch = await shop.start(write(tmp_path, BATCH + sets), {"people": PEOPLE}, notify_variables=["last"])
        await shop.wait(batch.id)
        backup()
        assert (await site.local().erase(correlation="customer-2")).complete
    backup()
    async with connected(Home(tmp_path / "home"), configure()) as storage:
        assert await unsent(storage) == [{"last": MARK}]
        assert not (await recovery.recover(storage, print)).refused
        assert await unsent(storage) == [None]


async def test_the_traced_entries_move_with_the_store_and_to_cold_records_and_go_with_the_run(tmp_path):
    async with upkept(tmp_path) as mesh:
        batch = (await mesh.run(RATED, {"people": PEOPLE})).id
        await mesh.client.erase(correlation="customer-2")
        traced = await mesh.store.get(keys.traced(batch))
    Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")("store", "move", "new.db")
    async with upkept(tmp_path, str(tmp_path / "new.db")) as mesh:
        assert (await mesh.store.hot.get(traced.key)).value == traced.value
        await move(mesh)
        assert await mesh.store.hot.get(traced.key) is None and (await cold(mesh))[traced.key] == traced.value
        assert (await mesh.client.erase(correlation="customer-1")).complete
        assert "stays" in (await texts(mesh, batch, "other"))[0]
        await mesh.echo()  # The high-water mark must be in a run that stays.
        await retention.sweep(mesh.storage, Retention(finished_run_days=1), clock.now() + 2 * DAY)
        assert await summaries.read(mesh.store, batch) is None and not await mesh.keys("traced/")
