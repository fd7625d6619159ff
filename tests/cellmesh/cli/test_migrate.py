"""What a bulk migration says it will do."""

import cellmesh
from tests.support.cli import Cli
from tests.support.runs import until, write

WAITS = """
metadata: {name: waits}
nodes:
  first: {type: conditional, if: input.rare}
  rest: {type: inbox, link: true, timeout: "${{ string(input.hours) }}h"}
  rare: {type: parallel}
edges:
  - {from: first, to: rare, case: true}
"""
REFUNDS = WAITS.replace("edges:", "  refund: {type: parallel}\nedges:") + "  - {from: rare, to: refund}"


async def test_the_change_in_one_run_is_not_lost_among_the_deadlines_of_many(tmp_path):
    cli = Cli(tmp_path)
    async with cellmesh.open(cli.home) as mesh:
        for hours in range(1, 26):
            await mesh.start(write(tmp_path, WAITS, "old"), {"hours": hours, "rare": hours == 1})

        async def parked():
            return len((await mesh.runs(status="waiting")).runs) == 25

        await until(parked)
    said = cli("migrate", "--workflow", "waits", "--to", write(tmp_path, REFUNDS, "new"), "--dry-run").stderr
    assert "in 25 runs: 'rest' waits on until its deadline" in said
    assert "in 1 run: 'refund' starts now" in said
