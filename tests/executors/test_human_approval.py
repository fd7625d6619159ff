import asyncio
import time
from contextlib import suppress

import pytest

from cellmesh import ClientError, Conflict
from cellmesh.cell.home.folder import Home
from cellmesh.coordinator.core.run import MovedOn
from cellmesh.coordinator.core.waits import Expired
from cellmesh.coordinator.runs import clock, posting
from cellmesh.executors.human_approval import MAX_APPROVERS, MAX_REMARKS
from cellmesh.executors.machine import Declined
from cellmesh.journal.certificates import Purpose
from cellmesh.journal.records import Kind, Record
from tests.support.documents import HEAD, text_faults
from tests.support.runs import until
from tests.support.waits import do, site_fixture  # noqa: F401


def asking(settings):
    return f"""
    metadata: {{name: ask, output: "${{{{ nodes.ask.votes }}}}"}}
    nodes:
      ask: {{type: human_approval, {settings}}}
      pay: {do("pay")}
    edges: [{{from: ask, to: pay}}]
    """


async def asked(site, settings, input=None, **options):
    run = await site.start(asking(settings), input, **options)
    await site.reached(run, "waiting")
    return run


async def ballot(site, run, voter, scheme="presence", **changes):
    """A vote on the mesh's word, and the projected run that it was made from."""
    projected = await posting.load_state(site.storage, run)
    (step,) = projected.run.requests()
    detail = {"voter": voter, "scheme": scheme, "shown": step.detail.shown, **changes}
    return projected, Record(Kind.VOTE, clock.now(), step.path, step.attempt, "approved", None, detail, b"{}")


async def test_a_signed_vote_wakes_a_parked_run_and_is_in_the_output(site):
    run = await asked(site, "approvers: [clerk]")
    await site.parked(run)
    assert ((await site.client.get(run)).status, site.calls) == ("waiting", [])
    await site.client.approve(run, site.person("clerk"), comment="fine")
    ended = await site.finish(run)
    assert ended.output == [{"voter": "clerk", "vote": "approved", "comment": "fine", "answers": None}]
    assert site.calls == ["pay"]
    assert [entry.detail["scheme"] for entry in await site.entries(run, "vote")] == ["signature"]


@pytest.mark.parametrize("cell", ["running", "stopped"])
async def test_a_quorum_needs_different_people_so_a_second_vote_of_one_does_not_count(site, cell):
    first, second = site.person("first", "finance"), site.person("second", "finance")
    run = await asked(site, "approvers: [role:finance], quorum: 2")
    if cell == "stopped":
        await site.down()
    await site.client.approve(run, first)
    for again in (site.client.approve, site.client.reject):
        with pytest.raises(Conflict, match="first has already voted"):
            await again(run, first)
    await site.restart()
    assert site.calls == []
    await site.client.approve(run, second)
    assert [vote["voter"] for vote in (await site.finish(run)).output] == ["first", "second"]


@pytest.mark.parametrize("cell", ["running", "stopped"])
async def test_of_votes_cast_at_once_exactly_those_acknowledged_count(site, cell):
    people = [site.person(f"clerk-{n}", "finance") for n in range(4)]
    run = await asked(site, "approvers: [role:finance], quorum: 2")
    if cell == "stopped":
        await site.down()
    voters = [people[0], *people]
    told = await asyncio.gather(*(site.client.approve(run, each) for each in voters), return_exceptions=True)
    assert all(each is None or isinstance(each, Conflict) for each in told)
    await site.restart()
    counted = sorted(vote["voter"] for vote in (await site.finish(run)).output)
    assert counted == [person.name for person, error in zip(voters, told, strict=True) if error is None]
    assert len(set(counted)) == 2


async def test_only_listed_names_and_certified_roles_may_vote(site):
    run = await asked(site, "approvers: [clerk, role:finance]")
    for stranger in (site.person("visitor", "sales"), site.person("finance"), site.person("role:finance")):
        with pytest.raises(Conflict, match="not among the approvers"):
            await site.client.approve(run, stranger)
    assert await site.entries(run, "vote") == []


@pytest.mark.parametrize("cell", ["running", "stopped"])
async def test_a_key_of_another_mesh_is_refused(site, tmp_path, cell):
    other = Home(tmp_path / "other").create()
    other.enroll(Purpose.PERSON, "clerk")
    run = await asked(site, "approvers: [clerk]")
    if cell == "stopped":
        await site.down()
    with pytest.raises(ClientError, match="not issued by the root"):
        await site.client.approve(run, other.person_identity("clerk"))
    assert (await site.step(run, "approval")).node == "ask"


async def test_one_rejection_rejects_whatever_was_approved_before(site):
    run = await asked(site, "approvers: [first, second, third], quorum: 2")
    await site.client.approve(run, site.person("first"))
    await site.client.reject(run, site.person("second"), comment="no receipt")
    ended = await site.finish(run)
    assert (ended.status, ended.error, site.calls) == ("refused", "ask: rejected by second", [])


async def test_a_rejection_can_take_an_edge_that_reads_the_votes(site):
    run = await site.start("""
    nodes:
      ask: {type: human_approval, approvers: clerk, retry: {attempts: 3}, on_failure: hold}
      explain: {type: skill, skill: do, input: {name: explain, value: "${{ nodes.ask.votes[0].comment }}"}}
    edges: [{from: ask, to: explain, case: rejected}]
    """)
    await site.reached(run, "waiting")
    await site.client.reject(run, site.person("clerk"), comment="no receipt")
    assert (await site.finish(run)).output == {"explain": "no receipt"}


async def test_two_person_excludes_the_initiator_and_a_callers_bare_word(site):
    starter = site.person("starter", "finance")
    run = await asked(site, "approvers: [role:finance], two_person: true", initiator="starter")
    with pytest.raises(Conflict, match="started this run"):
        await site.client.approve(run, starter)
    with pytest.raises(Declined, match="needs the proof `presence`"):
        await posting.post(site.storage, *await ballot(site, run, "first", "asserted", roles=["finance"]))
    await posting.post(site.storage, *await ballot(site, run, "first", roles=["finance"]))
    assert site.calls == []
    await site.client.approve(run, site.person("second", "finance"))
    assert len((await site.finish(run)).output) == 2


async def test_two_people_that_cannot_be_found_are_an_error_and_not_an_endless_wait(site):
    ended = await site.run(asking("approvers: [starter, other], two_person: true"), initiator="starter")
    assert ended.error.endswith("needs 2 different people and names 1 besides starter, who started the run")


async def test_proof_signature_takes_nothing_but_the_persons_own_signature(site):
    run = await asked(site, "approvers: [clerk], proof: signature")
    await site.down()
    for scheme, why in [
        ("asserted", "needs the proof"),
        ("presence", "needs the proof"),
        ("signature", "not proven"),
    ]:
        with pytest.raises(Declined, match=why):
            await posting.post(site.storage, *await ballot(site, run, "clerk", scheme))
    await site.client.approve(run, site.person("clerk"))
    await site.up()
    assert (await site.finish(run)).status == "completed"


async def test_a_vote_is_bound_to_what_was_shown_and_a_message_is_no_vote(site):
    settings = (
        'approvers: "${{ input.who }}", title: "Refund ${{ input.sum }}", show: {sum: "${{ input.sum }}"}'
    )
    run = await asked(site, settings + ", description: Check it", {"who": ["clerk", "deputy"], "sum": 90})
    assert (await site.step(run, "approval")).shown == {
        "approvers": ["clerk", "deputy"],
        "title": "Refund 90",
        "description": "Check it",
        "show": {"sum": 90},
        "form": None,
    }
    with pytest.raises(Declined, match="something other than"):
        await posting.post(site.storage, *await ballot(site, run, "clerk", shown=bytes(32)))
    projected, vote = await ballot(site, run, "clerk")
    with pytest.raises(Declined, match="only a person's vote"):
        await posting.post(site.storage, projected, Record(Kind.MESSAGE, vote.time, vote.path, 1, "approved"))


async def test_answers_must_fit_the_form_and_get_its_defaults(site):
    form = "{type: object, required: [sum], properties: {sum: {type: integer}, unit: {default: EUR}}}"
    run, clerk = await asked(site, f"approvers: [clerk], form: {form}"), site.person("clerk")
    for answers in (None, False, {"sum": "many"}):
        with pytest.raises(Conflict, match="do not fit the form"):
            await site.client.approve(run, clerk, answers=answers)
    with pytest.raises(Conflict, match="may take up to"):
        await site.client.approve(run, clerk, answers={"sum": 5, "note": "x" * MAX_REMARKS})
    await site.client.approve(run, clerk, answers={"sum": 5})
    assert (await site.finish(run)).output[0]["answers"] == {"sum": 5, "unit": "EUR"}


async def test_an_approval_that_times_out_is_never_approved(site):
    ended = await site.run(asking("approvers: [clerk], timeout: 50ms"))
    assert (ended.status, site.calls) == ("failed", [])
    assert [entry.outcome for entry in await site.entries(ended.id, "failed")] == ["timeout"]
    with pytest.raises(Conflict):
        await site.client.approve(ended.id, site.person("clerk"))


@pytest.mark.parametrize("in_time", [True, False])
async def test_while_no_cell_runs_the_time_of_the_vote_decides(site, later, in_time):
    run = await asked(site, "approvers: [clerk], timeout: 1h")
    await site.down()
    if in_time:
        await site.client.approve(run, site.person("clerk"))
    later(hours=2)
    if not in_time:
        with pytest.raises(Expired):
            await posting.post(site.storage, *await ballot(site, run, "clerk"))
    await site.up()
    assert (await site.finish(run)).status == ("completed" if in_time else "failed")


async def test_a_late_vote_for_an_earlier_pass_has_moved_on(site):
    run = await site.start("""
    nodes:
      rounds:
        type: climb
        until: iteration == 2
        max_iterations: 2
        body: {nodes: {ask: {type: human_approval, approvers: [first, second]}}}
    """)
    await site.reached(run, "waiting")
    late = await ballot(site, run, "second")
    await site.client.approve(run, site.person("first"))
    await site.reached(run, "waiting", 2)
    with pytest.raises(MovedOn):
        await posting.post(site.storage, *late)
    assert (await site.step(run, "approval")).node == "rounds[2]/ask"
    await site.client.approve(run, site.person("first"))
    await site.finish(run)
    assert await site.nodes(run, "vote") == ["rounds[1]/ask", "rounds[2]/ask"]


async def test_a_vote_that_races_a_timeout_and_a_cancel_is_acknowledged_only_if_it_counted(site):
    clerk = site.person("clerk")

    async def race(number):
        run = await asked(site, "approvers: [clerk], timeout: 300ms")
        deadline = (await site.entries(run, "waiting"))[0].time.timestamp() + 0.3

        async def cancel():
            await asyncio.sleep(deadline - time.time() - 0.02 * (number % 4))
            await site.client.cancel(run)

        cancelling, acknowledged = asyncio.create_task(cancel()), False
        await asyncio.sleep(deadline - time.time() - 0.01 * number)
        with suppress(Conflict):
            await site.client.approve(run, clerk)
            acknowledged = True
        await cancelling
        await site.finish(run)
        assert ("ask" in await site.nodes(run, "completed")) == acknowledged
        assert len(await site.entries(run, "vote")) == acknowledged

    await asyncio.gather(*map(race, range(12)))

    async def tidy():
        return not await site.stored("mail/")

    await until(tidy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("approvers: [clerk, clerk], two_person: true", "needs 2 different people and names 1"),
        ("approvers: [first, second], quorum: 3", "needs 3 different people"),
        ("approvers: ['role:']", "must be a name"),
        (f"approvers: {[f'p{n}' for n in range(MAX_APPROVERS + 1)]}", "give them a role"),
    ],
    ids=["same", "few", "empty", "many"],
)
def test_an_approval_that_can_never_be_given_is_refused_at_validation(settings, message):
    (fault,) = text_faults(f"{HEAD}nodes:\n  ask: {{type: human_approval, {settings}}}")
    assert message in fault.message
