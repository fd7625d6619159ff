import shlex

from cellmesh.cell.client.views import Step, StepState
from cellmesh.cli.reports import describe
from cellmesh.coordinator.core.origin import Status
from tests.support.cli import Cli

STEP = {"node": "n", "path": (("n", None),), "attempt": 1, "why": "waits"}


def test_the_command_that_answers_an_inbox_works_for_an_agent_that_looks_like_an_option(tmp_path):
    step = Step(**STEP, state=StepState.MESSAGE, agent="-dock's desk")
    _, *words, _ = shlex.split(describe("run", step, ["--json"])[1])
    assert Cli(tmp_path)(*words, "1").stdout.startswith('{"agent": "-dock\'s desk"')


def test_a_childs_status_is_told_where_the_node_shows_it():
    step = Step(**STEP, state=StepState.CHILD, child_status=Status.HELD)
    assert describe("run", step, []) == ["n: waits, whose status is held"]
