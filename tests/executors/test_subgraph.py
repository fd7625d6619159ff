import pytest

from cellmesh import DocumentError, Rejected
from cellmesh.coordinator.core.details import TimerKind
from cellmesh.coordinator.core.reports import closing
from cellmesh.dsl.load import MAX_INCLUDE_DEPTH, load_file
from cellmesh.executors.machine import failure
from cellmesh.executors.registry import NODE_TYPES
from cellmesh.journal.records import Kind, Record
from tests.support.plays import Play, at
from tests.support.runs import write
from tests.support.waits import do, site_fixture  # noqa: F401

WORK = f"nodes: {{work: {do('work')}}}"
WAIT = """
metadata: {name: child, output: "${{ nodes.take }}"}
nodes: {take: {type: inbox, agent: desk}}
"""


def calling(site, child, settings=""):
    write(site.folder, child, "child")
    return f"""
    metadata: {{name: parent, output: "${{{{ nodes.call }}}}"}}
    nodes:
      call: {{type: subgraph, workflow: child.yaml, {settings}}}
    """


async def test_a_child_is_its_own_run_linked_both_ways_with_input_and_output(site):
    child = """
    metadata:
      name: child
      inputs: {type: object, required: [sum], properties: {unit: {default: EUR}}}
      output: ${{ nodes.work }}
    nodes: {work: {type: skill, skill: do, input: {name: work, value: "${{ input }}"}}}
    """
    settings = """input: {sum: "${{ input.sum }}"}, output: "${{ output.sum }} ${{ output.unit }}",
        label: "Order ${{ input.order }}", correlation: "${{ input.order }}" """
    ended = await site.run(calling(site, child, settings), {"sum": 9, "order": "A-7"}, initiator="clerk")
    assert ended.output == "9 EUR"
    run = await site.client.get(await site.child(ended.id))
    assert (run.parent, run.label, run.correlation, run.initiator) == (ended.id, "Order A-7", "A-7", "clerk")
    assert (run.status, run.output) == ("completed", {"sum": 9, "unit": "EUR"})

    unfit = await site.run(calling(site, child))
    assert "the input does not fit child" in unfit.error
    assert await site.entries(unfit.id, "child") == []


async def test_initiator_none_starts_the_child_for_nobody(site):
    ended = await site.run(calling(site, WORK, "initiator: none"), initiator="clerk")
    assert (await site.client.get(await site.child(ended.id))).initiator is None


async def test_a_label_that_is_too_long_is_refused_and_not_cut(site):
    ended = await site.run(calling(site, WORK, 'label: "${{ input }}"'), "x" * 256)
    assert "`label` must be text of up to 255" in ended.error


async def test_large_values_go_down_and_come_back(site):
    child = 'metadata: {name: child, output: "${{ input }}"}\n' + WORK
    large = "x" * 2_000_000
    assert (await site.run(calling(site, child, 'input: "${{ input }}"'), large)).output == large


@pytest.mark.parametrize(("failures", "status"), [(2, "completed"), (3, "failed")])
async def test_a_failed_child_is_relaunched_within_the_budget(site, failures, status):
    site.faults["work"] = [Rejected("out of stock")] * failures
    ended = await site.run(calling(site, WORK, "relaunch: {attempts: 3, backoff: 10ms}"))
    assert ended.status == status
    assert len({entry.detail["run"] for entry in await site.entries(ended.id, "child")}) == 3
    assert status == "completed" or ended.error.endswith("ended as failed: work: out of stock")


async def test_a_refusing_child_refuses_its_parent_and_is_not_relaunched(site):
    child = "nodes: {check: {type: gate, effects: {customer: -1}}}"
    ended = await site.run(calling(site, child, "relaunch: {attempts: 3}, retry: {attempts: 3}"))
    assert (ended.status, len(await site.entries(ended.id, "child"))) == ("refused", 1)


async def test_a_child_that_someone_cancelled_fails_the_step_and_is_not_relaunched(site):
    run = await site.start(calling(site, WAIT, "relaunch: {attempts: 3}, retry: {attempts: 3}"))
    await site.client.cancel(await site.child(run))
    ended = await site.finish(run)
    assert (ended.status, len(await site.entries(run, "child"))) == ("failed", 1)
    assert "ended as cancelled" in ended.error


async def test_a_timeout_cancels_the_child(site):
    ended = await site.run(calling(site, WAIT, "timeout: 100ms"))
    assert [entry.outcome for entry in await site.entries(ended.id, "failed")] == ["timeout"]
    assert (await site.client.get(await site.child(ended.id))).status == "cancelled"


async def test_a_child_that_waits_through_restarts_gives_its_outcome_once(site):
    run = await site.start(calling(site, WAIT))
    child = await site.child(run)
    await site.restart()
    await site.parked(run)
    await site.parked(child)
    await site.restart()
    await site.client.send("desk", "done")
    assert (await site.finish(run)).output == "done"
    assert (await site.nodes(run, "child"), await site.nodes(run, "child_ended")) == (["call"], ["call"])
    assert len((await site.client.runs()).runs) == 2


async def test_a_child_that_ends_while_its_parent_has_no_cell_gives_its_outcome_once(site, monkeypatch):
    run = await site.start(calling(site, WAIT))
    child = await site.child(run)
    await site.parked(run)
    with monkeypatch.context() as patch:
        patch.setattr("cellmesh.cell.runtime.cell.Cell._wants", lambda _, summary: summary.id == child)
        await site.restart()
        await site.client.send("desk", "done")
        await site.finish(child)
        await site.down()
    assert await site.entries(run, "child_ended") == []
    await site.up()
    assert (await site.finish(run)).output == "done"
    assert await site.nodes(run, "child_ended") == ["call"]


async def test_live_variables_are_copied_up_as_they_change_and_only_then(site):
    write(
        site.folder,
        """
        nodes:
          one: {type: inbox, agent: desk, set: {stage: "${{ output }}", private: 1}}
          two: {type: inbox, agent: desk, set: {private: 2}}
          three: {type: inbox, agent: desk, set: {stage: "${{ output }}"}}
        edges: [{from: one, to: two}, {from: two, to: three}]
        """,
        "child",
    )
    run = await site.start("""
    metadata: {name: parent, output: {midway: "${{ nodes.look }}", last: "${{ vars }}"}}
    nodes:
      call: {type: subgraph, workflow: child.yaml, live_variables: [stage]}
      ask: {type: inbox, agent: parent}
      look: {type: skill, skill: do, input: {name: look, value: "${{ vars }}"}}
    edges: [{from: ask, to: look}]
    """)
    await site.client.send("desk", "packed")
    await site.reached(run, "variable")
    await site.client.send("parent", None)
    await site.reached(run, "completed", 2)
    await site.restart()
    await site.client.send("desk", None)
    await site.reached(await site.child(run), "waiting", 3)
    await site.client.send("desk", "sent")
    assert (await site.finish(run)).output == {"midway": {"stage": "packed"}, "last": {"stage": "sent"}}
    assert len(await site.entries(run, "variable")) == 2
    assert await site.stored("told/") == []


async def test_more_waiting_parents_than_slots_do_not_starve_their_children(site):
    await site.down()
    await site.up(slots=1)
    runs = [await site.start(calling(site, WORK)) for _ in range(10)]
    assert [(await site.finish(run)).output for run in runs] == [{"work": "work"}] * 10


async def test_children_nest_to_the_depth_limit_and_no_further(site):
    write(site.folder, WORK, "level0")
    for level in range(1, MAX_INCLUDE_DEPTH + 2):
        text = f"nodes: {{call: {{type: subgraph, workflow: level{level - 1}.yaml}}}}"
        too_deep = write(site.folder, text, f"level{level}")
    deepest = await site.client.start(site.folder / f"level{MAX_INCLUDE_DEPTH}.yaml")
    assert ((await site.finish(deepest.id)).status, site.calls) == ("completed", ["work"])
    with pytest.raises(DocumentError, match="more than 16 deep"):
        await site.client.start(too_deep)


async def test_a_workflow_that_includes_itself_is_refused(site):
    with pytest.raises(DocumentError, match="includes itself"):
        await site.start("nodes: {call: {type: subgraph, workflow: flow.yaml}}")


async def test_a_run_keeps_the_subgraph_it_started_with_when_that_is_published_again(site):
    parent = """
    nodes:
      go: {type: inbox, agent: desk}
      call: {type: subgraph, workflow: child}
    edges: [{from: go, to: call}]
    """
    await site.client.publish(write(site.folder, f"nodes: {{work: {do('old')}}}", "child"))
    run = await site.start(parent)
    await site.client.publish(write(site.folder, f"nodes: {{work: {do('new')}}}", "child"))
    await site.restart()
    for _ in range(2):
        await site.client.send("desk", None)
    assert (await site.finish(run)).output == {"call": {"work": "old"}}
    assert (await site.run(parent)).output == {"call": {"work": "new"}}


async def test_a_retry_starts_no_second_child_where_only_the_output_expression_failed(site):
    run = await site.start(calling(site, WORK, 'output: "${{ [output.work, vars.x] }}", on_failure: hold'))
    for count in (1, 2):
        await site.reached(run, "held", count)
        await site.client.resolve(run, "retry")
    await site.reached(run, "held", 3)
    await site.client.set_variable(run, "x", 1)
    await site.client.resolve(run, "retry")
    assert ((await site.finish(run)).output, site.calls) == (["work", 1], ["work"])


def played(folder, text):
    """In memory, where a child's end can be made to arrive after its step was stopped."""
    write(folder, WORK, "child")
    return Play(load_file(write(folder, text, "parent"), NODE_TYPES))


@pytest.mark.parametrize("attempts", [1, 2])
def test_a_child_that_completed_before_its_timeout_reached_it_is_no_timeout(tmp_path, attempts):
    text = f"""
    metadata: {{name: parent, output: "${{{{ nodes.call.work }}}}"}}
    nodes:
      call: {{type: subgraph, workflow: child.yaml, timeout: 1s, retry: {{attempts: {attempts}}}}}
      instead: {do("instead")}
    edges: [{{from: call, to: instead, case: timeout}}]
    """
    parent = played(tmp_path, text)
    child = parent.child("call").work("work", "done")
    timer = parent.core.timer(at("call"), TimerKind.TIMEOUT)
    parent.apply(timer.record(timer.deadline)).hear("call", child)
    assert parent.core.ending.output == "done"
    assert parent.verdict(child).verdict == "complete"


def test_a_retry_around_a_stopped_step_takes_the_output_of_its_completed_child(tmp_path):
    text = f"""
    nodes:
      both:
        type: parallel
        over: "[1]"
        on_failure: hold
        body: {{nodes: {{call: {{type: subgraph, workflow: child.yaml}}, check: {do("check")}}}}}
    """
    parent = played(tmp_path, text)
    call, check = (each.path for each in parent.core.requests())
    launched, cell = parent.core.request_at(call), parent.coordinator.name
    parent.apply(Record(Kind.EXECUTING, parent.now, check, 1, cell=cell))
    parent.apply(closing(failure("it broke"), parent.now, check, 1, cell))
    assert parent.core.request_at(call).stopping
    detail = {"run": launched.detail.run, "seal": bytes(32)}
    parent.apply(Record(Kind.CHILD_ENDED, parent.now, call, 1, "completed", None, detail, b'{"output":1}'))
    parent.apply(Record(Kind.OPERATOR, parent.now, at("both"), 1, "retry"))
    assert [each.path for each in parent.core.requests()] == [check]
