"""A vote that arrives while only mail has led its run to the approval."""

import asyncio

import pytest

from cellmesh import Conflict
from cellmesh.cell.client.requests import GetBallot
from cellmesh.cell.runtime.membership import Membership
from cellmesh.cell.service.steps import answers
from cellmesh.cell.worker.members import Member
from cellmesh.coordinator.runs import posting
from tests.support.runs import PATIENCE, until
from tests.support.waits import site_fixture  # noqa: F401

ASK = "{type: human_approval, approvers: [ada]}"
FLOW = f"""
nodes: {{first: {ASK}, second: {ASK}, beside: {ASK}}}
edges: [{{from: first, to: second}}]
"""


@pytest.fixture
async def behind(site, monkeypatch):
    """A live cell that has not read the vote on `first`. Gives the run, the voter and the loads from here."""
    ada, run = site.person("ada"), await site.start(FLOW)
    await site.reached(run, "waiting", 2)
    await site.down()
    await site.client.approve(run, ada, node="first")
    idle = await Membership.join(site.storage.store, Member(name="idle", certificate=b""), 60)
    loads, load = [], posting.load_state

    async def counted(storage, run):
        loads.append(projected := await load(storage, run))
        return projected

    monkeypatch.setattr(posting, "load_state", counted)
    monkeypatch.setattr(answers, "CATCH_UP_SECONDS", PATIENCE)
    yield run, ada, loads
    await idle.leave()


async def test_it_waits_for_the_journal_and_loads_the_run_once_more(site, behind):
    run, ada, loads = behind
    asking = asyncio.create_task(site.client.call(GetBallot(run, node="second")))
    await until(lambda: loads)
    await site.up()
    assert (await asking).attempt == 1
    assert len(loads) == 2
    await site.client.approve(run, ada, node="second")
    await site.client.approve(run, ada, node="beside")
    assert (await site.finish(run)).status == "completed"


async def test_it_is_refused_at_the_limit_after_one_load(site, behind, monkeypatch):
    run, ada, loads = behind
    monkeypatch.setattr(answers, "CATCH_UP_SECONDS", 0.2)
    with pytest.raises(Conflict, match="as far as 'second' yet: send this again later"):
        await site.client.approve(run, ada, node="second")
    assert len(loads) == 1


async def test_a_vote_or_a_handle_for_another_step_does_not_wait(site, behind, monkeypatch):
    run, ada, _ = behind
    monkeypatch.setattr(answers, "CATCH_UP_SECONDS", None)
    async with asyncio.timeout(PATIENCE):
        (step,) = [each for each in (await site.client.get(run)).steps if each.node == "beside"]
        assert (await site.client.view_step(step.handle)).ballot is not None
        await site.client.approve(run, ada, node="beside")
