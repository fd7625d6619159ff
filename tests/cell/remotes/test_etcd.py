"""Remotes whose stores are etcd."""

from tests.support.etcd import Etcd
from tests.support.remotes import admit, join, lending, parent, side
from tests.support.runs import until


async def test_variables_an_output_notices_and_a_cancel_cross(tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        async with side(tmp_path / "far", {"store": f"{etcd.address}/far"}) as far:
            settings = lending(await admit(far, tmp_path), poll_seconds=0.1)
            async with side(tmp_path / "near", settings | {"store": f"{etcd.address}/near"}) as near:
                assert (await join(near, far.url)).warning is None
                run = await near.begin(parent("ship", live_variables=["stage"]))
                child = await near.attached(run)
                await near.parked(run)
                await far.answer(child)
                assert await until(lambda: near.client.variables(run)) == {"stage": "packed"}
                await far.answer(child, "parcel")
                assert (await near.finish(run)).output == "parcel"

                run = await near.begin(parent())
                child = await near.attached(run)
                await near.client.cancel(run)
                assert (await near.finish(run)).status == (await far.client.get(child)).status == "cancelled"
                await until(lambda: any("/notices/" in path and status == 204 for path, status in near.seen))
        for name, kept in (("near", run), ("far", child)):
            assert kept in etcd.control("get", "--prefix", "--keys-only", f"{name}/")
