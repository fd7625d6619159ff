"""A failure that a run went on from is not hidden by its green status."""

from tests.support.cli import Cli
from tests.support.runs import write

FLOW = """
nodes:
  each:
    type: parallel
    over: input
    tolerate: 200
    body: {nodes: {divide: {type: conditional, if: 1 / item > 0}}}
"""


def test_run_counts_the_tolerated_failures_and_show_lists_them(tmp_path):
    cli = Cli(tmp_path)
    done = cli("run", write(tmp_path, FLOW), "--input", [1] + [0] * 102)
    assert "102 failures were tolerated" in done.stderr
    [run] = [each["run"] for each in cli.json("runs")["runs"]]
    listed = cli("show", run).stdout.partition("Tolerated failures:")[2]
    assert "each[1]/divide" in listed
    assert "and 2 more" in listed
    assert cli.json("show", run)["tolerated_count"] == 102
