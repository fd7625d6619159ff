import pytest

SWITCH = """
    nodes:
      pick: {type: conditional, switch: input.value}
      text: {type: parallel}
      number: {type: parallel}
      nothing: {type: parallel}
      rest: {type: parallel}
    edges:
      - {from: pick, to: text, case: gold}
      - {from: pick, to: number, case: 1}
      - {from: pick, to: nothing, case: "null"}
      - {from: pick, to: rest, case: default}
"""
IF = """
    nodes:
      pick: {type: conditional, if: input.value}
      "yes": {type: parallel}
      "no": {type: parallel}
    edges: [{from: pick, to: "yes", case: true}, {from: pick, to: "no", case: false}]
"""


async def test_switch_takes_the_matching_case_and_default_takes_the_rest(bench):
    cases = [("gold", "text"), (1, "number"), (1.0, "number"), (None, "nothing"), (True, "rest")]
    for value, taken in [*cases, ("error", "rest"), ("x" * 999, "rest")]:
        assert list((await bench.run(SWITCH, {"value": value})).output) == [taken]


async def test_if_takes_one_side(bench):
    assert list((await bench.run(IF, {"value": True})).output) == ["yes"]
    assert list((await bench.run(IF, {"value": False})).output) == ["no"]


@pytest.mark.parametrize(
    ("text", "given"),
    [(IF, {}), (IF, {"value": None}), (IF, {"value": 0}), (SWITCH, {}), (SWITCH, {"value": []})],
)
async def test_an_error_takes_neither_false_nor_default(bench, text, given):
    run = await bench.run(text, given)
    assert run.status == "failed"
    assert await bench.nodes(run.id, "intent") == ["pick"]
