import pytest

from cellmesh.dsl.load import load_data
from cellmesh.executors.registry import NODE_TYPES
from tests.support.documents import document, refusal, skill

NODES = {"first": skill(), "second": {**skill(), "input": {"x": "${{ nodes.first }}"}}}


@pytest.mark.parametrize(("edge", "typo"), [("frist>second", "frist"), ("first>secnod", "secnod")])
def test_a_mistyped_edge_end_is_not_also_told_as_a_missing_edge(edge, typo):
    told = str(refusal(load_data, document(NODES, edge), NODE_TYPES))
    assert f"unknown node '{typo}'" in told
    assert "not upstream" not in told


def test_a_missing_edge_is_still_told():
    assert "not upstream" in str(refusal(load_data, document(NODES), NODE_TYPES))
