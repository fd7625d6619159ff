"""The page for people."""

from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from cellmesh.coordinator.audit.page import page
from cellmesh.coordinator.audit.replay import verify
from cellmesh.coordinator.audit.timeline import MAX_ROWS, Timelines
from cellmesh.coordinator.core.origin import Rerun
from cellmesh.coordinator.core.reports import closing
from cellmesh.executors.machine import failure
from cellmesh.journal.encoding import digest
from cellmesh.journal.records import Kind, Record
from tests.support.journals import write_bundle
from tests.support.plays import EAST, KEYS, ORDER, REFUND, WEST, Play, at, awaiting_votes, person, refunded


class Page(HTMLParser):
    def __init__(self, bundle):
        super().__init__()
        timelines = Timelines()
        self.tags, self.pieces = [], []
        self.feed(page(verify(bundle, KEYS.trust, observer=timelines.see), timelines, digest(bundle)))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def groups(self, css):
        return self.tags.count(("g", {"class": css}))


def test_it_tells_who_approved_what_where_steps_ran_and_who_took_over():
    shown = Page(refunded().bundle())
    for words in (
        "ended as completed",
        "treasurer finance approved “Matches the invoice.” Refund of order A-7 amount: 900",
        "Their own signature",
        "pay done vault region eu, cleared for secret The cell's signed receipt",
        "The cell west took over",
        "No approval passed with too few votes passed",
        "a voter who did not sign",
    ):
        assert words in shown.text


def test_a_wake_on_the_same_cell_is_no_takeover_and_crowds_no_event_out():
    play = awaiting_votes()
    for epoch in range(2, MAX_ROWS + 3):
        play.hand_to(EAST, epoch)
    shown = Page(play.bundle()).text
    assert "took over" not in shown and "one cell coordinated throughout" in shown
    assert f"took the run up again {MAX_ROWS + 1} times" in shown
    shown = Page(play.hand_to(WEST, 900).hand_to(WEST, 901).hand_to(EAST, 902).bundle()).text
    assert (shown.count("west took over"), shown.count("east took over")) == (1, 1)


def test_it_shows_what_operators_gave_the_run_and_that_nobody_is_named_as_its_initiator():
    text = "cellmesh: 1\nmetadata: {name: pay}\nnodes:\n  pay: {type: skill, skill: pay, on_failure: hold}\n"
    play = Play(text)
    play.apply(play.placing("pay")).apply(closing(failure("declined"), play.now, at("pay"), 1, "east"))
    play.apply(Record(Kind.VARIABLE, play.now, detail={"by": "clerk"}, payload=b'{"limit":"9000"}'))
    before = play.workflow.digest.hex()
    play.migrate(text + "  note: {type: conditional, if: 'true'}\nedges: [{from: pay, to: note}]")
    by = {"by": "operator", "caller": "desk"}
    play.apply(Record(Kind.OPERATOR, play.now, at("pay"), 1, "supply", None, by, b'{"paid":900}'))
    shown = Page(play.bundle()).text
    for words in (
        "ended as completed",
        "no initiator was named",
        'clerk set variables from outside the run {"limit":"9000"}',
        f"admin moved the run to another document From {before} To ",
        'operator supplied the output of pay, which the step did not produce {"paid":900} Through desk',
    ):
        assert words in shown
    hidden = Page(write_bundle([play.journal.redacting(range(1, play.last + 1))])).text
    assert hidden.count("The value is redacted") == 2 and "limit" not in hidden
    assert "no initiator" not in Page(refunded().bundle()).text


def test_it_says_which_code_a_step_ran():
    play = awaiting_votes().vote(person("treasurer")).vote(person("controller"))
    play.apply(play.placing("pay"))
    play.apply(replace(play.report("pay"), detail={"code": {"digest": "a" * 64, "release": "spring"}}))
    assert f"Code {'a' * 64} (spring)" in Page(play.bundle()).text


def test_a_rerun_says_who_ran_which_run_again():
    play = Play(REFUND, ORDER, rerun=Rerun("run-0", "pay"))
    play.apply(Record(Kind.SUBSTITUTES, play.now, detail={"by": "operator"}, payload=b'{"format":3}'))
    assert "operator ran the run run-0 again, reusing its results Anew from pay" in Page(play.bundle()).text


@pytest.mark.parametrize(("amount", "taken", "shut"), [(900, 5, 1), (9, 4, 2)])
def test_it_draws_the_path_taken(amount, taken, shut):
    play = (
        refunded()
        if amount > 500
        else Play(REFUND, ORDER | {"amount": amount}).work("assess", {"customer": "c"})
    )
    shown = Page(play.bundle())
    assert (shown.groups("taken"), shown.groups("shut")) == (taken, shut)


def test_users_text_stays_text_and_the_page_loads_nothing():
    evil = "</title></svg><script>alert(1)</script><img src=x>"
    play = Play(
        REFUND.replace("sign_off", f"'{evil}'"), ORDER | {"order": evil}, initiator=evil + "!", label="\u202e"
    )
    play.work("assess", {"customer": evil}).vote(person(evil), node=evil, comment=evil)
    shown = Page(play.bundle())
    assert shown.text.count(evil) >= 6 and "\u202e" not in shown.text
    assert not [
        tag for tag, attributes in shown.tags if tag in ("script", "img", "link") or "href" in attributes
    ]


def test_an_invalid_run_shows_the_broken_rule_and_no_check_as_passed():
    play = awaiting_votes()
    play.forge(play.ballot(person("clerk")))
    shown = Page(play.bundle()).text
    assert (
        "cannot be relied on" in shown and "clerk started this run" in shown and "counts once failed" in shown
    )
    assert ("mark", {"class": "good"}) not in Page(b"no bundle").tags


def test_a_redacted_run_lists_what_was_not_checked():
    shown = Page(write_bundle([refunded().journal.redacting([0])])).text
    assert "made again passed in part" in shown and "large How it ended true" in shown


def test_a_long_run_says_how_much_it_leaves_out():
    nodes = "".join(f"\n  n{number}: {{type: conditional, if: 'true'}}" for number in range(MAX_ROWS + 1))
    shown = Page(Play("cellmesh: 1\nmetadata: {name: long}\nnodes:" + nodes).bundle()).text
    assert f"first {MAX_ROWS} of {MAX_ROWS + 1}" in shown and "too many steps to draw" in shown
