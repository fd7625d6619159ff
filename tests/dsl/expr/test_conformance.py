import json

from cellmesh.dsl.expr import Expression, ExpressionError, evaluate
from tests.support.needs import outside_data


def cases():
    with outside_data("cel.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def outcome(run, *arguments):
    """As JSON text, so that 1, 1.0 and true differ."""
    try:
        return json.dumps(run(*arguments), sort_keys=True)
    except ExpressionError:
        return "error"


def wrong(run):
    return [
        case["name"]
        for case in cases()
        if outcome(run, case["expr"], case.get("context", {}))
        != ("error" if case.get("error") else json.dumps(case["value"], sort_keys=True))
    ]


def test_every_sampled_case_of_the_cel_suite_passes():
    assert len(cases()) > 500
    assert wrong(evaluate) == []


def test_every_case_passes_after_its_tree_went_through_json():
    def reloaded(source, context):
        return Expression.from_json(json.loads(json.dumps(Expression(source).to_json()))).evaluate(context)

    assert wrong(reloaded) == []
