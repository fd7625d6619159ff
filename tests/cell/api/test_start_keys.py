"""Whose start keys hold for whom."""

import pytest

from cellmesh import Conflict
from tests.support.api import served

WAITS = {"cellmesh": 1, "metadata": {"name": "order"}, "nodes": {"paid": {"type": "inbox", "link": True}}}


async def test_a_key_used_directly_on_the_store_holds_for_the_callers_of_its_tenant(tmp_path):
    async with served(tmp_path) as site:
        first = await site.local().start(WAITS, {"n": 1}, key="A-7")
        shop, stranger = await site.client("shop"), await site.client("shop", tenant="other")
        assert (await shop.start(WAITS, {"n": 1}, key="A-7")).id == first.id
        with pytest.raises(Conflict, match="other input"):
            await shop.start(WAITS, {"n": 2}, key="A-7")
        assert [run.id for run in (await site.local().runs()).runs] == [first.id]
        assert (await stranger.start(WAITS, {"n": 1}, key="A-7")).id != first.id


async def test_a_callers_key_is_its_own_and_comes_first(tmp_path):
    async with served(tmp_path) as site:
        clients = [await site.client("shop"), await site.client("portal"), site.local()]
        runs = [(await each.start(WAITS, key="A-7")).id for each in clients]
        assert len(set(runs)) == 3
        assert [(await each.start(WAITS, key="A-7")).id for each in clients] == runs


@pytest.mark.parametrize("later", [{"properties": {"tax": {"default": 20}}}, {"required": ["country"]}])
async def test_a_repeat_gets_its_run_after_a_new_version_has_changed_the_inputs(tmp_path, later):
    def version(inputs):
        return WAITS | {"metadata": {"name": "order", "inputs": {"type": "object", **inputs}}}

    async with served(tmp_path) as site:
        shop = await site.client("shop")
        await site.local().publish(version({"properties": {"tax": {"default": 19}}}))
        first = await shop.start("order", {"n": 1}, key="A-7")
        await site.local().publish(version(later))
        assert (await shop.start("order", {"n": 1}, key="A-7")).id == first.id
        with pytest.raises(Conflict, match="other input"):
            await shop.start("order", {"n": 2, "country": "DE"}, key="A-7")
