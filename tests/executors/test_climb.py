import pytest

BAD = ("exhausted", "stalled", "refused", "timeout")


def climb(settings, step='{type: skill, skill: echo, input: {value: "${{ input[iteration - 1] }}"}}'):
    """Its passes give the items of the input in turn."""
    handlers = "".join(f"\n          {outcome}: {{type: parallel}}" for outcome in BAD)
    edges = ", ".join(f"{{from: up, to: {outcome}, case: {outcome}}}" for outcome in BAD)
    return f"""
        metadata: {{name: flow, output: "${{{{ [errors.?up.outcome.orValue('ok'), nodes.up] }}}}"}}
        nodes:
          up: {{type: climb, state: 0, {settings},
                body: {{output: "${{{{ nodes.a }}}}", nodes: {{a: {step}}}}}}}{handlers}
        edges: [{edges}]
    """


@pytest.mark.parametrize(
    ("settings", "states", "outcome", "state", "score", "iterations"),
    [
        ("max_iterations: 9, until: state == 3", [1, 5, 3, 4], "ok", 3, None, 3),
        ("max_iterations: 9, score: state, target: 5", [1, 5, 9], "ok", 5, 5, 2),
        ("max_iterations: 3, score: state, target: 9", [1, 5, 3], "exhausted", 5, 5, 3),
        ("max_iterations: 3, until: state == 9", [1, 5, 3], "exhausted", 3, None, 3),
        ("max_iterations: 9, score: state, target: 9, patience: 2", [1, 5, 5, 4, 9], "stalled", 5, 5, 4),
        ("max_iterations: 9, until: state == 9, patience: 2", [1, 1, 1, 9], "stalled", 1, None, 3),
        ("max_iterations: 9, until: state == 9, every: 2h, budget: {time: 1h}", [1], "exhausted", 1, None, 1),
        ("max_iterations: 9, until: state == 9, every: 1h, timeout: 2s", [1], "timeout", 1, None, 1),
    ],
)
async def test_how_a_climb_ends(bench, settings, states, outcome, state, score, iterations):
    run = await bench.run(climb(settings), states)
    assert run.output == [
        outcome,
        {"state": state, "score": score, "iterations": iterations, "verdict": None},
    ]


async def test_limits_may_come_from_expressions(bench):
    settings = """score: state, target: "${{ input[2] }}", max_iterations: "${{ size(input) }}",
                every: "${{ input[0] }}ms", patience: "${{ 1 + 1 }}" """
    run = await bench.run(climb(settings), [1, 2, 5, 9])
    assert run.output == ["ok", {"state": 5, "score": 5, "iterations": 3, "verdict": None}]


@pytest.mark.parametrize(
    ("given", "said"),
    [(0, "at least 1"), (10**6, "at most 100000"), (None, "null"), ("${{ 3 }}", "must be a whole number")],
)
async def test_a_computed_limit_is_checked_as_a_written_one_is(bench, given, said):
    run = await bench.run(climb('until: "true", max_iterations: "${{ input[0] }}"'), [given])
    assert run.status == "failed"
    assert "'max_iterations'" in run.error
    assert said in run.error


async def test_a_pass_that_the_gate_refuses_is_not_kept(bench):
    settings = (
        'max_iterations: 9, score: state, target: 7, gate: {effects: {us: "${{ state > 5 ? -1 : 1 }}"}}'
    )
    run = await bench.run(climb(settings), [2, 4, 8])
    assert run.output == ["refused", {"state": 4, "score": 4, "iterations": 3, "verdict": "net_negative"}]


async def test_each_pass_starts_from_the_last_state_and_may_set_variables(bench):
    step = '{type: skill, skill: echo, input: {value: "${{ state + 2 }}"}, set: {seen: "${{ output }}"}}'
    run = await bench.run(climb("max_iterations: 9, until: vars.seen == 6", step))
    assert run.output[1]["iterations"] == 3


@pytest.mark.parametrize(
    ("settings", "states", "error"),
    [
        ("until: state == 9", [1], "up[2]/a: "),
        ("until: state", [1], "needs true or false"),
        ("score: state, target: 1", ["x"], "must give a number"),
    ],
)
async def test_a_failing_body_or_expression_is_an_error(bench, settings, states, error):
    run = await bench.run(climb(f"max_iterations: 9, {settings}"), states)
    assert run.status == "failed" and error in run.error


async def test_a_state_that_nests_ever_deeper_is_stopped(bench):
    run = await bench.run("""
        nodes:
          up:
            type: climb
            until: "false"
            max_iterations: 5000
            body: {output: ["${{ state }}"], nodes: {a: {type: parallel}}}
    """)
    assert run.status == "failed" and "nested more than 128 deep" in run.error


@pytest.mark.parametrize(
    "every", ["timestamp('2020-01-01T00:00:00.000001Z') - now", "'-5m'", "duration('1500us')"]
)
async def test_a_computed_pause_may_be_past_or_finer_than_a_millisecond(bench, every):
    run = await bench.run(
        f"""
        nodes:
          loop:
            type: climb
            max_iterations: 3
            until: iteration == 3
            every: "${{{{ {every} }}}}"
            body: {{nodes: {{work: {{type: skill, skill: echo}}}}}}
        """
    )
    assert (run.status, run.output["loop"]["iterations"]) == ("completed", 3)
