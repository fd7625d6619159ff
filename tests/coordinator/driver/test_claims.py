"""A run that ends between claiming a message and taking it."""

import asyncio

from cellmesh.journal.store.contract import Put
from tests.support.api import document, served
from tests.support.runs import until
from tests.support.stores import keys_under

TAKE = document(take={"type": "inbox", "agent": "desk"})


async def test_it_leaves_the_message_and_no_claim(tmp_path, monkeypatch):
    claimed, ended = asyncio.Event(), asyncio.Event()
    async with served(tmp_path) as site:
        mesh, store = site.local(), site.storage.store
        commit = store.commit

        async def late(outcome):
            revision = await outcome
            claimed.set()
            await ended.wait()
            return revision

        def slow_to_answer_a_claim(writes, conditions=()):
            claims = any(isinstance(each, Put) and each.key.startswith("claim/") for each in writes)
            return late(commit(writes, conditions)) if claims else commit(writes, conditions)

        async def released():
            return not await keys_under(store, "claim/")

        monkeypatch.setattr(store, "commit", slow_to_answer_a_claim)
        await mesh.send("desk", "paid")
        run = (await mesh.start(TAKE)).id
        await claimed.wait()
        await mesh.cancel(run)
        assert (await mesh.wait(run)).status == "cancelled"
        ended.set()
        await until(released)
        assert (await mesh.wait((await mesh.start(TAKE)).id)).output == {"take": "paid"}
