import pytest


def gate(settings=""):
    return f"""
        metadata: {{name: flow, output: "${{{{ [has(nodes.go), nodes.gate.verdict, nodes.gate.net] }}}}"}}
        nodes:
          gate: {{type: gate, effects: "${{{{ input }}}}", {settings}}}
          go: {{type: parallel}}
          stop: {{type: parallel}}
        edges: [{{from: gate, to: go}}, {{from: gate, to: stop, case: refused}}]
    """


async def test_the_verdict_and_whether_it_refuses(bench):
    for settings, effects, expected in [
        ("", {"a": 0.5, "b": -0.2}, [True, "net_positive", 0.3]),
        ("", {"a": 1, "b": 1}, [True, "net_positive", 1]),
        ("", {"a": 0.2, "b": -0.15}, [True, "net_neutral", 0.05]),
        ("", {"a": -0.05}, [True, "net_neutral", -0.05]),
        ("", {"a": -0.06}, [False, "net_negative", -0.06]),
        ("", {"a": 1, "b": None}, [False, "insufficient_data", 1]),
        ("", {}, [False, "insufficient_data", 0]),
        ("threshold: 0.5", {"a": -0.4}, [True, "net_neutral", -0.4]),
        ("require: net_positive", {"a": 0}, [False, "net_neutral", 0]),
        ("floor: -0.3", {"a": 1, "b": -0.3}, [True, "net_positive", 0.7]),
        ("floor: -0.3", {"a": 1, "b": -0.4}, [False, "net_positive", 0.6]),
        ("floor: 0.3", {"a": 1, "b": -0.4}, [False, "net_positive", 0.6]),
    ]:
        assert (await bench.run(gate(settings), effects)).output == expected, (settings, effects)


@pytest.mark.parametrize("effects", [{"a": 2}, {"a": "1"}, {"a": True}, [1]])
async def test_an_effect_that_is_no_number_in_range_is_an_error_not_a_verdict(bench, effects):
    run = await bench.run(gate(), effects)
    assert (run.status, await bench.nodes(run.id, "intent")) == ("failed", ["gate"])


async def test_a_refusal_that_no_edge_takes_refuses_the_run_and_is_not_retried(bench):
    run = await bench.run("nodes: {gate: {type: gate, effects: {a: -1}, retry: {attempts: 3}}}")
    assert (run.status, run.error) == ("refused", "gate: the gate's verdict is net_negative")
    assert await bench.nodes(run.id, "intent") == ["gate"]
