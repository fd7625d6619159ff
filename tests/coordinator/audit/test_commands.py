"""`export`, `verify`, `redact`, `rotate` and `revoke`, on real runs."""

import asyncio
import re

import pytest

from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.home.folder import Home, HomeError
from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.journal.certificates import Purpose
from tests.support.cli import Cli
from tests.support.journals import unpacked
from tests.support.runs import opened
from tests.support.skills import COMMON

SECRET = "customer-4711@example.org"
FLOW = """
nodes:
  look: {type: skill, skill: echo, input: {value: "${{ input.who }}"}}
  tell: {type: skill, skill: echo, input: {value: "Dear ${{ nodes.look }}"}}
edges: [{from: look, to: tell}]
"""
APPROVAL = "nodes: {ask: {type: human_approval, approvers: [treasurer]}}"


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path, CELLMESH_HOME=tmp_path / "home")


async def finished(folder):
    async with opened(folder, COMMON) as bench:
        return (await bench.run(FLOW, {"who": SECRET})).id


async def exported(folder, run):
    async with opened(folder) as bench:
        return verify(await bench.client.export(run), bench.home.trust())


async def test_an_export_verifies_with_the_root_alone_and_a_damaged_one_exits_1(cli, tmp_path):
    cli("export", await finished(tmp_path), "-o", "run.bundle")
    (tmp_path / "home/root.pub").rename(tmp_path / "root.pub")
    found = cli.json("verify", "run.bundle", "--root", "root.pub", "--report", "run.html")
    assert found["verdict"] == "complete" and "the rules were followed" in (tmp_path / "run.html").read_text()
    (tmp_path / "cut.bundle").write_bytes((tmp_path / "run.bundle").read_bytes()[:-9])
    assert cli("verify", "cut.bundle", "--root", "root.pub", status=1).stdout.startswith("invalid\n")
    assert "root.pub" in cli("verify", "run.bundle", status=2).stderr


async def test_redaction_in_an_export_leaves_the_store_alone_and_redact_does_not(cli, tmp_path):
    run = await finished(tmp_path)
    cli("export", run, "-o", "run.bundle", "--redact-node", "look")
    assert SECRET.encode() not in unpacked((tmp_path / "run.bundle").read_bytes())
    assert "could not be derived again" in cli("verify", "run.bundle", status=1).stdout
    cli("redact", run, "--dry-run")
    assert (await exported(tmp_path, run)).verdict is Verdict.COMPLETE
    cli("redact", run, "--text", SECRET)
    async with opened(tmp_path) as bench:
        data = await bench.client.export(run)
        assert (await bench.client.get(run)).output is None
    assert SECRET.encode() not in data and verify(data, bench.home.trust()).verdict is Verdict.REDACTED
    await finished(tmp_path)
    cli("export", "--all", "-o", "all.export")
    found = cli("audit", "all.export", "--root", "home/root.pub").stdout.splitlines()
    assert [line.split() for line in found if line.startswith("redacted")] == [["redacted", run]]
    wrong = cli("audit", "all.export", "--root", "home/root.pub", "--since", "home/root.pub", status=2)
    assert "is not a checkpoint" in wrong.stderr


async def test_a_command_that_no_cell_offers_says_that_it_passes_the_url_by(tmp_path):
    run = await finished(tmp_path)
    cli = Cli(tmp_path, CELLMESH_HOME=tmp_path / "home", CELLMESH_URL="unused")
    assert "not to CELLMESH_URL" in cli("redact", run, "--dry-run").stderr


async def test_a_key_that_is_revoked_again_keeps_its_place_and_its_one_record(cli, tmp_path):
    await finished(tmp_path)
    places = []
    for _ in range(2):
        cli("rotate", "cell", "local")
        places.append(cli.json("revoke", "cell", "local", "--retired")["place"])
    assert cli.json("revoke", "cell", "local", "--retired")["place"] == places[1] > places[0]
    assert re.findall(r"\bplace\W+(\d+)", cli("admin", "log", "--json").stdout) == [*map(str, places[::-1])]


async def test_old_runs_verify_after_every_key_is_rotated_and_revoked(cli, tmp_path):
    old = await finished(tmp_path)
    cli("export", old, "-o", "early.bundle")
    cli("rotate", "cell", "local")
    (held,) = cli.json("revoke", "cell", "local", "--retired")["files"]
    cli("rotate", "ledger")
    cli("revoke", "ledger", "--retired")
    cli("rotate", "root")
    cli("revoke", "root")
    new = await finished(tmp_path)
    cli("export", "--all", "-o", "all.export")
    for run in (old, new):
        report = await exported(tmp_path, run)
        assert (report.verdict, report.anchored) == (Verdict.COMPLETE, True)
    # Nothing in the earlier export shows that its run was sealed in time.
    early = ("verify", "early.bundle", "--root", "home/root.pub", "--revocations", held)
    assert cli.json(*early, status=1)["verdict"] == "untrusted_key"


async def test_a_live_mesh_refuses_a_revoked_approver_and_takes_the_new_key(cli, tmp_path):
    home = Home(tmp_path / "home").create()
    home.enroll(Purpose.PERSON, "treasurer")
    stolen = home.person_identity("treasurer")
    async with opened(tmp_path) as bench:
        run = await bench.start(APPROVAL)
        await bench.step(run, "approval")
        await asyncio.to_thread(cli, "revoke", "person", "treasurer")
        with pytest.raises(HomeError, match="revoked"):
            home.person_identity("treasurer")
        await asyncio.to_thread(cli, "rotate", "person", "treasurer")
        with pytest.raises(ClientError, match="revoked"):
            await bench.client.approve(run, stolen)
        await bench.client.approve(run, home.person_identity("treasurer"))
        assert (await bench.finish(run)).status == "completed"
