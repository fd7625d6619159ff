"""Turn a task graph into a workflow whose output is each task's earliest finish.

    python convert.py GRAPH.json > workflow.json

A graph is {"tasks": [{"id": ..., "parents": [...], "seconds": ...}]}.
"""

import json
import sys
from pathlib import Path


def convert(graph: dict) -> dict:
    nodes, edges = {}, []
    for task in graph["tasks"]:
        if task["id"] in nodes:
            raise ValueError(f"two tasks have the id {task['id']!r}")
        parents = list(dict.fromkeys(task["parents"]))
        nodes[task["id"]] = {
            "type": "skill",
            "skill": "earliest_finish",
            "input": {"seconds": task["seconds"], "parents": [output_of(parent) for parent in parents]},
        }
        edges += [{"from": parent, "to": task["id"]} for parent in parents]
    metadata = {"name": "task_graph", "output": {name: output_of(name) for name in nodes}}
    return {"cellmesh": 1, "metadata": metadata, "nodes": nodes, "edges": edges}


def output_of(name: str) -> str:
    return "${{ nodes[" + json.dumps(name, ensure_ascii=False) + "] }}"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        document = convert(json.loads(Path(sys.argv[1]).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read a task graph from {sys.argv[1]}: {error!r}")
    print(json.dumps(document, indent=1))
