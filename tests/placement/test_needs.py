import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellmesh.dsl.load import load_file, load_text
from cellmesh.dsl.model import Placement
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.placement.ladder import DEFAULT_LEVELS, Requirements
from cellmesh.placement.needs import Needs

LEVELS = DEFAULT_LEVELS
SECRET = {"clearance": "secret"}
EU = {"topology": {"region": "eu"}}
US = {"topology": {"region": "us"}}


def skill(reads=None, level=None, **keys):
    node = {"type": "skill", "skill": "work", **keys}
    if reads:
        node["input"] = {"value": f"${{{{ {reads} }}}}"}
    if level:
        node["placement"] = {"clearance": level}
    return node


def chain(**nodes):
    return {"nodes": nodes, "edges": [{"from": a, "to": b} for a, b in pairwise(nodes)]}


def each(over, body, **keys):
    return {"type": "parallel", "over": over, "body": body, **keys}


def climb(body, **keys):
    return {"type": "climb", "state": {}, "body": body, "until": "false", "max_iterations": 3, **keys}


def text(graph, name="example", **metadata):
    return json.dumps({"cellmesh": 1, "metadata": {"name": name, **metadata}, **graph})


def load(graph, **metadata):
    return load_text(text(graph, **metadata), NODE_TYPES)


def find(workflow, name):
    (node,) = (node for node in workflow.by_address.values() if node.id == name)
    return node


def level(workflow, name, **options):
    return Needs(workflow, LEVELS, **options).step(find(workflow, name), "skill:work").clearance


def test_a_document_that_names_no_placement_needs_only_the_offer():
    workflow = load(chain(a=skill(), b=skill("nodes.a")))
    needs = Needs(workflow, LEVELS)
    assert needs.step(find(workflow, "b"), "skill:work") == Requirements("skill:work")
    assert needs.coordinator == Requirements()
    assert needs.faults() == []


def test_placements_combine_and_never_loosen():
    own = {"topology": {"region": ["eu", "us"], "zone": "a"}, "clearance": "public", "data": ["orders"]}
    workflow = load(
        chain(all=each("[1]", chain(a=skill(placement=own)), placement={"gpu": True, "data": ["users"]})),
        placement={"topology": {"region": ["eu", "uk"]}, "clearance": "internal"},
    )
    needs = Needs(workflow, LEVELS, inherited=Placement(topology={"tier": ("prod",)}))
    topology = (("region", ("eu",)), ("tier", ("prod",)), ("zone", ("a",)))
    assert needs.step(find(workflow, "a"), "skill:work") == Requirements(
        "skill:work", topology, "internal", gpu=True, data=("users", "orders")
    )


def test_a_compensation_and_a_reminder_inherit_their_nodes_placement():
    ask = {"type": "human_approval", "approvers": ["role:finance"], "remind": {"after": "1h", "do": skill()}}
    workflow = load(chain(a=skill(placement=EU, compensate=skill()), ask={**ask, "placement": US}))
    needs = Needs(workflow, LEVELS)
    assert needs.step(find(workflow, "a").compensate, None).topology == (("region", ("eu",)),)
    assert needs.step(find(workflow, "ask").remind.do, None).topology == (("region", ("us",)),)


@pytest.mark.parametrize(("placement", "model"), [({}, "small"), ({"model": "large"}, "large")])
def test_a_model_turn_prefers_its_own_model_by_default(placement, model):
    workflow = load(chain(a={"type": "agent", "model": "small", "prompt": "Hello", "placement": placement}))
    assert Needs(workflow, LEVELS).step(find(workflow, "a"), "model:small").model == model


def test_the_coordinator_needs_the_documents_topology_and_its_highest_level():
    body = chain(a=skill(placement={**SECRET, "topology": {"zone": "a"}}))
    workflow = load(chain(all=each("[1]", body)), placement={**EU, "gpu": True})
    assert Needs(workflow, LEVELS).coordinator == Requirements(None, (("region", ("eu",)),), "secret")


SOURCE = skill(level="secret")
JOIN = {"type": "join", "strategy": "all"}


def after_error(**nodes):
    graph = chain(**nodes)
    graph["edges"][-1]["case"] = "error"
    return graph


REACHED = {
    "an output": chain(a=SOURCE, it=skill("nodes.a")),
    "a chain of reads": chain(a=SOURCE, b=skill("nodes.a"), it=skill("nodes.b")),
    "a computed key": chain(a=SOURCE, b=skill(), it=skill("nodes[input.name]")),
    "all nodes": chain(a=SOURCE, b=skill(), it=skill("nodes")),
    "all nodes, from a body": chain(a=SOURCE, all=each("[1]", chain(it=skill("nodes")))),
    "an error": after_error(a=SOURCE, it=skill("errors.a")),
    "an error inside a body": after_error(
        all=each("[1]", chain(a=SOURCE, b=skill())), it=skill("errors.all")
    ),
    "a setting": chain(a=SOURCE, it={"type": "agent", "model": "small", "prompt": "${{ nodes.a }}"}),
    "a variable": chain(a={**SOURCE, "set": {"v": "${{ output }}"}}, it=skill("vars.v")),
    "all variables": chain(a={**SOURCE, "set": {"v": "${{ output }}"}}, it=skill("vars")),
    "what a set reads": chain(a=SOURCE, b=skill(set={"v": "${{ nodes.a }}"}), it=skill("vars.v")),
    "a variable set in an earlier pass": chain(
        start=skill(set={"v": 0, "w": 0}),
        loop=climb(
            chain(
                it=skill("vars.v"),
                b=skill("vars.w", set={"v": "${{ output }}"}),
                a={**SOURCE, "set": {"w": "${{ output }}"}},
            )
        ),
    ),
    "item": chain(a=SOURCE, all=each("nodes.a", chain(it=skill("item")))),
    "index": chain(a=SOURCE, all=each("nodes.a", chain(it=skill("index")))),
    "an outer item": chain(a=SOURCE, all=each("nodes.a", chain(loop=climb(chain(it=skill("item")))))),
    "the first state": chain(a=SOURCE, loop=climb(chain(it=skill("state")), state="${{ nodes.a }}")),
    "a later state": chain(loop=climb(chain(it=skill("state"), a=SOURCE))),
    "a join": chain(a=SOURCE, both=JOIN, it=skill("nodes.both")),
    "an error that a join absorbed": after_error(
        a=SOURCE, b=skill(), first={**JOIN, "strategy": "any"}, it=skill("errors.first")
    ),
    "a body's sink": chain(all=each("[1]", chain(a=SOURCE)), it=skill("nodes.all")),
    "a body's output": chain(
        all=each("[1]", {**chain(a=SOURCE, b=skill()), "output": "${{ nodes.a }}"}), it=skill("nodes.all")
    ),
    "a container's own level": chain(all=each("[1]", chain(it=skill()), placement=SECRET)),
}
NOT_REACHED = {
    "an edge alone": chain(a=SOURCE, it=skill()),
    "a node that only followed": chain(a=SOURCE, b=skill(), it=skill("nodes.b")),
    "a node that is not upstream": chain(b=skill(), it=skill("nodes"), a=SOURCE),
    "another variable": chain(a={**SOURCE, "set": {"v": 1}}, b=skill(set={"w": 1}), it=skill("vars.w")),
    "its set": chain(a=SOURCE, it=skill(set={"v": "${{ nodes.a }}"})),
    "its compensation": chain(a=SOURCE, it=skill(compensate=skill("nodes.a"))),
    "the condition of an edge": {
        "nodes": {"a": SOURCE, "b": skill(), "it": skill("nodes.b")},
        "edges": [{"from": "a", "to": "b"}, {"from": "b", "to": "it", "when": "nodes.a > 1"}],
    },
    "an item that is not read": chain(a=SOURCE, all=each("nodes.a", chain(it=skill()))),
    "an item beside a secret sink": chain(all=each("[1]", chain(it=skill("item"), a=SOURCE))),
    "a hidden item": chain(a=SOURCE, all=each("nodes.a", chain(inner=each("[1]", chain(it=skill("item")))))),
    "a hidden node": chain(a=SOURCE, all=each("[1]", chain(a=skill(), it=skill("nodes.a")))),
    "what a body keeps": chain(all=each("[1]", chain(a=SOURCE, b=skill())), it=skill("nodes.all")),
}


@pytest.mark.parametrize("way", REACHED)
def test_clearance_follows(way):
    assert level(load(REACHED[way]), "it") == "secret"


@pytest.mark.parametrize("way", NOT_REACHED)
def test_clearance_does_not_follow(way):
    assert level(load(NOT_REACHED[way]), "it") is None


@pytest.mark.parametrize(("reads", "expected"), [("output", "secret"), ("nodes.a", "secret"), (None, None)])
def test_a_compensation_needs_what_it_reads(reads, expected):
    workflow = load(chain(a=SOURCE, b=skill("nodes.a", compensate=skill(reads))))
    assert level(workflow, "compensate") == expected


def test_a_judge_needs_the_answers_but_an_agent_does_not_need_its_peers():
    agent = {"type": "agent", "model": "small", "prompt": "Which?"}
    agents = {"cleared": {**agent, "placement": SECRET}, "plain": agent}
    vote = {"type": "consensus", "method": "majority", "agents": agents, "judge": agent}
    workflow = load(chain(vote=vote, it=skill("nodes.vote")))
    assert [level(workflow, name) for name in ("plain", "judge", "it")] == [None, "secret", "secret"]


def redacting(to, **metadata):
    return load(chain(a=SOURCE, redact=skill("nodes.a", declassify=to), it=skill("nodes.redact")), **metadata)


def test_declassify_lowers_the_output_and_not_the_node_itself():
    workflow = redacting("internal")
    assert level(workflow, "redact", published=True) == "secret"
    assert level(workflow, "it", published=True) == "internal"
    assert Needs(workflow, LEVELS, published=True).faults() == []


def test_declassify_in_an_unpublished_document_is_a_fault_and_lowers_nothing():
    workflow = redacting("public")
    assert level(workflow, "it") == "secret"
    (fault,) = Needs(workflow, LEVELS).faults()
    assert "redact: declassify" in fault and "cellmesh publish" in fault


def test_declassify_stops_at_the_documents_level_and_at_the_inherited():
    assert level(redacting("public", placement={"clearance": "internal"}), "it", published=True) == "internal"
    inherited = Placement(clearance="confidential")
    assert level(redacting("public"), "it", published=True, inherited=inherited) == "confidential"


def test_an_unknown_level_is_a_fault_and_is_never_outranked():
    workflow = load(chain(a=skill(level="top"), it=skill("nodes.a", level="secret")))
    assert level(workflow, "it") == "top"
    (fault,) = Needs(workflow, LEVELS).faults()
    assert "a: 'top' is not a level" in fault and "public, internal, confidential, secret" in fault


def test_a_mesh_may_have_its_own_levels():
    workflow = load(chain(a=skill(level="red"), it=skill("nodes.a", level="green")))
    assert Needs(workflow, ["green", "red"]).step(find(workflow, "it"), None).clearance == "red"


def test_a_contradiction_is_reported_once_where_it_arises():
    workflow = load(chain(all=each("[1]", chain(a=skill(placement=EU)), placement=US)))
    needs = Needs(workflow, LEVELS, inherited=Placement(topology={"region": ("eu",)}))
    (fault,) = needs.faults()
    assert "all: topology 'region' must be us here, but what encloses it requires eu" in fault
    assert needs.step(find(workflow, "a"), None).topology == (("region", ()),)


@pytest.fixture
def with_child(tmp_path):
    def build(graph, child, **metadata):
        (tmp_path / "child.yaml").write_text(child)
        (tmp_path / "parent.yaml").write_text(text(graph, **metadata))
        return load_file(tmp_path / "parent.yaml", NODE_TYPES)

    return build


def subgraph(**keys):
    return {"type": "subgraph", "workflow": "./child.yaml", **keys}


def test_a_child_inherits_the_placement_and_the_level_of_what_it_is_handed(with_child):
    start = subgraph(input={"value": "${{ nodes.a }}"}, placement={"topology": {"zone": "a"}})
    workflow = with_child(chain(a=SOURCE, start=start), text(chain(it=skill()), "child"), placement=EU)
    inherited = Needs(workflow, LEVELS).for_child(find(workflow, "start"))
    assert inherited == Placement({"region": ("eu",), "zone": ("a",)}, "secret")
    (child,) = workflow.subgraphs.values()
    assert level(child, "it", inherited=inherited) == "secret"
    assert Needs(child, LEVELS, inherited=inherited).coordinator.clearance == "secret"


@pytest.mark.parametrize(("reads", "expected"), [("nodes.a", "secret"), (None, None)])
def test_a_childs_output_has_the_level_that_reached_it(with_child, reads, expected):
    child = text(chain(a=SOURCE, b=skill(reads)), "child")
    workflow = with_child(chain(start=subgraph(), it=skill("nodes.start")), child)
    needs = Needs(workflow, LEVELS)
    assert level(workflow, "it") == expected
    assert needs.coordinator.clearance == "secret"
    assert needs.for_child(find(workflow, "start")).clearance is None


def test_a_childs_error_has_its_highest_level(with_child):
    child = text(chain(a=SOURCE, b=skill()), "child")
    assert level(with_child(after_error(start=subgraph(), it=skill("errors.start")), child), "it") == "secret"


def test_a_live_variable_keeps_its_level_in_the_parent(with_child):
    child = text(chain(a={**SOURCE, "set": {"v": "${{ output }}"}}, b=skill()), "child")
    workflow = with_child(chain(start=subgraph(live_variables=["v"]), it=skill("vars.v")), child)
    assert level(workflow, "it") == "secret"


def test_a_childs_faults_are_found_before_the_parent_starts(with_child):
    child = text(chain(a=skill(placement=US), b=skill(level="top")), "child")
    unknown, clash = Needs(with_child(chain(start=subgraph()), child, placement=EU), LEVELS).faults()
    assert unknown.startswith("subgraph 'child', ") and "'top' is not a level" in unknown
    assert clash.startswith("subgraph 'child', ") and "must be us here" in clash


def test_a_level_crosses_a_chain_far_longer_than_the_recursion_limit():
    nodes = {"n0": SOURCE} | {f"n{n}": skill(f"nodes.n{n - 1}") for n in range(1, 3000)}
    assert level(load(chain(**nodes)), "n2999") == "secret"


@st.composite
def marked_chains(draw):
    """For each node in turn: the rank of its own level, and the earlier nodes that it reads."""
    count = draw(st.integers(2, 7))
    earlier = [st.sets(st.integers(0, n - 1), max_size=2) if n else st.just(set()) for n in range(count)]
    return [(draw(st.integers(0, 3)), draw(reads)) for reads in earlier]


def ranks(marks):
    nodes = {
        f"n{n}": skill("[" + ", ".join(f"nodes.n{source}" for source in reads) + "]", LEVELS[rank])
        for n, (rank, reads) in enumerate(marks)
    }
    workflow = load(chain(**nodes))
    needs = Needs(workflow, LEVELS)
    return [LEVELS.index(needs.step(node, None).clearance) for node in workflow.graph.nodes.values()]


@settings(max_examples=50)
@given(marked_chains())
def test_a_node_needs_exactly_the_highest_of_its_own_level_and_its_sources(marks):
    found = ranks(marks)
    assert found == [max([rank, *(found[source] for source in reads)]) for rank, reads in marks]


@settings(max_examples=50)
@given(marked_chains(), st.data())
def test_raising_one_nodes_level_lowers_no_other(marks, data):
    at = data.draw(st.integers(0, len(marks) - 1))
    raised = [(min(rank + (n == at), 3), reads) for n, (rank, reads) in enumerate(marks)]
    assert all(after >= before for before, after in zip(ranks(marks), ranks(raised), strict=True))
