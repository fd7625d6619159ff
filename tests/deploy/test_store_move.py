"""A mesh that moves to another store goes on there, and nowhere else."""

from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import pytest

import cellmesh
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected, for_repair
from cellmesh.cell.home.folder import Home
from cellmesh.cell.runtime import store_move
from cellmesh.cell.runtime.cell import Cell, embedded_identity
from cellmesh.cell.service.identity import credentials
from cellmesh.cell.service.identity.credentials import Kind
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.marker import Left
from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import Put, Space, StoreError, scan
from tests.cell.service.test_changes import flow, process
from tests.coordinator.lifecycle.test_cold_records import move as move_to_cold
from tests.deploy.test_unannounced_restore import copy_store
from tests.support.cli import Cli
from tests.support.etcd import Etcd
from tests.support.runs import until
from tests.support.upkeep import upkept

TAKES_TWO = """
metadata: {name: takes, output: '${{ [nodes.one, nodes.two] }}'}
nodes:
  go: {type: inbox, agent: go}
  one: {type: inbox, agent: desk}
  two: {type: inbox, agent: desk}
edges: [{from: go, to: one}, {from: one, to: two}]
"""


async def moved(folder, target):
    async with for_repair(Home(folder / "home"), configure(), Left) as storage:
        return await store_move.move(storage, target, str(folder / "new.db"), print)


@asynccontextmanager
async def bare_store(file):
    store = await open_store(str(file))
    try:
        yield store
    finally:
        await store.close()


@pytest.fixture
async def target(tmp_path):
    async with bare_store(tmp_path / "new.db") as store:
        yield store


async def callers(folder, store):
    async with cellmesh.open(folder / "home", store=str(folder / store)) as mesh:
        return [each.name for each in await mesh.callers()]


async def test_a_mesh_that_began_on_sqlite_goes_on_in_etcd(tmp_path):
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")
    async with upkept(tmp_path) as mesh:
        for _ in range(500):  # A new etcd is far behind these revisions.
            await mesh.store.commit([Put("busy", b"")])
    async with upkept(tmp_path) as mesh:
        cold = await mesh.echo(correlation="customer-1")
        await move_to_cold(mesh)
        archived = await mesh.echo()
        await mesh.archive()
        parked = await mesh.start(TAKES_TWO, key="order-1")
        await until(partial(mesh.entries, parked, "waiting"))
        await mesh.client.send("desk", "before")
        await mesh.client.add_caller("shop")
        await mesh.client.publish(flow("lax"))
        schedule = await mesh.client.save_schedule("yearly", "x", "@yearly")
        kept, sealed = await mesh.checkpoint(), await mesh.echo()
    copy_store(tmp_path / "home/store.db", tmp_path / "backup.db")

    with Etcd(tmp_path / "etcd") as etcd:
        said = cli("store", "move", etcd.address).stdout
        assert etcd.address in said and str(tmp_path / "home/blobs") in said
        assert etcd.address in cli("runs", status=2).stderr
        async with upkept(tmp_path, etcd.address) as mesh:
            assert [each.name for each in await mesh.client.callers()] == ["shop"]
            assert await mesh.client.schedules() == [schedule]
            assert await mesh.start(TAKES_TWO, key="order-1") == parked
            for agent, body in (("desk", "after"), ("go", None)):
                await mesh.client.send(agent, body)
            assert (await mesh.finish(parked)).output == ["before", "after"]
            for run in (cold, archived, sealed):
                assert (await mesh.finish(run)).status == "completed"
            assert (await mesh.client.erase(correlation="customer-1")).runs == [cold]
            await mesh.client.remove_caller("shop")
            found = await mesh.audit(kept)
            assert (found.verdict, found.runs, found.admin_faults) == ("complete", 4, [])
            assert [each.subject for each in found.admin if each.act == "move_store"] == [etcd.address]

    async with cellmesh.open(tmp_path / "home", store=str(tmp_path / "backup.db")) as stale:
        assert (await stale.get(parked)).status in ("held", "completed")  # By whether it was archived.


def test_an_address_that_lacks_its_scheme_is_not_taken_for_a_file(tmp_path):
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")
    cli("admin", "callers", "add", "shop")
    for address in ("127.0.0.1:2379", "one:2379,two:2379/mesh", "etcd:/one"):
        assert "write etcd://HOST:PORT" in cli("store", "move", address, status=2).stderr
    (tmp_path / "cell.yaml").write_text("store: one:2379")
    assert "write etcd://HOST:PORT" in cli("runs", "--config", "cell.yaml", status=2).stderr
    assert "shop" in cli("admin", "callers", "list").stdout


def test_a_home_makes_no_new_store_in_place_of_one_that_has_moved(tmp_path):
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")
    cli("admin", "callers", "add", "shop")
    cli("store", "move", "new.db")
    (tmp_path / "home/store.db").unlink()
    assert f"to {tmp_path / 'new.db'}:" in cli("admin", "callers", "add", "stray", status=2).stderr
    cli("store", "move", "home/store.db", "--store", "new.db")
    assert "shop" in cli("admin", "callers", "list").stdout


async def test_a_move_that_dies_at_any_commit_leaves_at_most_one_store_open(tmp_path):
    class Killed(Exception):
        pass

    async def opens(folder, store):
        try:
            async with connected(Home(folder / "home"), configure(store=str(folder / store))):
                return True
        except StoreError as error:
            assert "move" in str(error)
            return False

    seen = set()
    for allowed in count(1):
        (folder := tmp_path / str(allowed)).mkdir()
        async with process(folder) as admin:
            await admin.add_caller("shop")
        async with bare_store(folder / "new.db") as target:
            commit, left = target.commit, iter(range(allowed))

            def mortal(*given, commit=commit, left=left):
                if next(left, None) is None:
                    raise Killed
                return commit(*given)

            target.commit = mortal
            try:
                await moved(folder, target)
                break
            except Killed:
                target.commit = commit
            seen.add(state := (await opens(folder, "home/store.db"), await opens(folder, "new.db")))
            if state[0]:  # The mesh may go on meanwhile.
                async with process(folder) as admin:
                    await admin.remove_caller("shop")
            assert (await moved(folder, target)).keys and not (await moved(folder, target)).keys
        assert await callers(folder, "new.db") == ([] if state[0] else ["shop"])
        assert not await opens(folder, "home/store.db")
    assert seen == {(True, False), (False, False)}


async def test_what_revisions_tell_is_kept(tmp_path, target):
    async with process(tmp_path) as old:
        for key in (
            "mail/run/ff",
            "mail/run/00",
            "sealed/0/new",
            "sealed/0/old",
            "sealed/0/old",
            "turn/ledger",
        ):
            last = await old.store.commit([Put(key, b"")])
    await moved(tmp_path, target)
    async with connected(Home(tmp_path / "home"), configure(store=str(tmp_path / "new.db"))) as new:
        later, earlier = [item.created async for item in scan(new.store, keys.MAIL)]
        assert last < earlier < later and await new.store.get("turn/ledger") is None
        assert [keys.needs_tidying(item) async for item in scan(new.store, keys.SEALED)] == [False, True]


async def test_people_stay_signed_in_and_those_who_were_removed_do_not(tmp_path, target):
    async with process(tmp_path) as old:
        await old.add_caller("shop", scopes=["read"])
        secrets = []
        for name, kind, caller in [
            ("ann", Kind.SESSION, None),
            ("ann", Kind.KEY, "shop"),
            ("bob", Kind.SESSION, None),
        ]:
            await old.save_person(name)
            secrets.append(
                (await credentials.issue(old.storage, kind, "default", name, 600, caller=caller), kind)
            )
        await old.remove_person("bob")
        await old.save_person("bob")
    await moved(tmp_path, target)
    async with connected(Home(tmp_path / "home"), configure(store=str(tmp_path / "new.db"))) as new:
        assert [bool(await credentials.find(new, *each)) for each in secrets] == [True, True, False]


@pytest.mark.parametrize("cause", ["is not empty", "was written to", "quota"])
async def test_a_move_that_is_refused_leaves_the_mesh_its_store(tmp_path, target, cause):
    async with process(tmp_path) as admin:
        await admin.add_caller("shop")

        async def space():
            await admin.save_person("ann")
            return Space(7, 10) if cause == "quota" else None

        target.space = space
        if cause == "is not empty":
            await target.commit([Put("theirs", b"")])
        with pytest.raises(StoreError, match=cause):
            await moved(tmp_path, target)
    assert await callers(tmp_path, "home/store.db") == ["shop"]


async def test_no_cell_runs_on_both_sides_of_a_move(tmp_path, target):
    home, config = Home(tmp_path / "home").create(), configure(lease_ttl=2)
    async with connected(home, config) as storage:
        async with Cell(home, config, storage, embedded_identity(home, config)).running():
            with pytest.raises(cellmesh.Conflict, match="is running on this store"):
                await moved(tmp_path, target)
        await moved(tmp_path, target)
        with pytest.raises(StoreError, match="has moved"):
            async with Cell(home, config, storage, embedded_identity(home, config)).running():
                pass
    async with bare_store(tmp_path / "third.db") as third:
        with pytest.raises(StoreError, match="has moved"):
            await moved(tmp_path, third)
