"""Expressions against expected results: the project's own cases, and a sample of CEL's conformance suite."""

import json
from pathlib import Path

import pytest

from cellmesh.dsl.expr import Expression, ExpressionError, evaluate
from tests.support.needs import outside_data

CONTEXT = {
    "order": {
        "net": 199,
        "paid": False,
        "coupon": None,
        "ship-to": {"city": "Köln"},
        "lines": [{"sku": "bolt", "count": 12}, {"sku": "nut", "count": 4}, {"sku": "washer", "count": 0}],
    },
    "tags": ["b", "a", "b"],
    "due": "2028-02-28T23:30:00Z",
}


def own_cases():
    for line in Path(__file__).with_name("cases.txt").read_text(encoding="utf-8").splitlines():
        if line and not line.startswith("#"):
            source, result = line.split(" => ")
            expected = {"error": True} if result == "error" else {"value": json.loads(result)}
            yield {"name": source, "expr": source, "context": CONTEXT, **expected}


def cel_cases():
    return map(json.loads, outside_data("cel.jsonl").read_bytes().splitlines())


def compiled(source, context):
    """As a document's expressions are run."""
    return Expression(source).evaluate(context)


def outcome(run, *arguments):
    """As JSON text, so that 1, 1.0 and true differ."""
    try:
        return json.dumps(run(*arguments), sort_keys=True)
    except ExpressionError:
        return "error"


@pytest.mark.parametrize("run", [evaluate, compiled])
@pytest.mark.parametrize(("read", "at_least"), [(own_cases, 100), (cel_cases, 500)])
def test_every_case_gives_its_result(run, read, at_least):
    cases = list(read())
    assert len(cases) > at_least
    assert [
        case["name"]
        for case in cases
        if outcome(run, case["expr"], case.get("context", {}))
        != ("error" if case.get("error") else json.dumps(case["value"], sort_keys=True))
    ] == []
