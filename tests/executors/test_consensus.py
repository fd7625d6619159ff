from itertools import permutations

import pytest
from aiohttp import web

from tests.support.plays import Play
from tests.support.runs import run
from tests.support.scripted import says, scripted


def vote(settings=""):
    return f"""
        metadata: {{name: flow, output: "${{{{ [has(nodes.agreed), nodes.vote] }}}}"}}
        nodes:
          vote: {{type: consensus, answers: "${{{{ input }}}}", {settings}}}
          agreed: {{type: parallel}}
          split: {{type: parallel}}
        edges: [{{from: vote, to: agreed}}, {{from: vote, to: split, case: no_consensus}}]
    """


@pytest.mark.parametrize(
    ("settings", "answers", "answer", "support", "dissent"),
    [
        ("", ["a", "b", "a", "a"], "a", 0.75, [1]),
        ("", ["a", "b"], None, 0.5, [0, 1]),
        ("", ["a", "a", "b", "c"], None, 0.5, [0, 1, 2, 3]),
        ("", ["a", None, None, None], None, 0.25, [0, 1, 2, 3]),
        ("", [], None, 0, []),
        ("", [True, 1, 1.0, 1], 1, 0.75, [0]),
        ("", [{"x": 1, "y": 2}, {"y": 2, "x": 1}], {"x": 1, "y": 2}, 1, []),
        ("threshold: 0.5", ["a", "a", "b", "c"], "a", 0.5, [2, 3]),
        ("threshold: 0.8", ["a", "b", "a", "a"], None, 0.75, [0, 1, 2, 3]),
        ("method: unanimous", ["a", "a", "a", "b"], None, 0.75, [0, 1, 2, 3]),
        ("method: unanimous, key: answer.lowerAscii()", ["Yes", "YES"], "Yes", 1, []),
        ("method: weighted, weights: {c: 6}", {"a": 1, "b": 1, "c": 2}, 2, 0.75, ["a", "b"]),
        ("method: median, key: double(answer)", ["9", "1", "4", "4"], 4, 0.5, [0, 1]),
        ("method: median", [9, None, 1, 4, None], 4, 0.2, [0, 1, 2, 4]),
        ("method: median", [9, None], None, 0, [0, 1]),
        ("judge: {model: absent, prompt: which}", ["a", "b", None, None], None, 0.25, [0, 1, 2, 3]),
    ],
)
async def test_what_each_method_settles_on(bench, settings, answers, answer, support, dissent):
    expected = [answer is not None, {"answer": answer, "support": support, "dissent": dissent}]
    assert (await bench.run(vote(settings), answers)).output == expected


async def test_the_order_of_the_answers_never_decides(bench):
    answers = [("a", "YES"), ("b", "yes"), ("c", "no")]
    for order in permutations(answers):
        output = (await bench.run(vote("key: answer.lowerAscii()"), dict(order))).output
        assert (output[1]["answer"], output[1]["dissent"]) == ("YES", ["c"])


@pytest.mark.parametrize(
    ("settings", "answers"),
    [
        ("method: median", ["a"]),
        ("key: answer.x", [1]),
        ("method: weighted, weights: {z: 1}", {"a": 1}),
        ("", 1),
    ],
)
async def test_answers_that_cannot_be_counted_are_an_error(bench, settings, answers):
    assert (await bench.run(vote(settings), answers)).status == "failed"


async def parrot(request):
    """A model that says the first word of its prompt, or fails if that is `down`."""
    word = (await request.json())["messages"][-1]["content"].split()[0]
    return web.Response(status=400) if word == "down" else says(word)


@pytest.mark.parametrize(
    ("prompts", "judge", "status", "answer"),
    [
        ("red red blue", "unused", "completed", "red"),
        ("red red down", "unused", "completed", "red"),
        ("red blue", "${{ answers[0] }}", "completed", "blue"),
        ("red blue", "green", "failed", None),
        ("down down", "unused", "failed", None),
    ],
)
async def test_agents_are_asked_and_a_judge_breaks_only_a_tie(tmp_path, prompts, judge, status, answer):
    agents = ", ".join(f"a{n}: {{model: small, prompt: {word}}}" for n, word in enumerate(prompts.split()))
    text = f"""
        metadata: {{name: flow, output: "${{{{ nodes.vote.answer }}}}"}}
        nodes:
          vote: {{type: consensus, agents: {{{agents}}}, judge: {{model: small, prompt: "{judge}"}}}}
    """
    async with scripted(*[parrot] * 9) as server:
        (tmp_path / "cell.yaml").write_text(f"models: {{small: {{url: '{server.url}'}}}}")
        ended = await run(tmp_path, text, config=tmp_path / "cell.yaml")
    assert (ended.status, ended.output) == (status, answer)
    assert len(server.requests) == len(prompts.split()) + (judge != "unused")


async def asked(tmp_path, prompts, settings="", each=""):
    agents = ", ".join(
        f"a{n}: {{model: small, prompt: '{w}', {each}}}" for n, w in enumerate(prompts.split())
    )
    text = f"nodes: {{vote: {{type: consensus, agents: {{{agents}}}, {settings}}}}}"
    async with scripted(*[parrot] * 9) as server:
        (tmp_path / "cell.yaml").write_text(f"models: {{small: {{url: '{server.url}'}}}}")
        return await run(tmp_path, text, config=tmp_path / "cell.yaml")


async def test_an_agent_whose_value_is_null_abstains(tmp_path):
    ended = await asked(tmp_path, "null null 7", "threshold: 0.3", "output_schema: {type: [number, 'null']}")
    assert ended.output["vote"]["answer"] == 7


@pytest.mark.parametrize(
    ("prompts", "settings", "cause"),
    [
        ("red down down", "", "2 of 3 agents failed, such as 'a1': model 'small' answered 400"),
        ("red blue", "judge: {model: small, prompt: green}", "the judge's answer, 'green', is none of"),
        ("1 1 dunno", "key: int(answer)", "`key` cannot read the answer of 'a2': 'dunno'"),
    ],
)
async def test_the_error_says_why_there_is_no_answer(tmp_path, prompts, settings, cause):
    assert cause in (await asked(tmp_path, prompts, settings)).error


def test_format_1_takes_the_median_of_however_few():
    vote = "{type: consensus, method: median, answers: [9, null]}"
    text = f"{{cellmesh: 1, metadata: {{name: a}}, nodes: {{v: {vote}}}}}"
    assert [Play(text, {}, format=n).core.ending.error is None for n in (1, 2)] == [True, False]


def test_format_1_keeps_the_error_that_its_replay_compares():
    text = "{cellmesh: 1, metadata: {name: a}, nodes: {v: {type: consensus, answers: [x], key: int(answer)}}}"
    old, new = (Play(text, {}, format=n).core.ending.error for n in (1, 2))
    assert "`key`" not in old and new.endswith(f"the answer of '0': {old.removeprefix('v: ')}")


async def test_a_climb_stops_at_its_token_budget(tmp_path):
    text = """
        nodes:
          up:
            type: climb
            until: "false"
            max_iterations: 9
            budget: {tokens: 70}
            body:
              nodes:
                vote: {type: consensus, agents: {a: {model: small, prompt: x}, b: {model: small, prompt: x}}}
    """
    async with scripted(*[parrot] * 9) as server:
        (tmp_path / "cell.yaml").write_text(f"models: {{small: {{url: '{server.url}'}}}}")
        ended = await run(tmp_path, text, config=tmp_path / "cell.yaml")
    assert "budget" in ended.error
    assert len(server.requests) == 3, "the 25 tokens that are left may not cover the input of a fourth"
