"""The callers, people, remotes and links that the release of format 1 stored still work after the upgrade."""

import io
import json
from pathlib import Path

import cellmesh
from cellmesh.coordinator.audit.period import audit
from cellmesh.coordinator.ledger.export import export_all
from tests.support.api import served
from tests.support.people import Visit
from tests.support.released import run_released


async def test_the_root_signs_and_records_them(tmp_path):
    secret, link = json.loads(run_released(1, tmp_path, Path(__file__).with_name("make_format_1_grants.py")))
    async with (
        served(tmp_path) as site,
        cellmesh.connect(site.url, client_id="shop@acme", client_secret=secret) as shop,
    ):
        assert (await shop.acting_for("ann").me()).roles == ("finance",)
        assert [each.clearance for each in (*await shop.callers(), *await shop.people())] == ["secret"] * 2
        assert [each.name for each in await shop.remotes()] == ["far"]
        assert "cellmesh_" in str([each.cookies for each in (await Visit(site.http).submit(link)).history])
        assert len((await shop.admin_log(act="adopt")).records) == 3
        await export_all(site.storage, file := io.BytesIO(), site.storage.ledger_key())
    found = audit(io.BytesIO(file.getvalue()), site.home.trust(), None)
    assert (found.verdict, [each.judged for each in found.removed]) == ("complete", [False])
    assert [(each.act, each.tenant, each.subject) for each in found.admin] == [
        *(("adopt", "acme", name) for name in ("ann", "shop", "far")),
        ("upgrade", None, "store"),
    ]
