import pytest
from jsonschema import Draft202012Validator

from cellmesh.dsl.editor_schema import document_schema
from cellmesh.dsl.load import load_data
from cellmesh.dsl.mermaid import mermaid
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.placement.ladder import DEFAULT_LEVELS
from cellmesh.placement.needs import Needs
from tests.support.documents import document, graph, refusal, skill

S, LATER, LINK = skill(), skill(delay="1d"), {"type": "inbox", "link": True}
IF = {"type": "conditional", "if": "input.x"}
SCHEMA = Draft202012Validator(document_schema(NODE_TYPES))


def one(**keys):
    return document({"a": skill(**keys)})


def loop(nodes, edges=""):
    return document({"up": {"type": "climb", "until": "false", "body": graph(nodes, edges)}})


def ending(node, nodes=None, **keys):
    return document(nodes or {"a": S}, **{"finally": {"nodes": {"z": node}, **keys}})


def reading(text, **keys):
    return skill(input={"value": "${{ " + text + " }}"}, **keys)


@pytest.mark.parametrize(
    "data",
    [
        one(delay="2030-01-31T09:00:00Z", timeout="${{ input.by }}"),
        one(retry={"attempts": 2, "jitter": 0.5, "only": "OSError", "except": ["timeout"]}),
        loop({"a": S, "b": LINK}, "a>b"),
        loop({"if": IF, "a": LATER, "b": LINK}, "if>a:true if>b:false"),
        loop({"if": IF, "a": LATER, "b": skill(end="failed")}, "if>a:true if>b:false"),
        ending(reading("[run.status, run.error, run.cause, nodes.a, errors]"), timeout="1m"),
        document({"finally": S}, timeout="${{ input.by }}", defaults={"timeout": "${{ vars.t }}"}),
    ],
)
def test_the_loader_and_the_editors_schema_accept(data):
    assert load_data(data, NODE_TYPES).name == "test"
    assert SCHEMA.is_valid(data)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (one(delay="2030-01-31"), "is not a timestamp"),
        (one(delay="input.due"), "goes inside ${{ }}"),
        (one(delay="1 month"), "addMonths"),
        (one(delay="${{ nodes.b }}"), "unknown node 'b'"),
        (one(timeout="0s"), "more than 0ms"),
        (one(retry={"attempts": 2, "only": "requests.Timeout"}), "without its module"),
        (one(retry={"attempts": 2, "only": "Rejected"}), "never retried"),
        (one(retry={"attempts": 2, "except": "lost"}), "on_crash"),
        (one(retry={"attempts": 2, "except": "unstarted"}), "placed again"),
        (one(retry={"attempts": 2, "jitter": 20}), "at most 1"),
        (one(retry={"only": "OSError"}), "no second attempt"),
        (document({"a": reading("run.status")}), "read it in metadata.finally"),
        (document({"a": S}, timeout="${{ vars.t }}"), "'vars' is not a name here"),
        (document({"a": S}, defaults={"timeout": "${{ nodes.a }}"}), "'nodes' is not a name here"),
        (document({"a": S}, defaults={"delay": "1s"}), "unknown key 'delay'"),
        (loop({"a": S}), "unless each pass waits"),
        (loop({"if": IF, "a": LATER}, "if>a:true"), "unless each pass waits"),
        (loop({"a": S, "b": LATER}, "a>b:error"), "unless each pass waits"),
        (ending(skill(end="failed")), "cannot have 'end'"),
        (ending(skill(compensate=S)), "cannot have 'compensate'"),
        (ending(reading("run.eror")), "did you mean 'error'"),
        (ending(S, {"finally": S}), "rename the node"),
        (ending(S, output=1), "unknown key 'output'"),
    ],
)
def test_mistakes(data, said):
    assert said in str(refusal(load_data, data, NODE_TYPES))


def test_defaults_reach_every_effect_node_and_yield_to_its_own_keys():
    own = skill(retry={"attempts": 9, "only": "KeyError"}, timeout=None, on_failure="fail", compensate=S)
    retry = {"attempts": 3, "backoff": "2s", "except": "KeyError"}
    data = document({"a": own, "b": LINK}, defaults={"retry": retry, "timeout": "5s", "on_failure": "hold"})
    nodes = {node.id: node for node in load_data(data, NODE_TYPES).by_address.values()}
    assert {
        name: (node.retry.attempts, node.retry.backoff, node.retry.but, node.timeout, node.on_failure)
        for name, node in nodes.items()
    } == {
        "a": (9, 2000, (), None, "fail"),
        "compensate": (3, 2000, ("KeyError",), 5000, "hold"),
        "b": (1, 1000, (), None, "fail"),
    }


@pytest.mark.parametrize(
    ("node", "level"),
    [
        (reading("run.error"), "secret"),
        (reading("run"), "secret"),
        (reading("nodes.a"), "secret"),
        (skill(timeout="${{ nodes.a }}"), "secret"),
        (skill(delay="${{ nodes.a }}"), None),
        (reading("[run.id, run.status, nodes.b]"), None),
    ],
)
def test_clearance_follows_what_finally_and_a_timeout_read(node, level):
    workflow = load_data(ending(node, {"a": skill(placement={"clearance": "secret"}), "b": S}), NODE_TYPES)
    last = workflow.final.settings.body.nodes["z"]
    assert Needs(workflow, DEFAULT_LEVELS).step(last, None).clearance == level


def test_finally_is_drawn():
    assert '"z (skill)"' in mermaid(load_data(ending(S), NODE_TYPES)).partition("finally (finally)")[2]
