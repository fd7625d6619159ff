"""What a document computes from data goes with the payloads."""

import pytest

from cellmesh.coordinator.audit.replay import Verdict, verify
from cellmesh.journal import private_details
from cellmesh.journal.bundles import read_bundle
from cellmesh.journal.encoding import SALT_SIZE, Malformed
from cellmesh.journal.records import Kind
from cellmesh.journal.redaction import Choice
from tests.support.journals import selected, write_bundle
from tests.support.markers import MARKER, marked, places_in
from tests.support.runs import write

FLOW = """
nodes:
  route: {type: conditional, switch: "input + '-switch'"}
  named: {type: conditional, switch: "2.0"}
  take: {type: inbox, agent: "${{ input }}-agent"}
  ask: {type: human_approval, approvers: [clerk, "${{ input }}-approver"]}
  child: {type: subgraph, workflow: child.yaml, label: "${{ input }}-tag", correlation: "${{ input }}-link"}
edges:
  - {from: route, to: named, case: default}
  - {from: named, to: take, case: 2}
  - {from: take, to: ask}
  - {from: ask, to: child}
"""


def redacted(data, choice):
    journals = read_bundle(data)
    selection = selected(journals, choice)
    assert selection.fixed == []
    return write_bundle(list(map(selection.applied, journals)))


async def test_redaction_leaves_nothing_that_was_computed_and_the_bundle_still_verifies(bench):
    client = bench.client
    write(bench.folder, "nodes: {go: {type: parallel}}", "child")
    await client.save_person("clerk")
    await client.send(marked("agent"), "hello", id=marked("id"))
    run = await bench.start(FLOW, MARKER, label=marked("label"), correlation=marked("key"))
    await bench.step(run, "approval")
    await client.approve(run, "clerk")
    await bench.finish(run)

    entries, data = await bench.entries(run), await client.export(run)
    assert [each.outcome for each in entries if each.kind == "completed"][:2] == ["default", "2"]
    shown = places_in(repr([each.detail for each in entries]).encode())
    assert shown == {"label", "key", "agent", "id", "approver", "tag", "link"}
    assert [each.text for each in await client.payloads(run, "take") if each.kind == "message"] == ['"hello"']

    assert places_in(data) >= shown
    for choice in (Choice(everything=True), Choice(texts=[MARKER])):
        left = redacted(data, choice)
        assert places_in(left) == set()
        assert verify(left, bench.home.trust()).verdict is Verdict.REDACTED
    for choice in (
        Choice(entries=[0], copies=True),
        *(Choice(nodes=[id]) for id in ("take", "ask", "child")),
    ):
        assert verify(redacted(data, choice), bench.home.trust()).verdict is Verdict.REDACTED


@pytest.mark.parametrize(
    "suffix", [b"", b"[]", b'{"tenant":"other"}', b'{"label":"b"}', b'{"correlation":1.5}']
)
def test_a_payload_cannot_bring_other_details_or_replace_those_of_the_body(suffix):
    with pytest.raises(Malformed, match="what follows its payload"):
        private_details.split(Kind.START, {"label": "a"}, bytes(SALT_SIZE) + b"null\0" + suffix)
