import pytest

from cellmesh.dsl.schema_check import MAX_FAULTS
from cellmesh.dsl.schemas import Schema

DRAFT = "https://json-schema.org/draft/2020-12/schema"


def doubling(levels, wrap):
    parts = {f"d{n}": wrap({"$ref": f"#/$defs/d{n + 1}"}) for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": {**parts, f"d{levels}": True}}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"type": "strng"}, "type: 'strng' is not one of"),
        (3, "not a JSON Schema"),
        ({"$ref": "other.json"}, "not a part of this schema"),
        ({"$ref": "#/const", "const": {"pattern": "x"}}, "not a part of this schema"),
        ({"allOf": [{"$ref": "#"}]}, "back to itself"),
        ({"pattern": "(?=a)"}, "RE2"),
        ({"items": {"$id": "other"}}, "not supported"),
        ({"patternProperties": {"a": True}, "unevaluatedProperties": False}, "additionalProperties"),
        (doubling(14, lambda part: {"anyOf": [part, part]}), "subschemas"),
    ],
)
def test_a_schema_that_cannot_be_checked_safely_is_refused(source, words):
    with pytest.raises(ValueError, match=words):
        Schema(source)


def test_faults_name_the_field_and_never_quote_a_large_value():
    lines = {"items": {"properties": {"count": {"type": "integer"}}}}
    schema = Schema({"properties": {"lines": lines}, "required": ["order"], "additionalProperties": False})
    assert schema.faults({"lines": [{"count": "x" * 1000}], "line": 1}) == [
        "lines[0].count: text of 1,000 characters is not of type 'integer'",
        "'order' is a required property",
        "line: unknown field (did you mean 'lines'?)",
    ]
    assert len(schema.faults({"lines": [{"count": None}] * 1000})) == MAX_FAULTS


def test_patterns_never_backtrack():
    text = "a" * 5000 + "!"
    assert Schema({"items": {"$schema": DRAFT, "pattern": "^(a+)+$"}}).faults([text])
    assert Schema({"patternProperties": {"^(a+)+$": True}, "additionalProperties": False}).faults({text: 1})
    assert Schema({"pattern": "^\\u00e9$"}).faults("é") == []


def test_recursion_over_the_value_works_and_its_cost_is_bounded():
    nested = []
    for _ in range(40):
        nested = [nested]
    assert Schema({"type": "array", "items": {"$ref": "#"}}).faults(nested) == []
    twice = Schema({"allOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]})
    assert "costs too much" in twice.faults(nested)[0]


def test_unique_items_tells_json_values_apart():
    schema = Schema({"uniqueItems": True})
    assert schema.faults([1, True, *({"n": n} for n in range(5000))]) == []
    assert schema.faults([{"a": [1]}, {"a": [1.0]}])


def test_defaults_are_filled_into_a_copy_at_any_depth():
    line = {"properties": {"count": {"default": 1}}}
    properties = {
        "lines": {"items": {"$ref": "#/$defs/line"}},
        "first": {"$ref": "#/$defs/line", "default": {}},
    }
    value = {"lines": [{}, {"count": None}]}
    filled = Schema({"properties": properties, "$defs": {"line": line}}).with_defaults(value)
    assert filled == {"lines": [{"count": 1}, {"count": None}], "first": {"count": 1}}
    assert value == {"lines": [{}, {"count": None}]}


def test_a_recursive_default_is_filled_once():
    assert Schema({"properties": {"next": {"$ref": "#", "default": {}}}}).with_defaults({}) == {"next": {}}
