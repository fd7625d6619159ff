"""Slips with which a run would complete, having done the wrong thing."""

from hashlib import sha256

import pytest

from cellmesh.dsl.data import parse_text
from cellmesh.dsl.load import load_data, restore
from cellmesh.dsl.values import encode
from cellmesh.executors.registry import NODE_TYPES
from tests.support.documents import document, refusal, skill

ANY, ALL = {"type": "join", "strategy": "any"}, {"type": "join"}
SWITCH = {"type": "conditional", "switch": "input.a"}


def contract(schema, value="${{ input }}"):
    return document({"terms": {"type": "contract", "schema": schema, "value": value}})


def warnings(data):
    return [str(warning) for warning in load_data(data, NODE_TYPES).warnings]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (contract({"requried": ["id"]}), "did you mean 'required'?"),
        (contract({"properties": {"n": {"maximun": 9}}}), "did you mean 'maximum'?"),
        (contract({"items": {"max": 9}}), "did you mean 'maximum'?"),
        (contract({"min_length": 1}), "did you mean 'minLength'?"),
        (document({"a": skill()}, inputs={"env": {"required": True}}), "a field goes under 'properties'"),
        (document({"a": skill()}, inputs={"amount": "number"}), "a field goes under 'properties'"),
        (contract({"required": ["id"]}, "input.order"), "`value` reads no data"),
        (contract({"required": ["id"]}, {"id": "input.id"}), "`value` reads no data"),
        (document({"a": SWITCH, "b": skill()}, "a>b:${{input.b}}"), "a case is fixed"),
    ],
)
def test_a_check_that_would_check_nothing_is_refused_unless_it_is_pinned(data, words):
    [fault] = refusal(load_data, data, NODE_TYPES).faults
    assert words in str(fault)
    source = encode({"format": 1, "document": data, "subgraphs": {}, "contracts": {}})
    digest = sha256(source).digest()
    assert restore(digest, {digest: source}, NODE_TYPES).digest == digest


def test_annotations_and_the_names_of_fields_are_free():
    own = {"x-max": {"type": "number"}, "widget": "textarea", "example": {"type": "a"}, "nullable": True}
    fields = {"max": {}, "requried": {"type": "string", "widget": "number"}}
    assert warnings(contract(own | {"properties": fields})) == []


@pytest.mark.parametrize("before", ["", "é: 日本😀\n", "z: 1\r\ny: 2\r\n"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: Order #${{ input.id }} shipped", "the start of a comment"),
        ("a: #${{ input.colour }}", "the start of a comment"),
        ("a: {text: Hello, world}", "'world' is read as a key with no value"),
        ("a: {cents: 1,500}", "'500' is read as a key with no value"),
        ("a: 1 # was ${{ input.id }}", None),
        ("a: 'Order #${{ input.id }}'", None),
        ("a: {b: , 'c' : null, d: ~}\ne:", None),
    ],
)
def test_yaml_does_not_cut_a_text_short_in_silence(before, text, words):
    faults = parse_text(before + text, "flow.yaml").faults
    assert [words in fault.message for fault in faults] == ([True] if words else [])


@pytest.mark.parametrize(
    "text", ["input.id", "No. {{ input.id }}", "{{input.id}}", "${input.id}", "{{ a.b }}{{ input.id }}"]
)
def test_a_read_that_is_plain_text_is_warned_of(text):
    [warning] = warnings(document({"a": skill(input={"x": [text]})}))
    assert warning.endswith("is plain text, and reads no data (write ${{ input.id }})")


@pytest.mark.parametrize("text", ["input.csv", "item.created", "{{ user.name }}", "${{ 'input.id' }}"])
def test_other_text_is_not(text):
    assert warnings(document({"a": skill(input={"x": text})})) == []


@pytest.mark.parametrize(
    ("join", "edges", "warned"),
    [
        (ALL, "a>j a>h:timeout h>j", True),
        (ALL, "a>b b>j a>h:error h>j", True),
        (ANY, "a>j a>h:timeout h>j", False),
        (ALL, "a>j a>j:error b>j", False),
        (ALL, "a>j b>j a>h:error", False),
    ],
)
def test_a_join_that_its_handler_can_never_reach_is_warned_of(join, edges, warned):
    found = warnings(document({"a": skill(), "b": skill(), "h": skill(), "j": join}, edges))
    assert ["'j' is skipped after a bad outcome of 'a'" in each for each in found] == [True] * warned
