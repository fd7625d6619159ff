import copy
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from cellmesh.dsl.editor_schema import document_schema
from cellmesh.dsl.faults import MAX_FAULTS
from cellmesh.dsl.load import DocumentError, load_data, load_text
from cellmesh.dsl.mermaid import mermaid
from cellmesh.executors.registry import NODE_TYPES
from tests.support.documents import HEAD, document, graph, refusal, skill, text_faults

IF = {"type": "conditional", "if": "input.x"}
SWITCH = {"type": "conditional", "switch": "input.x"}
ANY = {"type": "join", "strategy": "any"}
LINK = {"type": "inbox", "link": True}
AGENT = {"model": "m", "prompt": "p"}
SETS = skill(set={"x": 1})
S = skill()


def reading(expression, **keys):
    return skill(input={"value": "${{ " + expression + " }}"}, **keys)


def each(nodes, edges="", **keys):
    return {"type": "parallel", "over": "input.items", "body": graph(nodes, edges) | keys}


def climb(nodes):
    return {"type": "climb", "max_iterations": 2, "until": "state > 1", "body": graph(nodes)}


def load(*arguments, **metadata):
    return load_data(document(*arguments, **metadata), NODE_TYPES)


RICH = document(
    {
        "a": reading("handles.wait", retry={"attempts": 2, "backoff": "1s"}, compensate=reading("output")),
        "if": IF,
        "wait": LINK | {"remind": {"after": "1h", "do": reading("handles.wait")}, "timeout": "2d"},
        "first": ANY,
        "each": each({"x": reading("[item, nodes.a]")}, output="${{ nodes.x }}"),
        "vote": {"type": "consensus", "agents": {"one": AGENT, "two": AGENT}, "set": {"v": "${{ output }}"}},
    },
    "a>if if>wait:true if>first:false wait>first first>each each>vote",
    placement={"topology": {"region": "eu", "zone": ["a", "b"]}},
    inputs={"type": "object"},
    output="${{ nodes.vote }}",
)


def test_a_document_becomes_a_workflow():
    workflow = load_data(RICH, NODE_TYPES)
    nodes = workflow.graph.nodes
    assert list(nodes) == list(RICH["nodes"])
    assert workflow.placement.topology == {"region": ("eu",), "zone": ("a", "b")}
    assert (nodes["a"].retry.backoff, nodes["wait"].timeout) == (1000, 172_800_000)
    assert [edge.case for edge in workflow.graph.incoming["first"]] == ["false", None]
    assert workflow.graph.racers == {"a", "if", "wait"}
    assert workflow.graph.reads == ("vote",)
    assert nodes["a"].handles == ("wait",)
    assert {"/".join(address) for address in workflow.by_address if len(address) > 2} == {
        "nodes/a/compensate",
        "nodes/wait/remind/do",
        "nodes/each/body/nodes/x",
        "nodes/vote/agents/one",
        "nodes/vote/agents/two",
    }


def test_reads_of_a_body_count_for_its_node_unless_the_body_hides_them():
    body = each({"b": S, "x": reading("[nodes.a, nodes.b]")}, "b>x")
    workflow = load({"a": S, "b": S, "each": body}, "a>b b>each")
    assert workflow.graph.nodes["each"].reads == ("a",)
    assert workflow.by_address["nodes", "each", "body", "nodes", "x"].reads == ("a", "b")


def test_a_computed_key_reads_all_that_is_upstream():
    nodes = {"a": S, "b": S, "c": reading("[nodes[input.k], handles[input.k]]"), "other": LINK}
    node = load(nodes, "a>b b>c").graph.nodes["c"]
    assert (node.reads, node.handles) == (("a", "b"), ("other",))


def test_the_condition_of_an_edge_is_read_by_its_source():
    data = document({"a": S, "b": S, "c": S}, "a>b b>c")
    data["edges"][1]["when"] = "output.ok && nodes.a.ok && nodes.b.ok"
    assert load_data(data, NODE_TYPES).graph.nodes["b"].reads == ("a", "b")


def test_ids_are_any_printable_text():
    ids = ["a", "a/b", "a.b", "a:b", "é", "007", "a b"]
    assert [node.address for node in load(dict.fromkeys(ids, S)).graph.nodes.values()] == [
        ("nodes", name) for name in ids
    ]


def test_a_condition_that_yaml_reads_as_a_boolean_is_that_literal():
    workflow = load_text(HEAD + "nodes: {a: {type: conditional, if: true}}", NODE_TYPES)
    assert workflow.graph.nodes["a"].settings.condition.evaluate({}) is True


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [
        ({"a": reading("vars.given_by_caller")}, ""),
        ({"a": SETS, "b": S, "c": SETS}, "a>b b>c"),
        ({"if": IF, "a": SETS, "m": S, "b": SETS}, "if>a:true if>m:false m>b"),
        ({"if": IF, "a": SETS, "b": S, "j": ANY, "c": SETS}, "if>a:true if>b:false a>j b>j j>c"),
        ({"s": SWITCH, "a": SETS, "b": SETS, "c": SETS}, "s>a:1 s>b:2 s>c:default"),
        ({"try": S, "a": SETS, "b": SETS}, "try>a try>b:error"),
        ({"if": IF, "j": {"type": "join"}}, "if>j:true if>j:false"),
        ({"if": IF, "a": S, "b": S, "c": S}, "if>a:true if>b:true a>c b>c"),
        ({"a": S, "b": S, "c": S, "d": S}, "a>b a>c:ok b>d c>d"),
        ({"a-b": S, "a": S, "c": reading('nodes["a-b"] - nodes.a')}, "a-b>c a>c"),
        ({"c": climb({"a": SETS})}, ""),
    ],
)
def test_sound_graphs_load(nodes, edges):
    assert list(load(nodes, edges).graph.nodes) == list(nodes)


KEY_FAULTS = [
    ({"a": {"type": "skill", "skil": "x"}}, "", "did you mean 'skill'"),
    ({"a": {"type": "skill"}}, "", "needs 'skill'"),
    ({"a": {"type": "skil"}}, "", "did you mean 'skill'"),
    ({"a": {"type": "loop"}}, "", "climb"),
    ({"a": {"skill": "x"}}, "", "needs a 'type'"),
    ({"a": None}, "", "must be a map"),
    ({}, "", "at least one node"),
    ({"x" * 256: S}, "", "255"),
    ({"a": skill(timeout=30)}, "", "30s"),
    ({"a": skill(retry={"attempts": 0})}, "", "at least 1"),
    ({"a": skill(retry={"attempts": True})}, "", "whole number"),
    ({"a": skill(on_crash="hodl")}, "", "did you mean 'hold'"),
    ({"a": skill(skill=7)}, "", "quotes"),
    ({"a": IF | {"if": None}}, "", "is empty"),
    ({"a": IF | {"input": {}}}, "", "takes no 'input'"),
    ({"a": skill(remind={"after": "1h", "do": S})}, "", "waits"),
    ({"a": skill(compensate=IF)}, "", "cannot be used inline"),
    ({"a": skill(compensate=SETS)}, "", "inline node cannot have 'set'"),
    ({"a": {"type": "consensus", "agents": {"one": S, "two": AGENT}}}, "", "always of type 'agent'"),
    ({"a": each({"x": skill(colour=1)})}, "", "unknown key 'colour'"),
]
GRAPH_FAULTS = [
    ({"a\n": S}, "", "printable"),
    ({"a": {"type": "conditional"}}, "", "switch"),
    ({"assess": S, "b": S}, "asess>b", "did you mean 'assess'"),
    ({"a": S, "b": S, "c": S}, "a>b b>c c>a", "'a' -> 'b' -> 'c' -> 'a'"),
    ({"a": S}, "a>a", "'a' -> 'a'"),
    ({"a": S, "b": S}, "a>b a>b:ok", "repeated"),
    ({"a": S, "b": S}, "a>b:eror", "did you mean 'error'"),
    ({"a": IF, "b": S}, "a>b", "needs a 'case'"),
    ({"a": reading("1 +")}, "", "bad expression"),
    ({"a": reading("launch(1)")}, "", "unknown function 'launch'"),
    ({"a": reading("inputs.x")}, "", "did you mean 'input'"),
    ({"a": reading("item")}, "", "not a name here"),
    ({"a": reading("output")}, "", "not a name here"),
    ({"a": reading("nodes.a")}, "", "its own result"),
    ({"a": S, "b": reading("errors.a")}, "", "not upstream"),
    ({"a": S, "b": each({"x": reading("nodes.a")})}, "", "not upstream of 'b'"),
    ({"a": S, "b": each({"a": S, "x": reading("nodes.a")})}, "a>b", "not upstream of 'x'"),
    ({"a": each({"x": S}), "b": reading("nodes.x")}, "a>b", "unknown node 'x'"),
    ({"a": S, "b": reading("handles.a")}, "", "no handle"),
    ({"a-b": S, "c": reading("nodes.a-b")}, "a-b>c", 'nodes["a-b"]'),
    ({"a": S, "a-1": S, "c": reading("nodes.a-1")}, "a>c a-1>c", 'nodes["a-1"]'),
    ({"if": IF, "a": S}, "if>a:true if>a:false", "'a' can never run"),
    ({"if": IF, "a": S, "b": S, "c": S, "d": S}, "if>a:true if>b:false a>c b>c c>d", "'c' can never run"),
    ({"a": S, "b": S, "c": S}, "a>b:error a>c b>c", "'c' can never run"),
    ({"a": skill(end="failed"), "b": S}, "a>b", "ends the run"),
    ({"a": S, "j": {"type": "join", "strategy": "quorum", "count": 2}}, "a>j", "waits for 2"),
    ({"j": ANY}, "", "has none"),
    ({"a": SETS, "b": SETS}, "", "in either order"),
    ({"if": IF, "a": SETS, "b": SETS, "c": S}, "if>a:true if>b:true if>c:false", "in either order"),
    ({"a": SETS, "b": S, "j": ANY, "c": SETS}, "a>j b>j j>c", "in either order"),
    ({"a": SETS, "b": climb({"x": SETS})}, "", "in either order"),
    ({"a": each({"c": climb({"x": SETS})})}, "", "at the same time"),
    ({"a": skill(placement={"topology": {"region": "us"}})}, "", "contradicts"),
]


@pytest.mark.parametrize(("nodes", "edges", "words"), KEY_FAULTS + GRAPH_FAULTS)
def test_one_mistake_gives_one_fault(nodes, edges, words):
    [fault] = refusal(load, nodes, edges, placement={"topology": {"region": "eu"}}).faults
    assert words in str(fault)


def test_every_fault_is_reported_at_once_in_the_order_of_the_text():
    text = HEAD + (
        "nodes:\n"
        "  a:\n"
        "    type: skill\n"
        "    skill: x\n"
        "    skill: y\n"
        "    timout: 1s\n"
        "    input:\n"
        "      fine: ${{ input.x }}\n"
        "      list:\n"
        "        - ${{ nodes.b }}\n"
        "  b: {type: nope}\n"
        "edges:\n"
        "  - {from: a, to: c}\n"
    )
    places = [(fault.line, fault.column) for fault in text_faults(text)]
    assert places == [(7, 5), (8, 5), (12, 11), (13, 13), (15, 19)]


def test_faults_in_json_have_lines_too():
    text = json.dumps(document({"a": S, "b": S}, "a>b b>nowhere"), indent=2)
    [fault] = text_faults(text, origin="flow.json")
    assert text.splitlines()[fault.line - 1][fault.column - 1 :] == '"nowhere"'
    assert str(fault).startswith(f"flow.json:{fault.line}:{fault.column}: unknown node")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a workflow"),
        ("cellmesh: 2", "version"),
        ("nodes: {}", "cellmesh: 1"),
        ("cellmesh: 1", "name"),
    ],
)
def test_the_top_level_is_checked(text, words):
    assert any(words in str(fault) for fault in text_faults(text))


def test_faults_are_bounded():
    faults = refusal(load, {f"n{index}": {"type": "nope"} for index in range(1000)}).faults
    assert len(faults) == MAX_FAULTS + 1
    assert "stopped after" in faults[-1].message


def test_a_long_chain_and_deep_bodies_need_no_deep_stack():
    nodes = {f"n{index}": reading("nodes.n0", set={"x": 1}) if index else S for index in range(3000)}
    workflow = load(nodes, " ".join(f"n{index}>n{index + 1}" for index in range(2999)))
    assert workflow.graph.nodes["n2999"].reads == ("n0",)
    nested = S
    for _ in range(40):
        nested = each({"x": nested})
    assert len(load({"a": nested}).by_address) == 41


def test_a_small_document_imports_no_heavy_library():
    script = (
        "import sys; from cellmesh.dsl.load import load_text\n"
        "from cellmesh.executors.registry import NODE_TYPES\n"
        f"load_text({HEAD + 'nodes: {a: {type: skill, skill: s}}'!r}, NODE_TYPES)\n"
        "print({'networkx', 'jsonschema', 're2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def slots(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    10**400,
    "",
    "a",
    "${{",
    "${{ nodes }}",
    "join",
    [],
    [[]],
    [{}],
    {},
    {"a": {}},
    S,
    IF,
]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from(ODD)), min_size=1, max_size=3))
def test_a_damaged_document_loads_or_gives_placed_faults(changes):
    data = json.loads(json.dumps(RICH))
    for choice, value in changes:
        found = list(slots(data))
        holder, key = found[choice % len(found)]
        holder[key] = copy.deepcopy(value)
    try:
        load_text(json.dumps(data), NODE_TYPES)
    except DocumentError as error:
        assert all(fault.line == 1 for fault in error.faults)
    else:
        assert EDITOR.is_valid(data)


EDITOR = Draft202012Validator(document_schema(NODE_TYPES))


def test_the_editor_schema_is_a_schema_that_accepts_a_good_document():
    Draft202012Validator.check_schema(EDITOR.schema)
    EDITOR.validate(RICH)


@pytest.mark.parametrize(("nodes", "edges", "words"), KEY_FAULTS)
def test_the_editor_schema_rejects_bad_keys_and_types(nodes, edges, words):
    assert not EDITOR.is_valid(document(nodes, edges))


def test_mermaid_draws_bodies_and_escapes_all_text():
    workflow = load({"s": SWITCH, '"]<b>': each({"end": S})}, "")
    assert mermaid(workflow).splitlines() == [
        "flowchart TD",
        '  n0{"s (conditional)"}',
        '  subgraph n1 ["#34;#93;#60;b#62; (parallel)"]',
        '    n2["end (skill)"]',
        "  end",
    ]
    assert '  n0 -->|"a#124;#34;"| n1' in mermaid(load({"s": SWITCH, "b": S}, 's>b:a|"'))
