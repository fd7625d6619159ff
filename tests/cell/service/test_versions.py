"""The earlier versions of a published workflow."""

import asyncio

import pytest

import cellmesh
from cellmesh.cell.service import definitions
from cellmesh.journal.chain import SPILL_SIZE
from tests.support.api import document, served


def flow(node, **metadata):
    return document(metadata=metadata, **{node: {"type": "parallel"}})


async def test_each_change_is_a_version_and_a_dropped_one_leaves_no_blob(tmp_path, monkeypatch):
    monkeypatch.setattr(definitions, "MAX_VERSIONS", 3)
    async with served(tmp_path) as site:
        admin, large = site.local(), {"notes": "x" * SPILL_SIZE}
        documents = [document(**{name: {"type": "parallel", "set": large}}) for name in "abcd"]
        assert [(await admin.publish(documents[0])).version for _ in range(2)] == [1, 1]
        racing = await asyncio.gather(*map(admin.publish, documents[1:]))
        nodes = dict(zip([each.version for each in racing], "bcd", strict=True))
        assert [each.version for each in await admin.versions("flow")] == [4, 3, 2]
        for version, node in (*nodes.items(), (None, nodes[4])):
            assert [each.id for each in (await admin.workflow_graph("flow", version)).nodes] == [node]
        with pytest.raises(cellmesh.NotFound, match="version 1"):
            await admin.workflow_graph("flow", 1)
        assert len([name async for name in site.storage.blobs.names(definitions.FOLDER)]) == 3


async def test_an_earlier_version_keeps_its_level(tmp_path):
    async with served(tmp_path) as site:
        await site.local().publish(flow("plan", placement={"clearance": "secret"}))
        await site.local().publish(flow("go"))
        [kept] = (await site.storage.store.range(definitions.EARLIER)).items
        keyring = site.storage.keyring
        assert keyring.names[definitions.Envelope.decode(kept.value, kept.key).rank] == "secret"
