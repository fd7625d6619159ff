import json
from hashlib import sha256
from types import SimpleNamespace

import pytest

from cellmesh.dsl.load import MAX_INCLUDE_DEPTH, load_data, load_file, load_text, restore
from cellmesh.dsl.model import Include
from cellmesh.executors.registry import NODE_TYPES
from tests.support.documents import HEAD, document, refusal, skill

LEAF = document({"a": skill()})
TERMS = {"clauses": [{"name": "positive", "check": "nodes.a > 0"}]}


def including(*names):
    return document({f"n{index}": {"type": "subgraph", "workflow": name} for index, name in enumerate(names)})


def save(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def published(workflows=(), contracts=()):
    return SimpleNamespace(workflow=dict(workflows).get, contract=dict(contracts).get)


def sources(workflow):
    return {digest: member.source for digest, member in workflow.family().items()}


def test_the_digest_depends_on_the_data_and_not_on_how_it_was_saved():
    text = HEAD + "nodes:\n  a: {type: skill, skill: work}\nedges: []\n"
    forms = [text, "\ufeff" + text.replace("\n", "  \r\n"), json.dumps(LEAF, indent="\t")]
    assert {load_text(form, NODE_TYPES).digest for form in forms} == {load_data(LEAF, NODE_TYPES).digest}
    assert load_text(text.replace("work", "rest"), NODE_TYPES).digest != load_data(LEAF, NODE_TYPES).digest


def test_files_are_relative_to_their_includer_and_load_once(tmp_path):
    save(tmp_path / "parts/leaf.json", LEAF)
    save(tmp_path / "parts/middle.json", including("leaf.json"))
    top = save(tmp_path / "top.json", including("parts/middle.json", "parts/leaf.json"))
    files = []
    before = load_file(top, NODE_TYPES, files=files)
    assert [path.name for path in files] == ["top.json", "middle.json", "leaf.json"]
    save(tmp_path / "parts/leaf.json", document({"b": skill()}))
    assert load_file(top, NODE_TYPES).digest != before.digest


def test_a_document_that_is_not_a_file_reads_no_file(tmp_path):
    leaf = save(tmp_path / "leaf.json", LEAF)
    error = refusal(
        load_text, json.dumps(including(str(leaf))), NODE_TYPES, origin=str(tmp_path / "top.json")
    )
    assert "did not come from one" in str(error)
    assert error.unresolved == []


def test_a_workflow_cannot_include_itself(tmp_path):
    save(tmp_path / "b.json", including("./a.json"))
    error = refusal(load_file, save(tmp_path / "a.json", including("b.json")), NODE_TYPES)
    assert "'a.json' -> 'b.json' -> 'a.json'" in str(error)
    older = published({"test": load_data(LEAF, NODE_TYPES)})
    assert "includes itself" in str(refusal(load_data, including("test"), NODE_TYPES, older))


def test_depth_is_limited_and_shared_files_do_not_multiply(tmp_path):
    save(tmp_path / "0.json", LEAF)
    for level in range(MAX_INCLUDE_DEPTH + 1):
        save(tmp_path / f"{level + 1}.json", including(f"{level}.json", f"./{level}.json"))
    deepest = load_file(tmp_path / f"{MAX_INCLUDE_DEPTH}.json", NODE_TYPES)
    assert restore(deepest.digest, sources(deepest), NODE_TYPES).digest == deepest.digest
    assert "deep" in str(refusal(load_file, tmp_path / f"{MAX_INCLUDE_DEPTH + 1}.json", NODE_TYPES))
    assert "deep" in str(refusal(load_data, including("deep"), NODE_TYPES, published({"deep": deepest})))


def test_what_is_not_published_is_listed_for_the_caller_to_fetch(tmp_path):
    save(tmp_path / "child.json", document({"c": {"type": "contract", "contract": "terms"}}))
    error = refusal(load_file, save(tmp_path / "top.json", including("other", "child.json")), NODE_TYPES)
    assert error.unresolved == [Include("workflow", "other"), Include("contract", "terms", contract=True)]
    assert [fault.file for fault in error.faults] == [
        str(tmp_path / "top.json"),
        str(tmp_path / "child.json"),
    ]


def test_a_contract_reads_in_the_scope_of_its_node():
    nodes = {"a": skill(), "c": {"type": "contract", "contract": "terms"}}
    resolver = published(contracts={"terms": TERMS})
    assert load_data(document(nodes, "a>c"), NODE_TYPES, resolver).graph.nodes["c"].reads == ("a",)
    assert "in 'terms': node 'a' is not upstream" in str(
        refusal(load_data, document(nodes), NODE_TYPES, resolver)
    )


def test_a_pinned_workflow_is_restored_without_its_resolver():
    nodes = {
        "a": skill(input={"big": 10**40, "small": 1e-7}),
        "c": {"type": "contract", "contract": "terms"},
        "s": {"type": "subgraph", "workflow": "leaf"},
    }
    resolver = published({"leaf": load_data(LEAF, NODE_TYPES)}, {"terms": TERMS})
    workflow = load_data(document(nodes, "a>c"), NODE_TYPES, resolver)
    restored = restore(workflow.digest, sources(workflow), NODE_TYPES)
    assert sources(restored) == sources(workflow)
    assert restored.contracts["terms"].clauses[0].name == "positive"
    assert restored.graph.nodes["a"].input.source == nodes["a"]["input"]
    assert "missing" in str(refusal(restore, workflow.digest, {workflow.digest: workflow.source}, NODE_TYPES))
    changed = {digest: source.replace(b"work", b"fork") for digest, source in sources(workflow).items()}
    assert "does not match" in str(refusal(restore, workflow.digest, changed, NODE_TYPES))


def pinned(**changes):
    return json.dumps({"format": 1, "document": LEAF, "subgraphs": {}, "contracts": {}} | changes).encode()


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"\xff",
        b'{"document":' + b"[" * 100_000,
        pinned(format=2),
        pinned(document=[]),
        pinned(subgraphs={"a": "zz"}),
        pinned(document=including("leaf.json")),
        pinned(document=document({"c": {"type": "contract", "contract": "x"}}), contracts={"x": 1}),
    ],
    ids=range(8),
)
def test_a_damaged_source_is_a_document_error(source):
    digest = sha256(source).digest()
    assert refusal(restore, digest, {digest: source}, NODE_TYPES).faults
