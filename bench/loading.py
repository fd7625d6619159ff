"""Processor time to load a document: `python -m bench.loading`."""

import json
import time

import yaml

from cellmesh.dsl.load import load_text
from cellmesh.executors.registry import NODE_TYPES


def document(size: int, chain: bool) -> dict:
    """A chain in which each node reads the one before, or a fan whose last node reads all the others."""
    nodes = {f"n{index}": {"type": "skill", "skill": "work"} for index in range(size)}
    links = [(f"n{index}", f"n{index + 1 if chain else size - 1}") for index in range(size - 1)]
    for source, target in links:
        nodes[target].setdefault("input", {})[source] = "${{ nodes." + source + " }}"
    edges = [{"from": source, "to": target} for source, target in links]
    return {"cellmesh": 1, "metadata": {"name": "bench"}, "nodes": nodes, "edges": edges}


def as_yaml(data: dict) -> str:
    return yaml.dump(data, Dumper=yaml.CSafeDumper, default_flow_style=None)


def seconds(text: str) -> float:
    start = time.process_time()
    load_text(text, NODE_TYPES)
    return time.process_time() - start


if __name__ == "__main__":
    for shape in ("chain", "fan"):
        for size in (1_000, 10_000):
            data = document(size, shape == "chain")
            for form, text in (("JSON", json.dumps(data)), ("YAML", as_yaml(data))):
                print(f"{shape:5} {size:6,} nodes {form}: {min(seconds(text), seconds(text)):.2f} s")
