"""Who may vote: not whoever reran the run, and not whoever has lost the role or been removed."""

import pytest

import cellmesh
from cellmesh.journal.certificates import Purpose
from tests.coordinator.reruns.test_reruns import chain
from tests.support.api import QUICK, document, served
from tests.support.runs import PATIENCE, until, write
from tests.support.waits import site_fixture  # noqa: F401

TWO = "{type: human_approval, approvers: [role:finance], two_person: true}"


async def rerun_by(site, run, name):
    await site.client.cancel(run)
    await site.finish(run)
    return (await site.client.rerun(run, initiator=name)).id


async def test_everyone_who_reran_a_run_is_its_initiator(site):
    people = {name: site.person(name, "finance") for name in "abcde"}
    run = await site.start(chain(ask=TWO), initiator="a")
    for name in "bc":
        run = await rerun_by(site, run, name)
    await site.reached(run, "waiting")
    for name in "abc":
        with pytest.raises(cellmesh.ClientError, match=f"{name} started this run"):
            await site.client.approve(run, people[name])
    for name in "de":
        await site.client.approve(run, people[name])
    ended = await site.finish(run)
    assert (ended.status, ended.initiator, ended.rerun_by) == ("completed", "a", ("b", "c"))
    assert [each.id for each in (await site.client.runs(initiator="c")).runs] == [run]


@pytest.mark.parametrize("nobody", [False, True])
async def test_a_child_inherits_who_reran_its_parent_as_it_does_the_initiator(site, nobody):
    write(site.folder, chain(ask=TWO), "child")
    call = f"{{type: subgraph, workflow: child.yaml{', initiator: none' * nobody}}}"
    person = site.person("b", "finance")
    run = await rerun_by(site, await site.start(chain(call=call), anonymous=True), "b")
    child = await site.child(run)
    await site.reached(child, "waiting")
    handle = (await site.client.get(child)).steps[0].handle
    answer = await site.client.resume_step(handle, outcome="rejected", person=person)
    assert answer.reply == ("resumed" if nobody else "refused")
    await site.client.cancel(run)
    await site.finish(run)
    assert (await site.client.verify(run)).verdict == "complete"


async def test_a_rerun_needs_the_scope_of_a_start(tmp_path):
    async with served(tmp_path) as api:
        old = await api.local().wait((await api.local().start(QUICK)).id, PATIENCE)
        admin = await api.client("admin", scopes=["read", "admin"])
        for workflow in (None, QUICK):
            with pytest.raises(cellmesh.ClientError, match="needs the scope `drive`"):
                await admin.rerun(old.id, workflow=workflow)


@pytest.mark.parametrize("by_handle", [False, True])
@pytest.mark.parametrize("over_http", [False, True])
async def test_a_signed_vote_counts_only_by_what_its_voter_is_now(tmp_path, over_http, by_handle):
    async with served(tmp_path) as api:
        admin = api.local()
        client = await api.client("shop") if over_http else admin
        api.home.enroll(Purpose.PERSON, "clerk", roles=["finance", "audit"])
        clerk = api.home.person_identity("clerk")

        async def counts(*approvers):
            run = (await client.start(document(ask={"type": "human_approval", "approvers": approvers}))).id

            async def waiting():
                return (await client.get(run)).steps

            [step] = await until(waiting)
            try:
                if by_handle:
                    answer = await client.resume_step(step.handle, outcome="approved", person=clerk)
                    return answer.reply == "resumed"
                await client.approve(run, clerk)
            except cellmesh.ClientError:
                assert "vote" not in [entry.kind async for entry in client.journal(run)]
                return False
            return True

        await admin.save_person("clerk", blocked=False)
        assert await counts("role:finance")
        await admin.save_person("clerk", roles=["audit", "board"])
        assert not await counts("role:finance")
        assert not await counts("role:board")
        assert await counts("role:finance", "role:audit")
        assert await counts("role:finance", "clerk")
        await admin.remove_person("clerk")
        assert not await counts("role:audit")
        assert not await counts("clerk")
        await admin.save_person("clerk")
        assert not await counts("role:audit")
        await admin.save_person("clerk", roles=["finance"])
        assert await counts("role:finance")


async def test_a_vote_that_was_acknowledged_with_no_cell_running_stands(site):
    clerk = site.person("clerk", "finance")
    await site.client.save_person("clerk", roles=["finance"])
    run = await site.start(chain(ask="{type: human_approval, approvers: [role:finance]}"))
    await site.parked(run)
    await site.down()
    await site.client.approve(run, clerk)
    await site.client.remove_person("clerk")
    await site.up()
    assert (await site.finish(run)).status == "completed"
