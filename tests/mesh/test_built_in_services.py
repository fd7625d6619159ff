"""All steps of a mesh see one built-in database and bucket, whichever homes its cells have."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

from cellmesh.journal.records import Kind
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.runs import until, write

COUNT = """
metadata: {name: count, output: "${{ [nodes.total.rows[0].n, size(nodes.list.objects)] }}"}
nodes:
  table: {type: service_call, service: data, op: execute, sql: create table if not exists t (n)}
  add: {type: service_call, service: data, op: execute, sql: insert into t values (1)}
  total: {type: service_call, service: data, op: query, sql: select count(*) as n from t}
  put: {type: service_call, service: storage, op: put, input: {key: "${{ run.id }}", text: x}}
  list: {type: service_call, service: storage, op: list}
edges:
  - {from: table, to: add}
  - {from: add, to: total}
  - {from: total, to: put}
  - {from: put, to: list}
"""


def copy_home(cells, name, source=None):
    return shutil.copytree(source or cells.home.path, cells.folder / name)


async def count(cells):
    return (await cells.run(COUNT)).output


async def waits(cells, cause):
    run = await cells.start(COUNT)

    async def says():
        return any(cause in step.why for step in (await cells.client.get(run)).steps)

    await until(says)
    return run


async def claim(cells, home):
    cli = Cli(cells.folder, CELLMESH_HOME=home, CELLMESH_STORE=cells.store, CELLMESH_BLOBS=cells.blobs)
    return await asyncio.to_thread(cli.json, "services", "claim")


async def test_cells_with_homes_of_their_own_share_one_and_a_copy_serves_once_claimed(etcd_cells):
    cells = etcd_cells
    homes = {name: copy_home(cells, name) for name in "ab"}
    first = await cells.add("a", "--home", homes["a"], config={"cost": 5})
    assert await count(cells) == [1, 1]
    copy = copy_home(cells, "c", homes["a"])
    await asyncio.gather(cells.add("b", "--home", homes["b"]), cells.add("c", "--home", copy))
    for n in (2, 3, 4):  # The cheaper cells are not even tried.
        run = await cells.start(COUNT)
        assert (await cells.finish(run)).output == [n, n]
        assert not await cells.entries(run, Kind.FAILED)

    first.terminate()
    await first.exit_status()
    run = await waits(cells, str(homes["a"] / "services"))
    [unused] = (await claim(cells, copy))["unused"]
    assert unused.startswith(str(homes["a"]))
    assert (await cells.finish(run)).output == [2, 2]
    assert [each.name for each in (homes["b"] / "services").iterdir()] == ["id"]

    shutil.copytree(copy / "services", homes["b"] / "services", dirs_exist_ok=True)
    await claim(cells, homes["b"])

    async def advertised():
        folders = (await cells.members())["b"].folders.values()
        return {each.token for each in folders} == {(copy / "services/id").read_text()}

    await until(advertised)
    assert await count(cells) == [3, 3]


async def test_files_in_several_homes_stop_the_steps_until_one_is_claimed(etcd_cells):
    cells = etcd_cells
    homes = [copy_home(cells, name) for name in "ab"]
    for rows, home in enumerate(homes, 1):
        (home / "services/data").mkdir(parents=True)
        with closing(sqlite3.connect(home / "services/data/default.sqlite")) as database, database:
            database.execute("create table t (n)")
            database.executemany("insert into t values (?)", [[1]] * rows * 10)
    a, _ = [await cells.add(home.name, "--home", home) for home in homes]
    run = await waits(cells, "files in several folders")
    await claim(cells, homes[1])
    assert (await cells.finish(run)).output == [21, 1]
    a.terminate()
    await a.exit_status()
    await a.spawn().ready()
    assert await count(cells) == [22, 2]


def test_a_lone_home_keeps_them_when_it_is_copied_and_when_its_store_moves(tmp_path, lone_etcd):
    write(tmp_path, COUNT, "count")
    cli = Cli(tmp_path)
    assert cli.json("run", "count.yaml")["output"] == [1, 1]
    home = shutil.copytree(cli.home, tmp_path / "copy")
    copy = Cli(tmp_path, CELLMESH_HOME=home)
    assert copy.json("run", "count.yaml")["output"] == [2, 2]
    assert cli.json("run", "count.yaml")["output"] == [2, 2]
    store = f"{lone_etcd.address}/moved-services"
    copy("store", "move", store)
    moved = Cli(tmp_path, CELLMESH_HOME=home, CELLMESH_STORE=store, CELLMESH_BLOBS=home / "blobs")
    assert moved.json("run", "count.yaml")["output"] == [3, 3]


def test_a_cell_that_cannot_write_names_the_setting_and_works_with_it(tmp_path):
    write(tmp_path, COUNT, "count")
    cli = Cli(tmp_path)
    cli("init")
    (cli.home / "services").touch()  # Unlike a mode, this also stops root.
    assert "set `services.folder`" in cli("run", "count.yaml", status=1).stderr
    (tmp_path / "cell.yaml").write_text("services: {folder: state}")
    assert cli.json("run", "count.yaml", "--config", "cell.yaml")["output"] == [1, 1]
    assert cli.json("services", "claim", "--config", "cell.yaml")["folder"] == str(tmp_path / "state")


async def test_a_folder_that_is_lost_beside_its_store_is_not_taken_for_empty(tmp_path):
    async with mesh(tmp_path) as cells:
        await cells.add("a")
        assert await count(cells) == [1, 1]
        folder = cells.home.path / "services"
        backup = shutil.copytree(folder, tmp_path / "backup")
        shutil.rmtree(folder)
        run = await waits(cells, "moved or lost")
        shutil.rmtree(folder)
        backup.rename(folder)
        assert (await cells.finish(run)).output == [2, 2]
