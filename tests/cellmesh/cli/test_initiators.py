"""`--as`, `--again`, and roles that are taken away, on the command line."""

import shutil
import subprocess
import sys

from tests.support.cli import PROGRAM, Cli, environment
from tests.support.runs import write

TWO = "nodes: {ask: {type: human_approval, approvers: [role:finance], two_person: true, timeout: 1ms}}"


def test_a_two_person_document_needs_a_person_or_an_explicit_nobody(tmp_path):
    cli = Cli(tmp_path)
    write(tmp_path, TWO, "child")
    flow = write(tmp_path, "nodes: {call: {type: subgraph, workflow: child.yaml}}")
    for command in ("run", "start"):
        assert "--as nobody" in cli(command, flow, status=2).stderr
    assert not cli.home.exists()
    cli("enroll", "--person", "clerk")
    cli("admin", "people", "add", "operator")
    assert "did you mean 'clerk'?" in cli("start", flow, "--as", "Clerk", status=2).stderr
    old = cli.json("run", flow, "--as", "clerk", status=1)["run"]
    assert "--as NAME" in cli("start", flow, status=2).stderr
    assert cli.json("show", cli.json("start", flow, "--as", "nobody")["run"])["initiator"] is None
    assert "--as NAME" in cli("rerun", old, status=2).stderr
    new = cli.json("rerun", old, "--as", "operator", status=1)["run"]
    assert new in cli("rerun", old, "--as", "operator", status=2).stderr
    other = cli.json("rerun", old, "--as", "nobody", "--again", "--detach")["run"]
    assert f"reruns       {new}, {other}" in cli("show", old).stdout
    assert "initiator    clerk\nrerun by     operator" in cli("show", new).stdout
    cli("export", new, "--output", "run.bundle")
    cli("verify", "run.bundle", "--root", cli.home / "root.pub", "--report", "report.html")
    report = (tmp_path / "report.html").read_text()
    assert "operator" in report.partition("Rerun by")[2][:40]


def test_a_certificate_from_before_a_role_was_taken_does_not_prove_it(tmp_path):
    cli = Cli(tmp_path)
    flow = write(tmp_path, "nodes: {ask: {type: human_approval, approvers: [role:finance]}}")
    cli("enroll", "--person", "clerk", "--role", "finance")
    [certificate] = cli.home.rglob("clerk.cert")
    kept = shutil.copy(certificate, tmp_path / "kept")
    with cli.spawn("run", flow) as process:
        process.wait_for("to approve")
        [run] = [each["run"] for each in cli.json("runs")["runs"]]
        cli("enroll", "--person", "clerk", "--role", "audit")
        shutil.copy(kept, certificate)
        assert "does not have the role 'finance' now" in cli("approve", run, status=2).stderr
        cli("enroll", "--person", "clerk", "--role", "finance")
        cli("approve", run)
        assert process.wait() == 0


def test_a_role_that_nobody_has_is_pointed_out(tmp_path):
    cli = Cli(tmp_path)
    asks = "nodes:\n  ask: {type: human_approval, approvers: [role:finanse, role:audit, 'role:${{ input }}']}"
    flow, remark = (
        write(tmp_path, asks),
        "nobody is known to have the role 'finanse' (did you mean 'finance'?)",
    )
    cli("enroll", "--person", "clerk", "--role", "audit")
    cli("admin", "people", "add", "treasurer", "--role", "finance")
    for command in ("validate", "publish"):
        [warning] = cli(command, flow).stderr.splitlines()
        assert warning.endswith(f"flow.yaml:4:42: {remark}")
    [step] = cli.json("show", cli.json("start", flow, "--input", '"sales"')["run"])["steps"]
    assert step["why"].endswith(f"to approve; {remark}; nobody is known to have the role 'sales'")


COUNTING_LOADS = """
import runpy, sys
from cellmesh.dsl.load import _Loader

def counted(*arguments, load=_Loader.file, **options):
    print("loaded", file=sys.stderr)
    return load(*arguments, **options)

_Loader.file = counted
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_publish_loads_its_document_once_without_a_home_and_with_one(tmp_path):
    command = [sys.executable, "-c", COUNTING_LOADS, PROGRAM, "publish", write(tmp_path, TWO)]
    for _ in range(2):
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "loaded\n")
