"""Gates and approvals before an agent's calls, on the core."""

import json

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import Verdict
from cellmesh.coordinator.core.migration.report import Forbidden
from cellmesh.coordinator.core.reports import closing
from cellmesh.dsl.expr import Timestamp
from cellmesh.dsl.values import encode
from cellmesh.executors.machine import Declined, Fault, Result, failure
from cellmesh.journal.records import Kind, Record
from tests.support.agents import ASK, Dialogue
from tests.support.documents import document, text_faults
from tests.support.journals import NOW
from tests.support.plays import redacted

APPROVE = {"calls": ["ref*"], "approvers": ["lead", "chief"]}
REFUND, FIND = ("refund", {"order": "A-7", "amount": 90}), ("find", {"order": "A-7"})
FAIR = {"calls": "refund", "effects": {"shop": "${{ call.arguments.amount > 100 ? -0.5 : 0 }}"}}


def agent(approve=(), **more):
    """Its two descriptions take the indexes 0 and 1, so its first turn is `ask[2]/model`."""
    return ASK | {"skills": ["find", "refund"], "approve": APPROVE | dict(approve)} | more


def asked(*calls, approve=(), until=None, **more):
    play = Dialogue(document({"ask": agent(approve, **more)}), until=until, initiator="chief")
    return play.calls("ask[2]/model", *(calls or [REFUND]))


def test_a_call_waits_for_its_votes_and_runs_with_the_arguments_that_were_shown():
    play = asked(FIND, REFUND, approve={"quorum": 2, "show": "${{ call.arguments.amount * 2 }}"})
    play.ends("ask[3]/skill", "delivered")
    [shown] = (each.shown for each in play.open.values())
    assert (shown["title"], shown["show"]) == (
        "Call refund",
        {"call": "refund", "arguments": REFUND[1], "details": 180},
    )
    with pytest.raises(Declined, match="not among the approvers"):
        play.votes("ask[4]/approve", voter="stranger")
    assert list(play.votes("ask[4]/approve").open) == ["ask[4]/approve"]
    assert play.votes("ask[4]/approve", voter="chief").arguments("ask[4]/skill") == REFUND[1]
    assert play.ends("ask[4]/skill", "paid").told("ask[5]/model") == ["delivered", "paid"]
    assert play.says("ask[5]/model").ended()["ask"]["usage"]["tool_calls"] == 2


def test_the_model_is_told_of_a_rejection_and_of_silence_and_each_call_is_asked_anew():
    play = asked(approve={"timeout": "1d"}).votes("ask[3]/approve", "rejected", comment="Offer a new lamp")
    play.calls("ask[4]/model", REFUND).wake()
    assert play.told("ask[6]/model") == [
        "Error: the call was not made, because a person rejected it, and said: Offer a new lamp",
        "Error: the call was not made, because nobody approved it in time",
    ]
    assert play.says("ask[6]/model").ended()["ask"]["usage"]["tool_calls"] == 0


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        ({"amount": 5}, "skill"),
        ({"amount": 500}, "approve"),
        ({"amount": "500"}, "approve"),
        ({"amount": None}, "approve"),
        ({}, "approve"),
    ],
)
def test_only_a_condition_that_is_false_lets_a_call_through_unasked(arguments, step):
    play = asked(("refund", arguments), approve={"when": "call.arguments.amount > 100"})
    assert list(play.open) == [f"ask[3]/{step}"]


def test_a_gate_judges_a_call_before_people_are_asked():
    play = asked(("refund", {"amount": 900}), ("refund", {}), FIND, REFUND, gate=FAIR)
    play.ends("ask[5]/skill", "delivered").votes("ask[6]/approve").ends("ask[6]/skill", "paid")
    harmful, unreadable, *made = play.told("ask[7]/model")
    assert harmful == "Error: the call was not made, because the gate's verdict is net_negative"
    assert "not made" in unreadable and "amount" in unreadable and made == ["delivered", "paid"]
    play.says("ask[7]/model").ended()


def test_calls_side_by_side_are_answered_in_their_order_once_all_are_decided():
    play = asked(REFUND, ("nothing", {}), FIND, REFUND, FIND, max_concurrency=4)
    assert list(play.open) == ["ask[3]/approve", "ask[5]/approve"]
    play.votes("ask[5]/approve").votes("ask[3]/approve", "rejected")
    assert list(play.open) == ["ask[4]/skill", "ask[5]/skill"]
    play.ends("ask[5]/skill", "paid").ends("ask[4]/skill", failure("no order")).ends("ask[6]/skill", "found")
    told = [text[-8:] for text in play.told("ask[7]/model")]
    assert told == ["ected it", "may use.", "no order", "paid", "found"]
    play.says("ask[7]/model").ended()


def test_a_call_that_may_have_happened_fails_the_agent_once_the_others_have_ended():
    play = asked(FIND, FIND, FIND, max_concurrency=2)
    play.ends("ask[3]/skill", Result(None, "error", Fault.UNCERTAIN, "it broke off"))
    assert list(play.open) == ["ask[4]/skill"]
    play.ends("ask[4]/skill", "found").ended("failed")


def test_a_cancel_closes_the_approvals():
    play = asked(REFUND, REFUND, max_concurrency=2)
    play.apply(Record(Kind.CANCEL, play.now)).ended("cancelled")


def test_another_attempt_of_the_agent_keeps_both_a_yes_and_a_no():
    until = {"when": "now < timestamp(input.until)"}
    node = agent(until, max_concurrency=3, timeout="1h", retry={"attempts": 2})
    soon = str(Timestamp.from_millis(NOW + 60_000))
    play = Dialogue(document({"ask": node}), {"until": soon}).calls("ask[2]/model", REFUND, REFUND, REFUND)
    play.votes("ask[3]/approve").votes("ask[4]/approve", "rejected").wake().wake()
    assert list(play.open) == ["ask[3]/skill", "ask[5]/skill"]
    play.ends("ask[3]/skill", "paid").ends("ask[5]/skill", "paid").says("ask[6]/model").ended()


def test_the_starter_of_a_run_is_not_one_of_its_two_people():
    play = asked(approve={"two_person": True, "approvers": ["lead", "chief", "third"]})
    with pytest.raises(Declined, match="started this run"):
        play.votes("ask[3]/approve", voter="chief")


def test_a_variable_that_decides_about_approvals_cannot_be_changed_from_outside():
    node = {"type": "consensus", "agents": {"ask": agent({"when": "vars.?strict.orValue(true)"})}}
    for nodes in {"ask": node["agents"]["ask"]}, {"panel": node}:
        play = Dialogue(document(nodes))
        with pytest.raises(Declined, match="bases its decision on it"):
            play.apply(Record(Kind.VARIABLE, play.now, payload=encode({"strict": False})))


def test_an_agent_of_a_consensus_waits_for_its_approval():
    play = Dialogue(document({"panel": {"type": "consensus", "agents": {"one": agent()}}}))
    play.calls("panel[0]/one[2]/model", REFUND).votes("panel[0]/one[3]/approve")
    play.ends("panel[0]/one[3]/skill", "paid").says("panel[0]/one[4]/model", "Paid")
    assert play.ended()["panel"]["answer"] == "Paid"


def call_at(play, arguments):
    return Record(Kind.INTENT, play.now, (("ask", 3), ("skill", None)), 1, payload=encode(arguments))


def test_replay_refuses_a_call_with_other_arguments_than_were_approved():
    play = asked()
    play.until = Kind.INTENT, "skill"
    seq = play.votes("ask[3]/approve").forge(replace(play.withheld, payload=encode({"amount": 9000})))
    report = play.verdict()
    assert (report.verdict, report.problem.seq) == (Verdict.INVALID, seq)


@pytest.mark.parametrize("forgery", ["no votes", "passed without votes", "rejected", "skipped", "left out"])
def test_the_auditor_refuses_a_call_without_its_votes(forgery):
    play = asked(until=(Kind.INTENT, "approve") if forgery in ("skipped", "left out") else None)
    path = (("ask", 3), ("approve", None))
    if forgery == "passed without votes":
        play.forge(closing(Result({"votes": []}, "approved"), play.now, path, 1))
    elif forgery == "skipped":
        play.forge(Record(Kind.SKIPPED, play.now, path))
    elif forgery == "rejected":
        play.until = Kind.INTENT, "model"
        play.votes("ask[3]/approve", "rejected")
    play.forge(call_at(play, REFUND[1]))
    assert play.verdict().verdict is Verdict.INVALID
    if forgery != "left out":  # Which skill was called is in the payloads.
        assert redacted(play).verdict is Verdict.INVALID


def chat(inner):
    nodes = {"wait": {"type": "inbox", "link": True}, "ask": inner}
    body = {"nodes": nodes, "edges": [{"from": "wait", "to": "ask"}]}
    return document({"chat": {"type": "climb", "until": "false", "body": body}})


def without(node, key):
    return {name: value for name, value in node.items() if name != key}


GUARDED = agent({"quorum": 2}, gate=FAIR)


@pytest.mark.parametrize(
    "wrap", [lambda node: node, lambda node: {"type": "consensus", "agents": {"a": node}}]
)
@pytest.mark.parametrize(
    "weaker",
    [
        without(GUARDED, "approve"),
        without(GUARDED, "gate"),
        agent(gate=FAIR),
        agent({"quorum": 2, "calls": ["find"]}, gate=FAIR),
        agent({"quorum": 2, "when": "false"}, gate=FAIR),
        agent({"quorum": 2, "approvers": ["lead", "friend"]}, gate=FAIR),
        agent({"quorum": 2}, gate=FAIR | {"calls": "find"}),
        agent({"quorum": 2}, gate=FAIR | {"effects": {"shop": 0}}),
    ],
)
def test_a_migration_cannot_weaken_what_stands_before_a_call(wrap, weaker):
    with pytest.raises(Forbidden, match="would be bypassed"):
        Dialogue(chat(wrap(GUARDED))).to(chat(wrap(weaker)))


def test_a_migration_can_add_an_approval_or_make_it_stricter():
    stricter = agent({"quorum": 2, "calls": ["ref*", "find"]}, gate=without(FAIR, "calls"))
    play = Dialogue(chat(without(agent(), "approve"))).to(chat(agent({"when": "false"}))).to(chat(GUARDED))
    assert play.to(chat(stricter)).core.migrations == 3


def test_an_open_approval_keeps_its_votes_through_a_migration_that_leaves_its_terms():
    play = asked(approve={"quorum": 2}).votes("ask[3]/approve")
    with pytest.raises(Forbidden, match="its `skills` cannot change"):
        play.to(document({"ask": agent({"quorum": 2}, skills=["refund"])}))
    play.to(document({"ask": agent({"quorum": 2}, system="Be brief")})).votes("ask[3]/approve", voter="chief")
    play.ends("ask[3]/skill", "paid").says("ask[4]/model").ended()


def test_a_migration_cannot_give_one_call_the_approval_of_another():
    play = asked(on_failure="hold").votes("ask[3]/approve")
    play.ends("ask[3]/skill", Result(None, "error", Fault.TRANSIENT, "the bank is down"))
    with pytest.raises(Forbidden, match="its `skills` cannot change"):
        play.to(document({"ask": agent(on_failure="hold", skills=["find", "refund", "other"])}))
    assert play.operator("ask").arguments("ask[3]/skill") == REFUND[1]


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (agent({"calls": ["refnud"]}), "did you mean 'refund'"),
        (ASK | {"tools": ["shop.refund"], "approve": APPROVE | {"calls": "shop_refund"}}, "matches nothing"),
        (agent() | {"approve": {"approvers": "lead"}}, "needs 'calls'"),
        (agent({"when": "arguments.amount > 1"}), "'arguments' is not a name here"),
        (agent(prompt="${{ call.name }}"), "'call' is not a name here"),
        (ASK | {"compensate": agent()}, "a compensation or a reminder cannot have 'approve'"),
        (ASK | {"workflows": [{"workflow": "refund"}]}, "must be text"),
        (ASK | {"workflows": ["refund"]}, "no workflow 'refund' is published"),
        (without(ASK, "prompt"), "needs 'prompt', 'messages' or both"),
    ],
)
def test_a_mistake_is_a_fault_of_the_document(node, words):
    [fault] = text_faults(json.dumps(document({"ask": node})))
    assert words in str(fault)
