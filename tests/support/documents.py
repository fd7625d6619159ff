"""Short ways to write documents for the loader's tests."""

import pytest

from cellmesh.dsl.load import DocumentError, load_text
from cellmesh.executors.registry import NODE_TYPES

HEAD = "cellmesh: 1\nmetadata: {name: test}\n"


def skill(**keys):
    return {"type": "skill", "skill": "work", **keys}


def graph(nodes, edges=""):
    """`edges` is like "a>b b>c:true", where what follows the colon is the case."""
    written = []
    for edge in edges.split():
        ends, _, case = edge.partition(":")
        source, target = ends.split(">")
        written.append({"from": source, "to": target, **({"case": case} if case else {})})
    return {"nodes": nodes, "edges": written}


def document(nodes, edges="", **metadata):
    return {"cellmesh": 1, "metadata": {"name": "test", **metadata}, **graph(nodes, edges)}


def refusal(load, *arguments, **options):
    with pytest.raises(DocumentError) as caught:
        load(*arguments, **options)
    return caught.value


def text_faults(text, **options):
    return refusal(load_text, text, NODE_TYPES, **options).faults
