import asyncio
import os
import pty
import subprocess
import sys

import pytest

from cellmesh import Rejected
from tests.support.cli import PATIENCE, PROGRAM, Cli, environment
from tests.support.runs import write
from tests.support.waits import do, site_fixture  # noqa: F401

ASK = """
metadata: {name: refund, output: "${{ nodes.ask.votes }}"}
nodes:
  ask:
    type: human_approval
    approvers: [role:finance]
    title: Refund ${{ input.order }}
    show: {sum: 90}
    form: {type: object, required: [account]}
"""
ANSWERS = ("--answers", '{"account": 4000}')


@pytest.fixture
def cli(site):
    """The command runs in a thread, so that the cell of this process goes on meanwhile."""
    command = Cli(site.folder, CELLMESH_HOME=site.home.path)

    async def call(*arguments, json=False, **options):
        return await asyncio.to_thread(command.json if json else command, *arguments, **options)

    return call


async def asked(site, order="A-7"):
    run = await site.start(ASK, {"order": order})
    await site.reached(run, "waiting")
    return run


async def test_approve_shows_what_it_signs_and_needs_no_name_for_the_only_person(site, cli):
    run = await asked(site, "A-7\x1b[2J")
    assert "cellmesh enroll --person" in (await cli("approve", run, status=2)).stderr
    site.person("clerk@shop", "finance")
    assert "do not fit the form" in (await cli("approve", run, status=2)).stderr
    done = await cli("approve", run, "--comment", "fine", *ANSWERS)
    assert "title: Refund A-7\\x1b[2J" in done.stderr
    assert '"sum": 90' in done.stderr
    assert done.stdout == f"clerk@shop approved ask of run {run}\n"
    vote = {"voter": "clerk@shop", "vote": "approved", "comment": "fine", "answers": {"account": 4000}}
    assert (await site.finish(run)).output == [vote]
    assert "its status is completed" in (await cli("approve", run, status=2)).stderr


async def test_reject_finds_the_approval_in_a_child_while_no_cell_runs(site, cli):
    site.person("first", "finance")
    site.person("second", "finance")
    write(site.folder, ASK, "child")
    run = await site.start("nodes: {call: {type: subgraph, workflow: child.yaml, input: {order: A-7}}}")
    child = await site.child(run)
    await site.reached(child, "waiting")
    await site.down()
    assert "one of first, second" in (await cli("reject", run, status=2)).stderr
    assert f"but at ask of run {child}" in (await cli("reject", run, "pay", "--as", "first", status=2)).stderr
    told = await cli("reject", run, "ask", "--as", "second", json=True)
    assert (told["run"], told["vote"], told["shown"]["title"]) == (child, "rejected", "Refund A-7")
    await site.up()
    assert (await site.finish(run)).status == "refused"


async def test_at_a_terminal_nothing_is_signed_without_a_yes(site):
    site.person("clerk", "finance")
    run = await asked(site)
    await site.down()
    for reply, status, waiting in [(b"n\n", 130, 1), (b"y\n", 0, 0)]:
        keyboard, terminal = pty.openpty()
        with os.fdopen(keyboard, "wb", 0) as typed, os.fdopen(terminal) as stdin:
            typed.write(reply)
            command = [PROGRAM, "approve", run, *ANSWERS, "--home", site.home.path]
            done = subprocess.run(
                command, stdin=stdin, env=environment(), capture_output=True, timeout=PATIENCE
            )
        assert (done.returncode, len((await site.client.get(run)).steps)) == (status, waiting)


async def test_a_vote_does_not_wait_for_a_cell_that_was_killed(site, cli):
    site.person("clerk", "finance")
    await site.down()
    run = await site.start(ASK + "  nap: {type: skill, skill: nap}", {"order": "A-7"})
    (site.folder / "nap.py").write_text(
        "import asyncio, cellmesh\n"
        "async def nap(): await asyncio.Event().wait()\n"
        "async def main():\n"
        "    async with cellmesh.open('home', skills=[nap]): await nap()\n"
        "asyncio.run(main())\n"
    )
    with subprocess.Popen([sys.executable, "nap.py"], cwd=site.folder, env=environment()) as cell:
        try:
            await site.reached(run, "waiting")
        finally:
            cell.kill()
    await cli("approve", run, *ANSWERS)
    assert [step.node for step in (await site.client.get(run)).steps] == ["nap"]


async def test_send_keeps_a_message_and_drops_a_repeat(site, cli):
    await site.down()
    assert (await cli("send", "desk", '{"paid": true}', "--id", "m", json=True))["sent"]
    assert "not repeated" in (await cli("send", "desk", '{"paid": true}', "--id", "m")).stdout
    assert "already used" in (await cli("send", "desk", "7", "--id", "m", status=2)).stderr
    assert "Give JSON" in (await cli("send", "desk", "{paid", status=2)).stderr
    await site.up()
    assert (await site.run("nodes: {take: {type: inbox, agent: desk}}")).output == {"take": {"paid": True}}


async def test_incident_lists_and_resolves(site, cli):
    site.faults = {"pay": [Rejected("card declined")], "mail": [Rejected("no address")]}
    run = await site.start(
        f"nodes: {{pay: {do('pay', 'on_failure: hold')}, mail: {do('mail', 'on_failure: hold')}}}"
    )
    await site.reached(run, "held", 2)
    await site.down()
    listed = (await cli("incident", json=True))["incidents"]
    assert [(each["run"], each["node"], each["error"]) for each in listed] == [
        (run, "pay", "card declined"),
        (run, "mail", "no address"),
    ]
    assert "name one of pay, mail" in (await cli("incident", run, "retry", status=2)).stderr
    assert "go together" in (await cli("incident", run, "supply", status=2)).stderr
    await cli("incident", run, "supply", "--node", "pay", "--output", '{"id": 7}', "--by", "on-call")
    remaining = (await cli("incident", run)).stdout
    assert ("no address" in remaining, "card declined" in remaining) == (True, False)
    await site.up()
    late = await cli("incident", run, "skip", "--attempt", "2", status=None)
    assert "held after attempt 1" in late.stderr
    await cli("incident", run, "retry", "--attempt", str(listed[1]["attempt"]))
    assert (await site.finish(run)).output == {"pay": {"id": 7}, "mail": "mail"}
    assert (await cli("incident")).stdout == "No open incidents\n"
