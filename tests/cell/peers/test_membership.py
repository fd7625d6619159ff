"""What a cell's renewals write, and who can still tell that it is alive."""

import itertools

import msgspec
import pytest

from cellmesh.cell.client.errors import Conflict
from cellmesh.cell.runtime.membership import Membership, NameTaken
from cellmesh.cell.runtime.recovery import outwait_cells
from cellmesh.cell.worker import members
from cellmesh.cell.worker.members import Member
from cellmesh.journal.store.addresses import open_store
from tests.support.runs import until

MEMBER = Member(name="a", certificate=b"", url="http://127.0.0.1:1")


async def test_a_cell_wakes_its_peers_only_with_news_and_is_seen_to_be_alive(tmp_path, monkeypatch):
    monkeypatch.setattr("cellmesh.cell.runtime.membership.RENEWALS_PER_LEASE", 3000)
    monkeypatch.setattr("cellmesh.cell.runtime.membership.RENEWALS_PER_RECORD", 10**9)
    store = await open_store(str(tmp_path / "store.db"))
    membership = await Membership.join(store, MEMBER, 60)

    async def rewritten():
        return (await store.get(members.key(membership.member.lease))).modified != membership.joined

    try:
        with pytest.raises(NameTaken):
            await Membership.join(store, MEMBER, 60)
        with pytest.raises(Conflict, match="'a' is running"):
            await outwait_cells(store, lambda names: None)
        assert not await rewritten()
        membership.busy = lambda: 1
        await until(rewritten)
    finally:
        await membership.leave()
        await store.close()


async def test_a_small_change_of_load_is_published_only_once_it_has_settled(tmp_path, monkeypatch):
    monkeypatch.setattr("cellmesh.cell.runtime.membership.RENEWALS_PER_LEASE", 30_000)
    monkeypatch.setattr("cellmesh.cell.runtime.membership.RENEWALS_PER_RECORD", 10**9)
    store = await open_store(str(tmp_path / "store.db"))
    membership = await Membership.join(store, msgspec.structs.replace(MEMBER, slots=64), 60)

    async def published_with(*loads):
        membership.busy, enough = itertools.cycle(loads).__next__, membership.counts.renewed + 5
        await until(lambda: membership.counts.renewed >= enough)
        return msgspec.json.decode(
            (await store.get(members.key(membership.member.lease))).value, type=Member
        ).busy

    try:
        assert await published_with(3, 15) == 0
        assert await published_with(20, 30) in (20, 30)
        assert await published_with(25) == 25
    finally:
        await membership.leave()
        await store.close()
