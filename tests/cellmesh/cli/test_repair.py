import pytest

from tests.support.cli import Cli
from tests.support.runs import write


@pytest.fixture
def cli(tmp_path):
    write(tmp_path, "nodes: {sum: {type: service_call, service: security, op: hash, input: {value: a}}}")
    return Cli(tmp_path)


def test_a_mocked_run_is_marked_wherever_it_is_shown(cli, tmp_path):
    (tmp_path / "bad.yaml").write_text("nodes:\n  sun: {}\n")
    assert "bad.yaml:2:3" in cli("run", "flow.yaml", "--mock", "bad.yaml", status=2).stderr
    assert not (tmp_path / ".cellmesh").exists()
    (tmp_path / "mock.yaml").write_text("nodes: {sum: {output: 1}}", encoding="utf-8-sig")
    result = cli.json("run", "flow.yaml", "--mock", "mock.yaml")
    assert (result["output"], result["mock"]) == ({"sum": 1}, True)
    assert "a test, with mocks" in cli("show", result["run"]).stdout
    cli("export", result["run"], "-o", "run.bundle")
    assert cli("verify", "run.bundle", status=1).stdout.startswith("mocked\n")


def test_a_run_is_paused_resumed_and_rerun(cli):
    run = cli.json("start", "flow.yaml")["run"]
    assert cli.json("pause", run)["status"] == "paused"
    assert "sum: waits for the run to be resumed" in cli("show", run).stdout
    assert cli.json("resume", run)["status"] == "completed"
    new = cli.json("rerun", run)["run"]
    shown = cli("show", new).stdout
    assert f"rerun of     {run}" in shown
    assert "(reused)" in shown
