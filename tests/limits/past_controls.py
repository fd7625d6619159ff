"""Controls, and what their rules read."""

from cellmesh.coordinator.audit.controls import facts, judging, rules
from cellmesh.dsl.faults import DocumentError
from tests.limits.stated import edge, stated
from tests.support.exports import controls, export_of, judged, reviewed
from tests.support.plays import Play

HEAD = "cellmesh: 1\nmetadata: {name: flow}\nnodes:\n"


def steps(count, given=None, **options):
    return Play(
        HEAD + "".join(f"  n{n}: {{type: conditional, if: 'true'}}\n" for n in range(count)), given, **options
    )


@stated("Controls in a file", rules.MAX_CONTROLS)
def test_controls(most):
    edge(lambda n: controls([{"require": "true"}] * n), most, DocumentError, "at most")


@stated("A control's name", rules.MAX_NAME)
def test_name(most):
    edge(lambda n: controls([{"name": "x" * n, "require": "true"}]), most, DocumentError, "at most")


@stated("Steps, votes or actions that a rule reads, of a run with its children", facts.MAX_ITEMS, 5)
def test_items(most, monkeypatch):
    monkeypatch.setattr(facts, "MAX_ITEMS", most)
    assert judged(steps(most).bundle(), f"steps.size() == {most}") == "held"
    refused = f"unjudged: the run and its children have over {most} steps"
    past = steps(most + 1).bundle()
    assert (judged(past, "steps != []"), judged(past, code="x")) == (refused, refused)


@stated("Payloads that rules read, of a run with its children", facts.MAX_PAYLOAD_BYTES, 1000)
def test_payloads(most, monkeypatch):
    monkeypatch.setattr(facts, "MAX_PAYLOAD_BYTES", most)
    assert judged(steps(1, "x" * (most - 2)).bundle(), "input != ''") == "held"
    assert judged(steps(1, "x" * (most - 1)).bundle(), "input != ''").startswith("unjudged: the payloads")


@stated("Different reasons that a control gives", judging.MAX_REASONS)
def test_reasons(most):
    bundles = [steps(1, {"key": str(n)}, run=str(n)).bundle() for n in range(most + 2)]
    [control] = reviewed(export_of(*bundles), {"require": "input[input.key]"}).controls
    assert (len(control.unjudged), control.unjudged[-1].runs) == (most + 1, [str(most), str(most + 1)])
