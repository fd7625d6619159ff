"""Choosing payloads to leave out, and the verdict on what remains."""

import pytest

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.redaction import Choice
from tests.support.journals import selected, unpacked, write_bundle
from tests.support.plays import KEYS, refunded
from tests.support.runs import write

PLAY = refunded()
CUSTOMER = "customer-4711@example.org"


def without(journals, **choice):
    return write_bundle(list(map(selected(journals, Choice(**choice)).applied, journals)))


def report(**choice):
    return verify(without([PLAY.journal], **choice), KEYS.trust)


def test_a_payload_that_follows_from_the_rest_leaves_no_decision_unchecked():
    found = report(nodes=["fair"], copies=False)
    assert (found.verdict, found.runs[0].redacted, found.unchecked) == (Verdict.REDACTED, (4, 6), ())


def test_the_decisions_after_a_redacted_result_are_listed():
    found = report(entries=[3], copies=False)
    assert found.verdict is Verdict.REDACTED
    decided = [(each.node, each.outcome) for each in found.unchecked if each.kind == "completed"]
    assert decided == [("fair", "ok"), ("large", "true"), ("sign_off", "approved"), ("cleared", "ok")]


def test_any_one_payload_can_go():
    for seq in selected([PLAY.journal], Choice(everything=True)).entries["run-1"]:
        assert report(entries=[seq], copies=False).verdict is Verdict.REDACTED


def test_an_output_is_gone_only_with_its_copies():
    assert CUSTOMER.encode() in unpacked(without([PLAY.journal], entries=[3], copies=False))
    assert CUSTOMER.encode() not in unpacked(without([PLAY.journal], entries=[3]))
    assert b"Matches the invoice" in unpacked(without([PLAY.journal], entries=[3]))


def test_a_text_goes_from_every_payload_and_a_text_that_must_stay_is_reported():
    assert CUSTOMER.encode() not in unpacked(without([PLAY.journal], texts=[CUSTOMER]))
    assert selected([PLAY.journal], Choice(texts=[CUSTOMER])).fixed == []
    assert selected([PLAY.journal], Choice(texts=["treasurer"])).fixed == ["run-1"]


@pytest.mark.parametrize(
    "choice", [{"nodes": ["asses"]}, {"entries": [2]}, {"entries": [-1]}, {"texts": [""]}]
)
def test_a_choice_that_names_nothing_is_refused(choice):
    with pytest.raises(Malformed):
        selected([PLAY.journal], Choice(**choice))


async def test_bodies_children_races_and_compensations_pass_with_everything_redacted(bench):
    write(
        bench.folder,
        """
        nodes:
          book: {type: skill, skill: echo, compensate: {type: skill, skill: echo}}
        """,
        "inner",
    )
    run = await bench.run("""
        nodes:
          each:
            type: parallel
            over: "[1, 2]"
            body:
              nodes:
                a: {type: skill, skill: echo, input: {value: "${{ item }}"}}
                b: {type: subgraph, workflow: inner.yaml}
              edges: [{from: a, to: b}]
          quick: {type: skill, skill: echo}
          never: {type: skill, skill: hang}
          first: {type: join, strategy: any, rest: cancel}
          broken: {type: skill, skill: fail}
        edges:
          - {from: each, to: quick}
          - {from: each, to: never}
          - {from: quick, to: first}
          - {from: never, to: first}
          - {from: first, to: broken}
        """)
    assert run.status == "failed"
    found = verify(
        without(read_bundle(await bench.client.export(run.id)), everything=True), bench.home.trust()
    )
    assert (found.verdict, found.problem, len(found.runs)) == (Verdict.REDACTED, None, 3)
