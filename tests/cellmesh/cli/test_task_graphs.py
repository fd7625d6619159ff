"""Task graphs, generated and recorded, through the example's converter and the command line."""

import json
import runpy

import networkx
import pytest

from tests.support.cli import Cli
from tests.support.graphs import SHAPES
from tests.support.needs import ROOT, outside_data

EXAMPLE = ROOT / "examples/task_graph"


@pytest.mark.parametrize("name", [*SHAPES, "blast", "rnaseq", "seismology", "montage"])
def test_each_task_finishes_when_networkx_says_and_the_bundle_verifies(name, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("graph")  # The test replays the journal itself.
    graph = SHAPES[name]() if name in SHAPES else json.loads(outside_data(f"graphs/{name}.json").read_bytes())
    convert = runpy.run_path(str(EXAMPLE / "convert.py"))["convert"]
    (tmp_path / "flow.json").write_text(json.dumps(convert(graph)))
    cli = Cli(tmp_path)
    result = cli.json("run", "flow.json", "--skills", EXAMPLE / "skills.py")

    # The longest path to a task is the shortest one with negated weights.
    start, network = object(), networkx.DiGraph()
    for task in graph["tasks"]:
        for parent in task["parents"] or [start]:
            network.add_edge(parent, task["id"], weight=-task["seconds"])
    lengths = networkx.single_source_bellman_ford_path_length(network, start)
    assert result["output"] == pytest.approx({task["id"]: -lengths[task["id"]] for task in graph["tasks"]})

    cli("export", result["run"], "-o", "run.bundle")
    assert cli.json("verify", "run.bundle", "--root", cli.home / "root.pub")["verdict"] == "complete"
