"""`run` and `resume`, as real processes that are interrupted and killed."""

import json
import os
import shlex
import signal

import pytest

from tests.support.cli import Cli, eventually
from tests.support.runs import write

SKILLS = """
import os, signal, subprocess, time
import cellmesh

def called(name):
    with open("calls", "a") as file:
        print(name, file=file)

@cellmesh.skill
def add(name, to=0):
    called(name)
    print("noise from a skill")
    return to + 1

@cellmesh.skill
def sync(to):
    called("pause")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return to

@cellmesh.skill
async def blocking(to):
    return sync(to)

@cellmesh.skill
def child(to):
    subprocess.run("echo pause >> calls; [ -e go ] || exec sleep 600", shell=True, check=True)
    return to

@cellmesh.skill
def broken():
    raise ValueError("[bold]no\\x1b[2J")
"""
CHAIN = """
nodes:
  first: {type: skill, skill: add, input: {name: first}}
  pause: {type: skill, skill: PAUSE, input: {to: "${{ nodes.first }}"}}
  last: {type: skill, skill: add, input: {name: last, to: "${{ nodes.pause }}"}}
edges: [{from: first, to: pause}, {from: pause, to: last}]
"""
RUN = ("run", "flow.yaml", "--skills", "skills.py")


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    (tmp_path / "calls").touch()
    write(tmp_path, CHAIN.replace("PAUSE", "sync"))
    return Cli(tmp_path)


def calls(cli):
    return (cli.folder / "calls").read_text().split()


def paused(cli):
    eventually(lambda: "pause" in calls(cli), "the middle step")


def test_after_a_kill_the_same_key_finishes_the_run_without_repeating_a_completed_step(cli):
    with cli.spawn(*RUN, "--key", "k") as process:
        paused(cli)
        process.signal(signal.SIGKILL)
    (cli.folder / "go").touch()
    result = cli.json(*RUN, "--key", "k")
    assert result == {"run": result["run"], "status": "completed", "output": {"last": 2}, "error": None}
    assert cli.json(*RUN, "--key", "k") == result
    assert calls(cli) == ["first", "pause", "pause", "last"]
    assert "other input" in cli(*RUN, "--key", "k", "--input", '{"a": 1}', status=2).stderr


@pytest.mark.parametrize(
    ("skill", "number"), [("sync", signal.SIGTERM), ("blocking", signal.SIGINT), ("child", signal.SIGINT)]
)
def test_an_interrupted_run_exits_though_a_skill_hangs_and_says_how_to_resume(cli, skill, number):
    write(cli.folder, CHAIN.replace("PAUSE", skill))
    with cli.spawn(*RUN, "--home", "my home") as process:
        paused(cli)
        os.killpg(process.popen.pid, number)
        assert process.wait() == 128 + number
        (advice,) = [line for line in process.stderr.splitlines() if "cellmesh resume" in line]
    (cli.folder / "go").touch()
    assert cli.json(*shlex.split(advice)[1:])["output"] == {"last": 2}
    assert calls(cli) == ["first", "pause", "pause", "last"]


def test_two_processes_with_one_key_share_one_run(cli):
    arguments = (*RUN, "--key", "k", "--json")
    with cli.spawn(*arguments) as one, cli.spawn(*arguments) as other:
        for process in (one, other):
            process.wait_for(": flow")
        (cli.folder / "go").touch()
        assert one.wait() == other.wait() == 0
        assert json.loads(one.stdout) == json.loads(other.stdout)
    assert calls(cli) == ["first", "pause", "last"]


@pytest.mark.parametrize(
    ("node", "more", "message"),
    [
        ("{type: skil}", (), "flow.yaml:3:"),
        ("{type: skill, skill: brokn}", (), "did you mean 'broken'?"),
        ("{type: skill, skill: broken, placement: {topology: {region: eu}}}", (), "--topology region=eu"),
        ("{type: skill, skill: broken}", ("--input", "{a: 1}"), "--input at line 1"),
        ("{type: skill, skill: broken}", ("--key", "k" * 129), "128"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_there_is_a_home(cli, node, more, message):
    write(cli.folder, f"nodes: {{a: {node}}}")
    assert message in cli.json(*RUN, *more, status=2)["error"]
    assert not cli.home.exists()


def test_a_failed_run_exits_1_and_its_error_stays_text_in_an_ascii_locale(cli):
    write(cli.folder, "nodes: {café: {type: skill, skill: broken}}")
    said = cli(*RUN, status=1, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}).stderr
    assert "caf\\xe9" in said
    assert "[bold]no\\x1b[2J" in said


def test_a_waiting_run_names_the_command_that_answers_it(cli):
    write(cli.folder, "nodes: {ask: {type: inbox, agent: desk}}")
    with cli.spawn(*RUN) as process:
        process.wait_for("cellmesh send desk JSON")
        (run,) = cli.json("runs")["runs"]
        assert "cellmesh send desk JSON" in cli("show", run["run"]).stdout
        cli("send", "desk", "7")
        assert process.wait() == 0
        assert json.loads(process.stdout) == {"ask": 7}


def test_a_started_run_needs_its_skills_to_resume_but_not_to_be_cancelled(cli):
    run = cli.json("start", "flow.yaml")["run"]
    assert "--skills" in cli("resume", status=2).stderr
    assert cli.json("wait", run, "--timeout", 0, status=1)["output"] is None
    cli("cancel", run)
    assert cli.json("resume", run, status=1)["status"] == "cancelled"
    assert cli.lines("journal", run)[-1]["kind"] == "seal"


def test_a_users_modules_may_have_the_names_of_our_folders(cli):
    (cli.folder / "journal.py").write_text("VALUE = 1")
    (cli.folder / "executors").mkdir()
    (cli.folder / "executors/__init__.py").write_text("VALUE = 2")
    skill = "@cellmesh.skill\ndef both():\n    return journal.VALUE + executors.VALUE\n"
    (cli.folder / "skills.py").write_text(f"import cellmesh, journal, executors\n{skill}")
    write(cli.folder, "nodes: {a: {type: skill, skill: both}}")
    assert cli.json(*RUN)["output"] == {"a": 3}


def test_commands_that_only_read_make_no_home(cli):
    assert cli.json("validate", "flow.yaml")["valid"]
    assert "nodes" in cli.json("schema")["properties"]
    assert cli.json("runs")["runs"] == []
    assert "holds no mesh" in cli("show", "x", status=2).stderr
    assert not cli.home.exists()


def test_validate_finds_what_is_published(cli):
    write(cli.folder, "nodes: {a: {type: subgraph, workflow: flow}}", name="outer")
    assert not cli.json("validate", "outer.yaml", status=2)["valid"]
    cli("publish", "flow.yaml")
    assert cli.json("validate", "outer.yaml")["valid"]


@pytest.mark.parametrize("command", ["run", "start", "publish"])
def test_a_documents_warnings_are_not_for_validate_alone(tmp_path, command):
    flow = write(tmp_path, "nodes: {a: {type: parallel, set: {order: input.order}}}")
    assert "'input.order' is plain text" in Cli(tmp_path)(command, flow).stderr
