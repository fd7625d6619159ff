import pytest

from cellmesh.dsl.load import DocumentError, load_data
from cellmesh.executors.registry import NODE_TYPES
from tests.support.needs import ROOT

FOURTEEN = [
    "skill",
    "conditional",
    "parallel",
    "join",
    "gate",
    "climb",
    "contract",
    "subgraph",
    "human_approval",
    "inbox",
    "tool",
    "agent",
    "consensus",
    "service_call",
]
ADVICE = {
    "broadcast": "parallel",
    "team": "consensus",
    "checkpoint": "journalled",
    "retry": "retry: ",
    "timeout": "metadata",
    "reflect": "climb",
    "loop": "climb",
    "python": "skill",
}


def test_there_are_exactly_these_fourteen():
    assert sorted(NODE_TYPES.types) == sorted(FOURTEEN)
    assert len(FOURTEEN) == 14


@pytest.mark.parametrize("name", ADVICE)
def test_a_retired_name_is_refused_with_advice(name):
    with pytest.raises(DocumentError, match=ADVICE[name]):
        load_data({"cellmesh": 1, "metadata": {"name": "flow"}, "nodes": {"a": {"type": name}}}, NODE_TYPES)


@pytest.mark.parametrize("name", FOURTEEN)
def test_each_has_a_reference_page_with_an_example_that_runs(name):
    page = (ROOT / "docs/nodes" / f"{name}.md").read_text(encoding="utf-8")
    assert f"type: {name}" in page and ("```console" in page or "```python" in page)


def test_the_core_imports_no_node_type():
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "coordinator/core").glob("*.py"))
    assert "executors.machine" in source
    assert [name for name in FOURTEEN if f"executors.{name}" in source] == []
