"""Journals that certified cells signed correctly, and that break a rule all the same."""

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.dsl.code import Code
from cellmesh.journal.records import Kind, Record
from cellmesh.journal.redaction import Choice
from tests.support.journals import Writer, selected, write_bundle
from tests.support.plays import (
    EAST,
    KEYS,
    ORDER,
    REFUND,
    VAULT,
    WEST,
    Play,
    at,
    awaiting_votes,
    document,
    person,
    refunded,
)

DAY = 86_400_000
UNCLEARED = KEYS.identity("kiosk", topology={"region": "eu"}, clearance="internal")
ABROAD = KEYS.identity("abroad", topology={"region": "us"}, clearance="secret")
CASES = {}


def case(rule, blind=True):
    """`blind`: it is still found, at the same entry, once the run's input is redacted."""

    def add(write):
        CASES[write.__name__] = write, rule, blind
        return write

    return add


def approved():
    return awaiting_votes().vote(person("treasurer")).vote(person("controller"))


def harmful(until):
    return Play(REFUND, ORDER | {"harm": 0.9}, until=until).work("assess", {"customer": "c"})


@case("decision")
def a_refusing_gate_recorded_as_passed():
    play = harmful((Kind.FAILED, "fair"))
    return play, play.forge(replace(play.withheld, kind=Kind.COMPLETED, outcome="ok", detail=None))


@case("decision")
def a_run_that_goes_on_after_its_gate_refused():
    play = harmful((Kind.SEAL, None))
    return play, play.forge(Record(Kind.INTENT, play.now, at("large"), 1, payload=b"true"))


@case("decision")
def a_gate_left_out():
    play = harmful((Kind.INTENT, "fair"))
    return play, play.forge(replace(play.withheld, path=at("large")))


@case("decision", blind=False)
def a_condition_with_the_wrong_answer():
    play = awaiting_votes(until=(Kind.COMPLETED, "large"))
    return play, play.forge(replace(play.withheld, outcome="false", payload=b"false"))


@case("decision")
def the_wrong_branch():
    play = awaiting_votes(until=(Kind.INTENT, "sign_off"))
    return play, play.forge(replace(play.withheld, path=at("cleared")))


@case("decision", blind=False)
def a_step_given_other_arguments():
    play = awaiting_votes(until=(Kind.INTENT, "pay")).vote(person("treasurer")).vote(person("controller"))
    return play, play.forge(replace(play.withheld, payload=b'{"to":"someone else"}'))


@case("decision")
def a_step_that_the_document_does_not_have():
    play = approved()
    return play, play.forge(Record(Kind.INTENT, play.now, at("skim"), 1, payload=b"null"))


@case("decision")
def a_seal_before_the_end():
    play = awaiting_votes()
    return play, play.forge(Record(Kind.SEAL, play.now, outcome="completed", payload=b"{}"))


def paid_by(code):
    play = Play("{cellmesh: 1, metadata: {name: pay}, nodes: {pay: {type: skill, skill: pay, code: v2}}}")
    play.apply(play.placing("pay", VAULT))
    return play, play.forge(play.report("pay", cell=VAULT, code=code))


@case("code")
def a_result_from_other_code():
    return paid_by(Code("a" * 64, "v1"))


@case("code")
def a_result_that_names_no_code():
    return paid_by(None)


@case("quorum")
def a_short_quorum():
    play = awaiting_votes().vote(person("treasurer"))
    return play, play.forge(Record(Kind.COMPLETED, play.now, at("sign_off"), 1, "approved", payload=b"{}"))


@case("vote")
def one_person_voting_twice():
    play = awaiting_votes().vote(person("treasurer"))
    return play, play.forge(play.ballot(person("treasurer")))


@case("vote")
def the_initiator_as_second_person():
    play = awaiting_votes().vote(person("treasurer"))
    return play, play.forge(play.ballot(person("clerk")))


@case("vote")
def a_voter_without_the_role():
    play = awaiting_votes()
    return play, play.forge(play.ballot(person("courier", ["shipping"])))


@case("proof")
def a_vote_moved_from_another_wait():
    play = Play("""
        cellmesh: 1
        metadata: {name: two}
        nodes:
          small: {type: human_approval, approvers: [treasurer]}
          large: {type: human_approval, approvers: [treasurer]}
        """)
    return play, play.forge(replace(play.ballot(person("treasurer"), "small"), path=at("large")))


@case("vote")
def an_unsigned_vote_moved_from_another_run():
    play = awaiting_votes()
    return play, play.forge(awaiting_votes(run="run-2").ballot(person("treasurer"), signed=False))


@case("placement")
def a_step_on_an_uncleared_cell():
    play = approved()
    return play, play.apply(play.placing("pay", UNCLEARED)).last


@case("placement")
def a_step_in_the_wrong_region():
    play = approved()
    return play, play.apply(play.placing("pay", ABROAD)).last


@case("placement")
def a_step_under_the_certificate_of_another_cell():
    play = approved()
    return play, play.apply(replace(play.placing("pay", VAULT), cell="kiosk")).last


@case("placement")
def a_step_on_a_cell_whose_certificate_is_not_shown():
    play = approved()
    return play, play.apply(replace(play.placing("pay", VAULT), objects=())).last


@case("placement")
def a_receipt_from_an_uncleared_key_of_a_cleared_name():
    play = approved()
    play.apply(play.placing("pay", VAULT))
    return play, play.forge(play.report("pay", 1, KEYS.identity("vault", topology={"region": "eu"})))


@case("coordinator")
def an_uncleared_coordinator():
    return Play(REFUND, ORDER, coordinator=UNCLEARED), 0


@case("coordinator")
def a_takeover_from_the_wrong_region():
    play = awaiting_votes().hand_to(ABROAD, 5)
    return play, play.last


@case("proof")
def a_changed_receipt():
    play = approved()
    play.apply(play.placing("pay", VAULT))
    return play, play.forge(replace(play.report("pay", {"paid": 900}, VAULT), payload=b'{"paid":9}'))


@case("proof")
def a_receipt_from_another_run():
    play, other = Play(REFUND, ORDER), Play(REFUND, ORDER, run="run-2")
    play.apply(play.placing("assess", VAULT))
    return play, play.forge(other.report("assess", {}, VAULT))


@case("run")
def a_step_from_another_run():
    play, other = Play(REFUND, ORDER), awaiting_votes(run="run-2")
    play.writer.links.append(other.writer.links[play.last + 1])
    return play, play.last


@case("takeover")
def an_old_epoch_after_a_takeover():
    play = Play(REFUND, ORDER).hand_to(WEST, 7)
    play.writer.hand_to(EAST, 1)
    return play, play.forge(play.placing("assess", EAST))


def starting_with(start):
    play = Play(REFUND, ORDER)
    play.writer = Writer(EAST).append(start(play.start))
    return play, 0


@case("document")
def a_swapped_document():
    lax = document(REFUND.replace("> 500", "> 5000"))
    return starting_with(lambda start: replace(start, objects=(lax.source,)))


@case("decision", blind=False)
def a_run_of_a_laxer_document_than_it_pins():
    lax = Play(REFUND.replace("> 500", "> 5000"), ORDER).work("assess", {"customer": "c"})
    entries = lax.writer.read(KEYS.trust)
    play = starting_with(lambda start: start)[0]
    for entry in entries[1:]:
        play.forge(entry.record)
    return play, next(each.seq for each in entries if (each.kind, each.path) == (Kind.INTENT, at("large")))


@case("document")
def a_start_that_says_nothing():
    return starting_with(lambda start: replace(start, detail=None))


@case("schema", blind=False)
def an_input_that_the_document_forbids():
    return Play(REFUND, {"order": "A-7"}), 0


@case("timer", blind=False)
def a_vote_after_the_runs_timeout():
    play = awaiting_votes()
    play.now += 8 * DAY
    return play, play.vote(person("treasurer")).last


@case("timer", blind=False)
def a_step_begun_and_finished_long_after_the_runs_timeout():
    play = approved()
    play.now += 8 * DAY
    play.apply(play.placing("pay"))
    return play, play.forge(play.report("pay"))


@case("timer", blind=False)
def a_later_timer_rung_in_place_of_an_earlier():
    play = awaiting_votes()
    return play, play.forge(
        Record(Kind.TIMER, play.now + 31 * DAY, at("sign_off"), detail={"for": "timeout"})
    )


@case("timer", blind=False)
def a_timeout_before_its_time():
    play = awaiting_votes()
    return play, play.forge(Record(Kind.TIMER, play.now + DAY, detail={"for": "timeout"}))


def found(journal):
    report = verify(write_bundle([journal]), KEYS.trust)
    return report.verdict, report.problem and report.problem.seq, report.problem and report.problem.rule


@pytest.mark.parametrize("name", CASES)
def test_it_is_invalid_at_its_entry_and_by_its_rule(name):
    refunded().verdict()  # The true document is then known to this process, which must not help a forgery.
    write, rule, _ = CASES[name]
    play, seq = write()
    assert found(play.journal) == (Verdict.INVALID, seq, rule)


@pytest.mark.parametrize("name", [name for name, (_, _, blind) in CASES.items() if blind])
def test_it_is_still_invalid_when_redaction_stops_replay(name):
    write, rule, _ = CASES[name]
    play, seq = write()
    assert found(play.journal.redacting([0])) == (Verdict.INVALID, seq, rule)


@pytest.mark.parametrize("name", CASES)
def test_no_redaction_makes_it_complete(name):
    play, _ = CASES[name][0]()
    play.forge(Record(Kind.SEAL, play.now, outcome="completed", payload=b"{}"))
    every = selected([play.journal], Choice(everything=True)).entries["run-1"]
    for seqs in [every, *([seq] for seq in every)]:
        assert found(play.journal.redacting(seqs))[0] in (Verdict.INVALID, Verdict.REDACTED)
