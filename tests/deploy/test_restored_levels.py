"""What a cell is not cleared to take back after a restore comes back with the first cell that is."""

import pytest

from cellmesh.cell.client.errors import NotFound
from cellmesh.cell.runtime import recovery
from cellmesh.journal.store.contract import Unavailable
from tests.deploy.test_restore import Site, archived, chain, step
from tests.support.cells import mesh


def at(level, *nodes):
    return f"metadata: {{name: {level}, placement: {{clearance: {level}}}}}\n" + chain(*nodes)


async def test_higher_runs_come_back_while_a_lower_cell_works(tmp_path):
    site = Site(tmp_path, None)
    async with mesh(tmp_path) as cells:
        await cells.add("high", "--clearance", "secret")
        began = await cells.start(at("secret", step(size=50_000), step("after")))
        await cells.effect(run=began, node="n1")
        site.follow("Back up {}")
        cells.open_gate("after")
        middle = (await cells.run(at("internal", step()))).id
        keyed = (await cells.run(at("secret", step()), key="order-1")).id
        erased = (await cells.run(at("secret", step()), key="order-2", correlation="customer-7")).id
        await archived(cells, began, middle, keyed, erased)
        assert (await cells.client.erase(correlation="customer-7")).complete
    effects = cells.effects()
    site.restore()

    async with mesh(tmp_path) as cells:
        low = await cells.add("low", "--clearance", "public")
        assert "archive/" not in low.log and "for a cell of a higher level: 4" in low.log
        with pytest.raises(NotFound):
            await cells.client.get(keyed)
        with pytest.raises(Unavailable, match="cell of the level 'internal'"):
            await cells.client.erase(correlation="customer-8")
        assert await recovery.release(cells.storage, None) == [began]
        twice = await cells.start(at("secret", step()), key="order-1")

        await cells.add("middle", "--clearance", "internal")
        assert (await cells.finish(middle)).status == "completed"
        for cell in [cells.spawn(name, "--clearance", "secret") for name in ("one", "other")]:
            await cell.ready()
        for run in began, keyed:
            assert (await cells.finish(run)).status == "completed"
        assert (await cells.storage.journal(erased)).redacted
        assert (await cells.client.get(twice)).status == "held"
        assert await cells.start(at("secret", step()), key="order-1") == keyed
        assert cells.effects() == effects
        assert (await cells.run(at("secret", step()), key="order-2")).id != erased
        assert (await cells.client.erase(correlation="customer-8")).complete
        await cells.client.cancel(twice)
        await recovery.release(cells.storage, None)
        await cells.finish(twice)
        site.cli("export", "--all", "-o", "all.export")
        assert "complete: 6 runs" in site.cli("audit", "all.export", "--root", "home/root.pub").stdout
