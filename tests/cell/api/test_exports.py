"""A bundle is streamed over HTTP."""

import base64
import random

import pytest

import cellmesh
from cellmesh.cell.client.requests import Export
from cellmesh.cell.service.runs.exports import MAX_LARGE_EXPORTS
from cellmesh.cell.service.service import Service
from cellmesh.journal.encoding import Malformed
from cellmesh.placement.ladder import Candidate
from tests.support.api import QUICK, served

LARGE = base64.b64encode(random.Random(0).randbytes(1_000_000)).decode()


async def ended(client, value):
    return (await client.wait((await client.start(QUICK, value)).id)).id


async def test_a_cell_serves_only_so_many_large_exports_at_once(tmp_path):
    async with served(tmp_path) as site:
        client, service = await site.client("shop"), Service(site.storage, site.cell, Candidate("api"))
        large, small = await ended(client, LARGE), await ended(client, 1)
        stalled = [
            await service.perform(Export(large), "default", None, None) for _ in range(MAX_LARGE_EXPORTS)
        ]
        with pytest.raises(cellmesh.Overloaded, match="large runs"):
            await client.export(large)
        assert (await client.verify(small)).verdict == "complete"
        for chunks in stalled:
            await chunks.aclose()
        chunks = [chunk async for chunk in client.export_chunks(large)]
        assert len(chunks) > 1 and cellmesh.verify(chunks, site.home.trust()).verdict == "complete"


async def test_an_export_that_fails_half_way_is_an_error_and_not_a_short_bundle(tmp_path, monkeypatch):
    async def failing(pieces, revocations):
        for _ in range(3):
            yield b"chunk"
        raise Malformed("a blob has been changed")

    async with served(tmp_path) as site:
        run = await ended(client := await site.client("shop"), 1)
        with monkeypatch.context() as patch:
            patch.setattr("cellmesh.coordinator.ledger.export.bundled", failing)
            with pytest.raises(cellmesh.Unavailable):
                await client.export(run)
            with pytest.raises(cellmesh.Conflict, match="a blob has been changed"):
                await site.local().export(run)
