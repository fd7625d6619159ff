import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from aiohttp import web

from cellmesh.dsl.expr import Template
from cellmesh.dsl.formats import FORMAT
from cellmesh.dsl.schemas import Schema
from cellmesh.executors.agent import MAX_CALLS_PER_TURN, Agent
from cellmesh.executors.machine import Fault, Result, failure
from tests.support.documents import document, text_faults
from tests.support.effect_runs import finished, killed_and_resumed
from tests.support.scripted import asks_for, says, scripted

DESCRIBED = Result({"description": "", "parameters": {"type": "object"}})
RISK = Schema({"type": "object", "required": ["risk"], "properties": {"risk": {"type": "number"}}})


def reply(text="", *calls):
    calls = [
        {"id": f"c{n}", "name": name, "arguments": arguments} for n, (name, arguments) in enumerate(calls)
    ]
    return Result({"text": text, "calls": calls, "input_tokens": 10, "output_tokens": 5})


def play(answers, **settings):
    """Drive the machine with these results, all of which it must ask for. Gives its end and its commands."""
    agent = Agent(model="small", prompt=Template("Order ${{ input.order }}"), **settings)
    arguments = agent.arguments(None, {"input": {"order": "A-7"}})
    turn = SimpleNamespace(
        arguments=arguments, workflow=SimpleNamespace(format=FORMAT), shortfall=lambda *asked: None
    )
    moved, commands = agent.start(turn), []
    for answer in answers:
        commands.append(moved.command)
        moved = agent.resume(turn, moved.state, answer)
    assert isinstance(moved, Result)
    return moved, commands


def told(command):
    return command.arguments["messages"][-1]["content"]


def test_a_null_prompt_is_not_sent():
    agent = Agent(model="small", prompt=Template("${{ input }}"))
    arguments = agent.arguments(None, {"input": None})
    ended = agent.start(SimpleNamespace(arguments=arguments, workflow=SimpleNamespace(format=FORMAT)))
    assert "`prompt` is null" in ended.error


def test_each_turn_and_call_is_a_step_and_tokens_add_up():
    answers = [DESCRIBED, reply("", ("shop_find", '{"id": 7}')), Result({"paid": True}), reply("Paid")]
    result, commands = play(answers, tools=("shop.find",), system=Template("Be brief"))
    assert [(c.index, c.effect.name, c.effect.op) for c in commands] == [
        (0, "shop.find", "describe"),
        (1, "small", ""),
        (2, "shop.find", ""),
        (3, "small", ""),
    ]
    assert [message["content"] for message in commands[1].arguments["messages"]] == ["Be brief", "Order A-7"]
    assert (commands[2].arguments, told(commands[3])) == ({"id": 7}, '{"paid":true}')
    usage = {"input_tokens": 20, "output_tokens": 10, "total_tokens": 30, "turns": 2, "tool_calls": 1}
    messages = [*commands[3].arguments["messages"][1:], {"role": "assistant", "content": "Paid"}]
    assert result == Result({"text": "Paid", "value": None, "usage": usage, "messages": messages}, tokens=30)


def test_what_an_endpoint_attaches_to_a_call_goes_back_with_it():
    asked, signature = reply("", ("shop_find", "{}")), {"google": {"thought_signature": "abc"}}
    asked.output["calls"][0]["extra_content"] = signature
    _, commands = play([DESCRIBED, asked, Result(1), reply("Done")], tools=("shop.find",))
    assert commands[3].arguments["messages"][-2]["tool_calls"][0]["extra_content"] == signature


@pytest.mark.parametrize("asked", ["shop_refund", "shop.refund", "bank_pay"])
def test_a_tool_that_is_denied_or_not_listed_is_neither_offered_nor_called(asked):
    answers = [DESCRIBED, failure("no", "refused"), reply("", (asked, "{}")), reply("I cannot")]
    result, commands = play(answers, tools=("shop.find", "shop.refund"))
    assert [tool["function"]["name"] for tool in commands[2].arguments["tools"]] == ["shop_find"]
    assert commands[3].effect.name == "small"
    assert "no tool" in told(commands[3])
    assert result.output["usage"]["tool_calls"] == 0


def test_tools_whose_names_would_collide_stay_apart():
    answers = [DESCRIBED, DESCRIBED, reply("", ("a_b_c_2", "")), Result(1), reply("Done")]
    assert play(answers, tools=("a.b_c", "a_b.c"))[1][3].effect.name == "a_b.c"


def test_the_model_hears_of_mistakes_that_it_can_mend():
    answers = [
        DESCRIBED,
        reply("", ("a_b", "{")),
        reply("", ("a_b", "{}")),
        failure("no such order"),
        reply("Sorry"),
    ]
    result, commands = play(answers, tools=("a.b",))
    assert "not valid JSON" in told(commands[2])
    assert told(commands[4]) == "Error: no such order"
    assert result.output["text"] == "Sorry"


@pytest.mark.parametrize("fault", [Fault.UNCERTAIN, Fault.TRANSIENT])
def test_a_call_that_failed_for_other_reasons_ends_the_node_for_good(fault):
    answers = [DESCRIBED, reply("", ("a_b", "{}")), Result(None, "error", fault, "it broke off")]
    assert play(answers, tools=("a.b",))[0] == Result(
        None, "error", Fault.REJECTED, "it broke off", tokens=15
    )


def test_an_answer_that_breaks_the_schema_is_asked_for_again():
    answers = [reply("Low"), reply('{"risk": "low"}'), reply('```json\n{"risk": 0.1}\n```')]
    result, commands = play(answers, output_schema=RISK)
    assert "risk" in told(commands[2])
    assert result.output["value"] == {"risk": 0.1}
    result, _ = play(answers[:2], output_schema=RISK, max_turns=2)
    assert result.outcome == "error"
    assert "max_turns (2): the answer does not fit the schema" in result.error


@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_tokens": 10}])
def test_at_a_limit_no_tool_is_called_whose_result_the_model_could_not_read(limit):
    again = reply("", ("a_b", "{}"))
    result, commands = play([DESCRIBED, again, Result(1), again], tools=("a.b",), **limit)
    assert (result.outcome, result.tokens) == ("error", 30)
    assert next(iter(limit)) in result.error
    assert commands[3].arguments.get("max_tokens") == (5 if "max_tokens" in limit else None)


def test_a_flood_of_calls_is_refused_before_the_first():
    flood = reply("", *[("a_b", "{}")] * (MAX_CALLS_PER_TURN + 1))
    assert "tool calls in one turn" in play([DESCRIBED, flood], tools=("a.b",))[0].error


@pytest.mark.parametrize("wrong", [{"max_turns": 0}, {"max_tokens": 0}, {"tools": ["find"]}])
def test_wrong_settings_are_faults_of_the_document(wrong):
    text = json.dumps(document({"ask": {"type": "agent", "model": "small", "prompt": "Hi", **wrong}}))
    assert len(text_faults(text)) == 1


ASK = {"type": "agent", "model": "small", "prompt": "Where is order A-7?"}


def cell(model, shop):
    allow = [{"tenants": ["*"], "tools": ["find"]}]
    tools = {"shop": {"url": shop.url, "endpoints": {"find": {}, "refund": {}}, "allow": allow}}
    return {"models": {"small": {"url": model.url}}, "tools": tools}


async def test_an_agent_resumed_after_its_third_turn_repeats_none_of_them(tmp_path):
    flow = document({"ask": ASK | {"tools": ["shop.find"]}})
    async with scripted() as model, scripted("a", "b", "c") as shop:
        turns = [asks_for("shop_find", {"page": page}) for page in range(3)]
        run = await killed_and_resumed(
            tmp_path, model, turns, [says("In transit")], flow, **cell(model, shop)
        )
    assert [len(request.json["messages"]) for request in model.requests] == [1, 3, 5, 7, 7]
    assert model.requests[3].json == model.requests[4].json
    assert len({request.headers["Idempotency-Key"] for request in shop.requests}) == len(shop.requests) == 3
    assert (run.output["ask"]["text"], run.output["ask"]["usage"]["turns"]) == ("In transit", 4)


@pytest.mark.parametrize(
    "reasoning",
    [
        {"reasoning_content": "Look it up."},
        {"reasoning_content": ""},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln", "index": 0}]},
        {},
    ],
)
async def test_a_models_reasoning_goes_back_as_it_came(tmp_path, reasoning):
    flow = document({"ask": ASK | {"tools": ["shop.find"], "output_schema": {"type": "number"}}})
    turns = [asks_for("shop_find", {}), says("Seven"), says("7")]
    for turn in turns:
        turn["choices"][0]["message"] |= {"reasoning_content": None} | reasoning
    async with scripted(*turns) as model, scripted("a") as shop:
        run = await finished(tmp_path, flow, **cell(model, shop))
    echoed = [message for message in model.requests[2].json["messages"] if message["role"] == "assistant"]
    assert [{k: v for k, v in each.items() if k.startswith("reason")} for each in echoed] == [reasoning] * 2
    assert run.output["ask"]["value"] == 7


async def test_a_denied_tool_is_never_called_when_the_model_asks_for_it(tmp_path):
    flow = document({"ask": ASK | {"tools": ["shop.find", "shop.refund"]}})
    async with scripted(asks_for("shop_refund", {}), says("I cannot")) as model, scripted() as shop:
        run = await finished(tmp_path, flow, **cell(model, shop))
    assert (run.output["ask"]["text"], shop.requests) == ("I cannot", [])


async def test_a_turn_is_retried_after_the_wait_that_the_endpoint_asked_for(tmp_path):
    times = []

    def noting(answer):
        async def note(request):
            times.append(time.time())
            return answer

        return note

    script = [
        noting(web.Response(status=429, headers={"Retry-After": "1"})),
        noting(says(None)),
        says("Here"),
    ]
    flow = document({"ask": ASK | {"retry": {"attempts": 3, "backoff": "1ms"}}})
    async with scripted(*script) as model:
        run = await finished(tmp_path, flow, models={"small": {"url": model.url}})
    assert run.output["ask"]["text"] == "Here"
    assert times[1] - times[0] >= 0.99


async def test_a_turn_that_keeps_failing_uses_its_retries_once(tmp_path):
    flow = document({"ask": ASK | {"retry": {"attempts": 2, "backoff": "1ms"}}})
    async with scripted(*[says(None)] * 4) as model:
        run = await finished(tmp_path, flow, models={"small": {"url": model.url}})
    assert (run.status, len(model.requests)) == ("failed", 2)


async def test_a_model_that_never_answers_gives_the_outcome_timeout(tmp_path):
    late = {"type": "service_call", "service": "security", "op": "hash", "input": {"text": ""}}
    flow = document({"ask": ASK | {"timeout": "300ms"}, "late": late}, "ask>late:timeout")
    async with scripted(lambda request: asyncio.Event().wait()) as model:
        run = await finished(tmp_path, flow, models={"small": {"url": model.url}})
    assert (run.status, list(run.output)) == ("completed", ["late"])
