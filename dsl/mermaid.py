"""A workflow as a Mermaid flowchart."""

from collections.abc import Iterator
from itertools import count

from msgspec import Struct
from msgspec.structs import astuple

from cellmesh.dsl.model import Edge, Graph, Workflow

MAX_CONDITION = 60
"""Characters of an edge's `when` that are shown."""


def mermaid(workflow: Workflow) -> str:
    """Nodes are numbered, so that a document's own text appears only inside escaped labels."""
    return "\n".join(["flowchart TD", *_lines(workflow.whole(), count(), "  ")]) + "\n"


def _lines(graph: Graph, numbers: Iterator[int], indent: str) -> Iterator[str]:
    handles = {name: f"n{next(numbers)}" for name in graph.nodes}
    for name, node in graph.nodes.items():
        label = f'"{_escaped(name)} ({_escaped(node.type)})"'
        if bodies := list(_bodies(node.settings)):
            yield f"{indent}subgraph {handles[name]} [{label}]"
            for body in bodies:
                yield from _lines(body, numbers, indent + "  ")
            yield f"{indent}end"
        elif node.settings.outcomes().needs_case:
            yield f"{indent}{handles[name]}{{{label}}}"
        else:
            yield f"{indent}{handles[name]}[{label}]"
    for edges in graph.outgoing.values():
        for edge in edges:
            yield f"{indent}{handles[edge.source]} -->{_edge_label(edge)} {handles[edge.target]}"


def _edge_label(edge: Edge) -> str:
    words = [] if edge.case is None else [edge.case or '""']
    if edge.when is not None:
        text = " ".join(edge.when.source.split())
        words.append(f"when {text if len(text) <= MAX_CONDITION else text[:MAX_CONDITION] + '...'}")
    return f'|"{_escaped(" ".join(words))}"|' if words else ""


def _bodies(value: object) -> Iterator[Graph]:
    if isinstance(value, Graph):
        yield value
    elif isinstance(value, Struct):
        yield from _bodies(astuple(value))
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _bodies(item)


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() or char in " _-." else f"#{ord(char)};" for char in text)
