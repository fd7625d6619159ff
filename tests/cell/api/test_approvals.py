"""What the API tells an approver: the votes so far, how an approval ended, and which answer is wrong."""

import pytest

import cellmesh
from cellmesh.cell.client.requests import Vote
from cellmesh.cell.config import configure
from cellmesh.cell.home.connect import connected
from cellmesh.cell.home.folder import Home
from cellmesh.cell.service.local_client import LocalClient
from cellmesh.dsl.schemas import Schema
from tests.support.api import document, served
from tests.support.people import approval, asked, signed_in
from tests.support.runs import until


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


async def test_a_late_voter_learns_how_it_ended_and_a_stranger_learns_nothing(site, later):
    admin = site.local()
    await admin.save_person("controller", roles=["finance"])
    endings = {
        "approved": "controller gave its last approval",
        "rejected": "controller rejected it",
        "cancelled": "the run was cancelled",
        "timed_out": "it has timed out",
        "withdrawn": "the run no longer asks for it",
    }
    flows = dict.fromkeys(endings, approval(title="Pay", timeout="1h"))
    flows["withdrawn"] = document(ask=flows["approved"]["nodes"]["ask"], wait={"type": "inbox", "link": True})
    flows["withdrawn"]["nodes"]["wait"]["timeout"] = "1m"
    runs = {name: (await admin.start(flow)).id for name, flow in flows.items()}
    await asked(admin.acting_for("controller"), len(runs))
    await admin.approve(runs["approved"], "controller", comment="Why")
    await admin.reject(runs["rejected"], "controller", comment="Why")
    await admin.cancel(runs["cancelled"])
    async with (
        signed_in(site.url, admin, "clerk", roles=["finance"]) as clerk,
        signed_in(site.url, admin, "stranger") as stranger,
    ):
        later(hours=1)
        assert (await admin.approval(runs["timed_out"])).status == "timed_out"
        for name, run in runs.items():
            await admin.resume(run)
            await admin.wait(run)
            _, seen = await clerk.call("GET", f"/v1/runs/{run}/approval")
            vote = {"voter": "controller", "vote": name, "comment": "Why"}
            assert (seen["status"], seen["title"], bool(seen["ended"])) == (name, "Pay", True)
            assert seen["votes"] == ([vote] if name in ("approved", "rejected") else [])
            status, problem = await clerk.call("POST", f"/v1/runs/{run}/votes", vote="approved")
            assert (status, problem["detail"]) == (409, f"the approval has closed: {endings[name]}")
            for refused in (
                await stranger.call("GET", f"/v1/runs/{run}/approval"),
                await stranger.call("POST", f"/v1/runs/{run}/votes", vote="approved"),
            ):
                assert refused[1]["detail"] == f"there is no run {run!r}, or it is not yours to see"
    with pytest.raises(cellmesh.Conflict, match="does not wait for an approval: controller rejected it"):
        await admin.approve(runs["rejected"], "clerk")


async def test_a_vote_for_one_attempt_does_not_count_for_the_next(site, later):
    admin = site.local()
    await admin.save_person("clerk", roles=["finance"])
    run = (await admin.start(approval(timeout="1h", on_failure="hold"))).id
    [first] = await asked(clerk := admin.acting_for("clerk"))
    later(hours=1)
    await admin.resume(run)

    async def held():
        return [step for step in (await admin.get(run)).steps if step.state == "held"]

    await until(held)
    await admin.resolve(run, "retry")
    [second] = await asked(clerk)
    assert (second.shown, second.attempt) == (first.shown, 2)
    with pytest.raises(cellmesh.Conflict, match=r"asked anew.*timed out"):
        await clerk.call(Vote(run, vote="approved", shown=first.shown, attempt=first.attempt))
    assert [(await clerk.approval(run, attempt=n)).status for n in (1, 2)] == ["timed_out", "open"]


async def test_votes_that_wait_in_the_mailbox_are_shown(tmp_path):
    async with served(tmp_path) as site:
        for name in ("clerk", "controller"):
            await site.local().save_person(name, roles=["finance"])
        run = (await site.local().start(approval(quorum=2))).id
        await asked(site.local().acting_for("clerk"))
    async with connected(Home(site.home.path), configure()) as storage:
        client = LocalClient(storage)
        await client.approve(run, "clerk", comment="Fine")
        [seen] = await asked(client.acting_for("controller"))
        assert (seen.needed, [(vote.voter, vote.comment) for vote in seen.votes]) == (2, [("clerk", "Fine")])
        await client.reject(run, "controller")
        seen = await client.approval(run, node="ask", shown=seen.shown)
        assert (seen.status, [vote.vote for vote in seen.votes]) == ("rejected", ["approved", "rejected"])


async def test_one_that_needs_a_stronger_proof_is_listed_on_request(site):
    await site.local().save_person("clerk", roles=["finance"])
    for proof in ("signature", "asserted"):
        await site.local().start(approval(proof=proof))
    await asked(clerk := site.local().acting_for("clerk"), 1)
    assert [each.proof for each in (await clerk.approvals(any_proof=True)).approvals] == [
        "asserted",
        "signature",
    ]


async def test_an_input_that_misses_its_schema_names_each_field_over_http(site):
    inputs = {"required": ["a", "b"], "properties": {"c": {"items": {"type": "integer"}}}}
    with pytest.raises(cellmesh.Invalid) as refusal:
        await (await site.client("shop")).start(
            document(metadata={"inputs": inputs}, go={"type": "parallel"}), {"a": 1, "c": [1, 1.5]}
        )
    assert {(each.path, each.message) for each in refusal.value.misfits} == {
        (("b",), "must be filled in"),
        (("c", 1), "must be a whole number"),
    }


def variant(kind, **more):
    return {"required": list(more), "properties": {"kind": {"const": kind}, **more}}


@pytest.mark.parametrize(
    ("schema", "value", "path", "message"),
    [
        ({"minLength": 1}, "", (), "must have at least 1 character"),
        ({"multipleOf": 0.01}, 0.125, (), "must be in steps of 0.01"),
        ({"pattern": "^R"}, "x", (), "is not in the expected form"),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1}, ("b",), "must be filled in"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1}, ("b",), "must be filled in"),
        ({"additionalProperties": False}, {"k" * 70: 1}, ("k" * 70,), "is not asked for"),
        ({"oneOf": [variant("a", x={}), variant("b", y={})]}, {"kind": "b"}, ("y",), "must be filled in"),
        ({"anyOf": [{"minimum": 5}, {"maximum": 1}]}, 3, (), "is not accepted as it stands"),
        ({"properties": {"a": False}}, {"a": 1}, (), "is not accepted as it stands"),
    ],
)
def test_a_misfit_quotes_no_keyword_or_pattern(schema, value, path, message):
    assert [(each.path, each.message) for each in Schema(schema).misfits(value)] == [(path, message)]
