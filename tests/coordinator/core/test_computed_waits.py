import pytest

from cellmesh import Rejected
from cellmesh.coordinator.core import pace, step
from tests.support.moved import do, moved_fixture  # noqa: F401
from tests.support.plays import Play, at, person

DAY = 86_400
DELAYED = f"""nodes: {{a: {do("a", 'delay: "${{ input }}"')}}}"""


def loop(nodes, edges="", more="until: false"):
    return f"nodes:\n  up: {{type: climb, {more}, body: {{nodes: {{{nodes}}}, edges: [{edges}]}}}}"


async def test_a_delay_is_a_duration_or_a_timestamp_and_one_in_the_past_means_now(moved):
    waits = {"2d": 2 * DAY, "1.0001s": 1.001, "2030-01-31T10:00:00+01:00": 3600, "-5s": 0}
    waits |= {"2001-01-01T00:00:00Z": 0, "0s": 0}
    runs = [await moved.start(DELAYED, given) for given in waits]
    assert (await moved.mesh.get(runs[0])).steps[0].why == "delay until 2030-02-02 08:00:00 UTC"
    await moved.mesh.advance("3d")
    assert [await moved.seconds(run, "intent", "a") for run in runs] == [[each] for each in waits.values()]


async def test_a_delay_that_cannot_be_worked_out_fails_its_step_before_the_effect(moved):
    for given, said in [
        (30, "needs a unit"),
        ([], "gives a list"),
        ("soon", "not a duration"),
        ("2030-02-01", "is not a timestamp"),
        ("9999-01-01T00:00:00Z", "past the limit"),
    ]:
        run = await moved.run(DELAYED, given)
        assert run.error.startswith("a: 'delay' ")
        assert said in run.error
    assert moved.calls == []


async def test_an_operators_retry_waits_the_delay_that_had_failed(moved):
    run = await moved.start(f"""nodes: {{a: {do("a", 'delay: "${{ vars.wait }}", on_failure: hold')}}}""")
    await moved.mesh.set_variable(run, "wait", "1d")
    await moved.mesh.resolve(run, action="retry")
    await moved.mesh.wait(run)
    assert await moved.seconds(run, "completed", "a") == [DAY]


async def test_an_effect_does_not_begin_after_its_deadline_and_is_not_undone(moved):
    more = f"timeout: 2001-01-01T00:00:00Z, retry: {{attempts: 5}}, compensate: {do('undo')}"
    run = await moved.run(f"nodes: {{a: {do('a', more)}}}")
    assert (run.error, moved.calls) == ("a: no result by its deadline of 2001-01-01T00:00:00Z", [])
    assert await moved.seconds(run.id, "intent", "a") == [0]


def test_a_deadline_holds_while_an_effect_waits_for_a_cell_which_gets_what_is_left():
    text = "{cellmesh: 1, metadata: {name: f}, nodes: {a: {type: skill, skill: s, timeout: '${{ input }}'}}}"
    relative, play = Play(text, "5s"), Play(text.replace("input", 'now + duration("5s")'))
    assert (relative.core.first_timer(), play.core.deadline(at("a"))) == (None, play.now + 5000)
    for each, left in ((relative, 5000), (play, 3000)):
        each.now += 2000
        each.apply(each.placing("a"))
        assert (each.core.first_timer(), each.core.request_at(at("a")).supervision.timeout) == (None, left)


async def test_an_inbox_past_its_deadline_takes_only_a_message_that_was_sent_in_time(moved):
    for message in ("in time", "late"):
        await moved.mesh.send(agent="box", message=message)
        await moved.mesh.advance("2h")
    text = "nodes: {a: {type: inbox, agent: box, timeout: 2030-01-31T09:00:00Z}}"
    assert [(await moved.run(text)).status for _ in range(2)] == ["completed", "failed"]


async def test_the_timeout_of_a_run_may_be_computed(moved):
    text = "metadata: {name: f, timeout: '${{ input.by }}'}\nnodes: {a: {type: inbox, link: true}}"
    run = await moved.run(text, {"by": "2030-02-01T08:00:00Z"})
    assert run.error == "the run did not end by its deadline of 2030-02-01T08:00:00Z"
    assert await moved.seconds(run.id, "seal", None) == [DAY]
    assert "'metadata.timeout' cannot be worked out" in (await moved.run(text, {})).error


async def test_a_waiting_climb_outlasts_the_limit_on_attempts_and_catches_up(monkeypatch, moved):
    monkeypatch.setattr(step, "MAX_ATTEMPTS", 5)
    monkeypatch.setattr(pace, "MAX_IDLE_PASSES", 2)
    due = "timestamp('2030-01-31T09:00', 'Europe/Paris').addMonths(iteration, 'Europe/Paris')"
    run = await moved.start(loop("bill: " + do("bill", f'delay: "${{{{ {due} }}}}"', "now")))
    await moved.mesh.advance("2030-04-01T00:00Z")
    assert moved.seen["bill"] == "2030-03-31T07:00:00Z"
    await moved.outage("2031-02-01T00:00Z")
    assert (len(moved.calls), (await moved.mesh.get(run)).status) == (12, "waiting")


@pytest.mark.parametrize("stuck", ["2001-01-01T00:00:00Z", "0s"])
@pytest.mark.parametrize("node", ["type: parallel, delay", "type: inbox, link: true, timeout"])
async def test_a_climb_whose_passes_stop_waiting_is_ended(monkeypatch, moved, node, stuck):
    monkeypatch.setattr(pace, "MAX_IDLE_PASSES", 2)
    case = ", case: timeout" * ("inbox" in node)
    text = loop(f'a: {{{node}: "${{{{ input }}}}"}}, b: {do("b")}', f"{{from: a, to: b{case}}}")
    assert "passes in a row did not wait" in (await moved.run(text, stuck)).error
    assert len(moved.calls) <= 4


async def test_a_retried_or_rerun_climb_does_not_wait_again_for_the_passes_that_it_did(monkeypatch, moved):
    monkeypatch.setattr(pace, "MAX_IDLE_PASSES", 2)
    run = await moved.start(loop(f"a: {do('a')}", more="until: iteration == 8, every: 1d, on_failure: hold"))
    await moved.mesh.advance("5d")
    moved.faults["a"] = [Rejected("no")] * 2
    await moved.mesh.advance("1d")
    await moved.mesh.resolve(run, action="retry")
    await moved.mesh.settle()
    assert await moved.seconds(run, "failed", "up[7]/a") == [6 * DAY] * 2
    await moved.mesh.resolve(run, action="fail")
    await moved.mesh.wait(run)
    moved.calls.clear()
    again = await moved.mesh.wait((await moved.mesh.rerun(run)).id)
    assert (again.status, moved.calls) == ("completed", ["a", "a"])
    assert await moved.seconds(again.id, "seal", None) == [8 * DAY]


def test_the_state_of_a_waiting_climb_does_not_grow():
    play, sizes = Play("cellmesh: 1\nmetadata: {name: f}\n" + loop("a: {type: parallel, delay: 1d}")), []
    for _ in range(400):
        timer = play.core.first_timer()
        play.apply(timer.record(timer.deadline))
        sizes.append(len(play.core.save()))
    assert sizes[-1] == sizes[299]


def test_a_quorum_may_be_computed():
    ask = "{type: human_approval, approvers: [a, b, c], quorum: '${{ input }}'}"
    text = f"{{cellmesh: 1, metadata: {{name: f}}, nodes: {{sign_off: {ask}}}}}"
    play = Play(text, 2).vote(person("a"))
    assert play.core.ending is None
    assert (play.vote(person("b")).core.verdict, play.verdict().verdict) == ("completed", "complete")
    assert "needs 4 different people" in Play(text, 4).core.ending.error
    assert "'quorum' must be at least 1" in Play(text, 0).core.ending.error


def test_the_limits_of_a_gate_may_be_computed_and_are_then_in_its_output():
    gate = "{type: gate, effects: {a: 0.5, b: -0.3}, threshold: '${{ input[0] }}', floor: '${{ input[1] }}'}"
    text = f"{{cellmesh: 1, metadata: {{name: f}}, nodes: {{g: {gate}}}}}"
    play = Play(text, [0.25, 0.3])
    output = play.core.ending.output["g"]
    assert (output["verdict"], output["threshold"], output["floor"]) == ("net_neutral", 0.25, 0.3)
    assert play.verdict().verdict == "complete"
    assert Play(text, [0.25, 0.2]).core.verdict == "refused"
    assert "'threshold' must be at most 1" in Play(text, [2, 0.3]).core.ending.error
