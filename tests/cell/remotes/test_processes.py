"""Two meshes of real cell processes, joined and audited through the command line."""

import asyncio

from tests.support.api import document
from tests.support.cells import mesh
from tests.support.cli import Cli
from tests.support.remotes import admit, lending, parent
from tests.support.runs import until

WORK = document(
    "work",
    [{"from": "first", "to": "ask"}],
    {"output": "${{ nodes.ask }}"},
    first={"type": "skill", "skill": "work"},
    ask={"type": "inbox", "link": True},
)


async def test_a_child_outlives_the_death_of_either_mesh_and_an_audit_follows_it(tmp_path):
    async def attached(run):
        return (await near.step(run, "child")).remote_run

    async def command(*words, **options):
        return await asyncio.to_thread(cli.json, *words, **options)

    cli = Cli(tmp_path)
    for name in ("near", "far"):
        (tmp_path / name).mkdir()
    async with mesh(tmp_path / "near") as near, mesh(tmp_path / "far") as far:
        config = lending(await admit(far, tmp_path), poll_seconds=0.2, silences=5)
        await far.client.publish(WORK)
        here, there = near.spawn("a", config=config, lease=3), far.spawn("b", lease=3)
        await here.ready(), await there.ready()
        place = ("--home", near.home.path, "--config", near.folder / "a.json")
        remote = ("far", "--address", there.url, "--caller", "near", "--secret", "partner")
        assert (await command("admin", "remotes", "save", *remote, *place))["warning"] is None
        run, doomed = [(await near.client.start(parent("work"))).id for _ in range(2)]
        child, dropped = await until(lambda: attached(run)), await until(lambda: attached(doomed))
        await far.step(child, "message"), await far.step(dropped, "message")

        there.kill()
        incident = await near.step(run, "held")
        assert child in incident.why and "'far'" in incident.why
        await near.step(doomed, "held")
        here.kill()
        await there.spawn().ready()
        await near.client.resolve(run, "retry")
        await near.client.cancel(doomed)
        await here.spawn().ready()
        assert (await near.finish(doomed)).status == (await far.finish(dropped)).status == "cancelled"
        assert await attached(run) == child

        here.kill()
        await far.client.signal(child, "parcel")
        await far.finish(child)
        await here.spawn().ready()
        assert (await near.finish(run)).output == "parcel"
        assert len((await far.client.runs()).runs) == len(far.effects("ended")) == 2

        (tmp_path / "parent").write_bytes(await near.client.export(run))
        (tmp_path / "child").write_bytes(await far.client.export(child))
    roots = ("--root", near.home.path / "root.pub", "--remote-root", far.home.path / "root.pub")
    report = await command("verify", "parent", "--remote", "child", *roots)
    assert report["verdict"] == "complete"
    assert [(each["run"], each["followed"]) for each in report["remotes"]] == [(child, True)]
