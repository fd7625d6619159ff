"""What a bulk migration says it will do."""

import cellmesh
from tests.support.cli import Cli, eventually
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


def test_start_and_migrate_warn_of_a_skill_that_no_live_cell_has(tmp_path):
    cli = Cli(tmp_path)
    (tmp_path / "shop.py").write_text("import cellmesh\n\n@cellmesh.skill\ndef refund(): pass\n")
    text = "metadata: {name: late}\nnodes: {pay: {type: skill, skill: refund, delay: 1d}}"
    right, wrong = write(tmp_path, text, "right"), write(tmp_path, text.replace("refund", "refnud"), "wrong")
    assert cli("start", wrong).stderr == ""  # With no cell up, nothing is known of the skills.
    cli("publish", wrong)
    with cli.spawn("cell", "--listen", "127.0.0.1:0", "--skills", "shop.py"):
        eventually(lambda: cli.json("cells"))
        started = cli("start", right)
        assert started.stderr == ""
        run = started.stdout.strip()
        eventually(lambda: cli.json("show", run)["status"] == "waiting")
        for words in (
            ("start", wrong),
            ("start", "late"),
            ("migrate", "--workflow", "late", "--to", "late", "--dry-run"),
            ("migrate", run, "--to", wrong),
        ):
            said = cli(*words).stderr
            assert "warning: nodes.pay: no live cell has" in said and "did you mean 'refund'?" in said
