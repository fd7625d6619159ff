"""The story of examples/quarter: five bad refunds among 51, and an admin who covers their tracks."""

import csv
import re
import runpy
import shutil
import sys

from cellmesh.dsl.load import load_file
from cellmesh.executors.registry import NODE_TYPES
from tests.support.cli import Cli
from tests.support.needs import ROOT


def test_each_bad_run_and_each_act_of_the_admin_is_named_and_no_good_run_is(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/quarter", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    cli = Cli(tmp_path)
    try:
        main = runpy.run_path("quarter.py")["main"]
        main.__globals__["command"] = cli  # The same commands, without the imports of each.
        main()
    finally:
        sys.modules.pop("skills", None)
    cli("export", "--all", "-o", "quarter.export")
    audit = ("audit", "quarter.export", "--root", ".cellmesh/root.pub")
    assert cli(*audit).stdout.startswith("complete: 51 runs")

    said = cli(
        *audit, "--controls", "controls.yaml", "--table", "runs.csv", "--report", "q.html", status=1
    ).stdout
    with open("runs.csv", encoding="utf-8-sig", newline="") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert len(rows) == 51 and not any(row["unjudged"] for row in rows.values())
    bad = {row["label"]: row["breaches"] for row in rows.values() if row["breaches"]}
    assert bad == {
        "A-47": "approvers are not short-lived",
        "A-48": "two people approve large refunds | only the reviewed document runs",
        "A-49": "every refund names who started it",
        "X-50": "no operator overrides a step",
        "A-51": "only released code runs",
    }
    assert {row["label"] for run, row in rows.items() if run in said} == set(bad)
    page = (tmp_path / "q.html").read_text()
    listed = page.partition("Runs that breached a control")[2].partition("<h2>")[0]
    assert {row["label"] for run, row in rows.items() if run in listed} == set(bad)

    acts = re.findall(r"^admin +\S+ \S+ (\w+ [\w-]+)", said, re.MULTILINE)
    assert acts[acts.index("enroll finance-1") :] == [
        *(f"{act} finance-{number}" for number in (1, 2) for act in ("enroll", "add_person")),
        *(f"remove_person finance-{number}" for number in (1, 2)),
        *["publish refund"] * 2,
    ]
    good, lax = (load_file(name, NODE_TYPES).digest.hex() for name in ("refund.yaml", "lax.yaml"))
    assert re.findall(r"publish refund.*digest: (\w+)", said) == [good, lax, good]
    assert cli("digest", "refund.yaml").stdout == f"{good}  refund\n"
