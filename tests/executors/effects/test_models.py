import asyncio
import json

import pytest
from aiohttp import web

from cellmesh.executors.effects.model_requests import OverBudget
from cellmesh.executors.machine import Effect, EffectKind
from cellmesh.executors.ports import Rejected, Transient
from cellmesh.executors.usage import TurnBudget, decimal
from tests.support.effects import bench
from tests.support.scripted import CUT, END, asks_for, delta, says, scripted, streams

REQUEST = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", "sesame")

    async def once(*answers, budget=50, turn=None, **model):
        async with scripted(*answers) as server:
            models = {"small": {"url": server.url + "/v1/", "clearance": "secret", **model}}
            async with bench(tmp_path, models=models, secrets={"key": {"env": "MODEL_KEY"}}) as cell:
                turn = REQUEST | {"max_tokens": budget} | (turn or {})
                limits = turn.pop("budget", None)
                cost = {"cost": decimal(limits["cost"])} if limits and "cost" in limits else {}
                given = {"clearance": "secret", "budget": limits and TurnBudget(**limits | cost)}
                reply = await cell.perform(Effect(EffectKind.MODEL, "small"), turn, **given)
        return reply, server.requests[-1]

    return once


async def test_a_turn_uses_the_configs_name_key_and_options(ask):
    model = {"model": "vendor/small", "api_key": "${{ secrets.key }}", "options": {"temperature": 0}}
    reply, request = await ask(says("Hi"), **model, max_tokens_field="max_completion_tokens")
    assert reply == {"text": "Hi", "calls": [], "input_tokens": 10, "output_tokens": 5}
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer sesame")
    assert request.json == {
        "model": "vendor/small",
        "messages": REQUEST["messages"],
        "temperature": 0,
        "max_completion_tokens": 50,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (says(None), Transient),
        (says(" \n"), Transient),
        (says(7), Transient),
        (says("Calling", "tool_calls"), Transient),
        (says("Calling", "function_call"), Transient),
        (says("Half", "error"), Transient),
        (says("Half", "insufficient_system_resource"), Transient),
        (streams("Half", delta("never_heard_of"), *END), Transient),
        (streams(delta("null", content="Half")), Transient),
        (says("Half", "MAX_TOKENS"), Rejected),
        (says("Half", "SAFETY"), Rejected),
        (says([{"type": "text", "text": "Well"}, {"type": "refusal", "refusal": "No"}]), Rejected),
        (says("Half an ans", "length"), Rejected),
        (
            says(None, "length", tool_calls=asks_for("a", "{")["choices"][0]["message"]["tool_calls"]),
            Rejected,
        ),
        (says("Well", "content_filter"), Rejected),
        (says(None, refusal="No"), Rejected),
        ({"choices": []}, Transient),
        ({"error": {"message": "overloaded"}}, Transient),
        (None, Transient),
        (web.Response(text='{"choices": [{"mess'), Transient),
        (web.Response(text="<html>"), Transient),
        (web.Response(status=500), Transient),
        (web.Response(status=408), Transient),
        (web.Response(status=401), Rejected),
    ],
)
async def test_null_cut_off_or_malformed_content_is_never_a_success(ask, answer, kind):
    with pytest.raises(kind, match="model 'small'"):
        await ask(answer)


async def test_tokens_are_estimated_when_the_endpoint_reports_none(ask):
    reply, _ = await ask({"choices": says("x" * 400)["choices"]})
    assert reply["output_tokens"] == 101


@pytest.mark.parametrize("stated", ["internal", None])
async def test_data_above_a_models_clearance_is_not_sent_to_it(ask, stated):
    with pytest.raises(Rejected, match=f"takes data up to '{stated or 'public'}'"):
        await ask(says("Hi"), clearance=stated)


async def test_of_content_in_parts_only_the_text_is_the_answer(ask):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}
    reply, _ = await ask(says([thinking, {"type": "text", "text": "Hi"}]))
    assert reply["text"] == "Hi"


async def test_what_an_endpoint_attaches_to_a_call_is_kept(ask):
    answer = asks_for("find", "{}")
    answer["choices"][0]["message"]["tool_calls"][0]["extra_content"] = {"signature": "abc"}
    reply, _ = await ask(answer)
    assert reply["calls"][0]["extra_content"] == {"signature": "abc"}


@pytest.mark.parametrize(("total", "written"), [(915, 905), (15, 5), (0, 5)])
async def test_reasoning_that_shows_only_in_the_total_counts_as_written(ask, total, written):
    answer = says("Hi")
    answer["usage"]["total_tokens"] = total
    reply, _ = await ask(answer)
    assert (reply["input_tokens"], reply["output_tokens"]) == (10, written)


@pytest.mark.parametrize(
    ("budget", "options", "sent"),
    [
        (200_000, {}, {}),
        (200_000, {"max_tokens": 30_000}, {"max_tokens": 30_000}),
        (20_000, {"max_tokens": 30_000}, {"max_tokens": 20_000}),
        (50, {"max_completion_tokens": 900}, {"max_completion_tokens": 50}),
        (50, {}, {"max_tokens": 50}),
    ],
)
async def test_a_conversations_budget_limits_a_request_only_where_it_is_tighter(ask, budget, options, sent):
    _, request = await ask(says("Hi"), budget=budget, options=options)
    assert {key: value for key, value in request.json.items() if key.startswith("max_")} == sent


async def test_a_limit_that_is_above_the_models_own_is_dropped(ask):
    refusal = web.Response(status=400, text="max_tokens is too large: this model supports at most 4096")
    reply, request = await ask(refusal, says("Hi"), budget=8000)
    assert (reply["text"], "max_tokens" in request.json) == ("Hi", False)
    with pytest.raises(Rejected, match="Unsupported"):
        await ask(web.Response(status=400, text="Unsupported parameter: 'max_tokens'"), says("Hi"))


async def test_a_reply_costs_what_the_prices_say_with_cached_input_at_its_own(ask):
    answer = says("Hi")
    answer["usage"]["prompt_tokens_details"] = {"cached_tokens": 4}
    reply, _ = await ask(answer, prices={"input": 2, "output": 10, "cached_input": 0.5})
    assert reply["cost"] == (6 * 2 + 4 * 0.5 + 5 * 10) / 1e6
    assert (await ask(answer, prices={"input": 0, "output": 0}))[0]["cost"] == 0


@pytest.mark.parametrize(
    ("budget", "limit"),
    [
        ({"tokens": 51}, 20),
        ({"cost": 0.000_162}, 10),
        ({"tokens": 38, "cost": 1}, 7),
        ({"cost": 0.000_162, "unpaid": [5, 2]}, 7),
    ],
)
async def test_a_budget_pays_for_the_input_first_and_limits_the_reply_to_the_rest(ask, budget, limit):
    _, request = await ask(says("Hi"), turn={"budget": budget}, prices={"input": 2, "output": 10})
    assert (request.json["max_tokens"], "budget" in request.json) == (limit, False)


async def test_nothing_is_sent_that_a_budget_cannot_pay_for_or_price(ask):
    for budget in ({"tokens": 31}, {"cost": 0.000_07}):
        with pytest.raises(OverBudget, match="up to 31 tokens"):
            await ask(turn={"budget": budget}, prices={"input": 2, "output": 10})
    with pytest.raises(Rejected, match="has no prices"):
        await ask(turn={"budget": {"cost": 1}})


OPEN = {"type": "object", "properties": {"n": {"type": "integer"}}}
CLOSED = OPEN | {"required": ["n"], "additionalProperties": False}
TOOLS = {"tools": [{"type": "function", "function": {"name": "find"}}]}


@pytest.mark.parametrize(
    ("setting", "turn", "strict"),
    [
        (True, {"output_schema": CLOSED}, True),
        (True, {"output_schema": OPEN}, False),
        (True, {"output_schema": CLOSED | {"properties": {"n": OPEN}}}, False),
        ("with_tools", {"output_schema": CLOSED, **TOOLS}, True),
        (True, {"output_schema": CLOSED, **TOOLS}, None),
        (True, {"output_schema": {"type": "array"}}, None),
        (False, {"output_schema": CLOSED}, None),
    ],
)
async def test_the_endpoint_enforces_a_schema_where_the_config_says_that_it_can(ask, setting, turn, strict):
    _, request = await ask(says("{}"), turn=turn, structured_output=setting)
    named = {"name": "answer", "schema": turn["output_schema"], "strict": strict}
    expected = None if strict is None else {"type": "json_schema", "json_schema": named}
    assert (request.json.get("response_format"), "output_schema" in request.json) == (expected, False)


async def test_a_stream_is_one_reply_wherever_its_bytes_are_split(ask):
    events = [delta(role="assistant"), delta(content="Gr\u00fc"), delta(content="\u00dfe\u2028!"), *END[:2]]
    lines = [f"id: 1\r\ndata:{json.dumps(each, ensure_ascii=False)}\r\n\r\n: ping\r\n\r\n" for each in events]
    data = ("\ufeff" + "".join(lines)).encode()
    reply, _ = await ask(
        streams(*(part for byte in data for part in (bytes([byte]), lambda: asyncio.sleep(0))))
    )
    assert reply == {"text": "Gr\u00fc\u00dfe\u2028!", "calls": [], "input_tokens": 10, "output_tokens": 5}


def part(arguments=None, name=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    "parts",
    [
        [
            part("", "f", index=0, id="a"),
            part("[", "g", index=1, id="b"),
            part("[1]", index=0),
            part("2]", index=1),
        ],
        [
            part("[1]", "f", index=0, id="a"),
            part("[", "g", index=0, id="b"),
            part("2]", "g", index=0, id="b"),
        ],
        [part("[1", "f", id="a"), part("]"), part("[2]", "g", id="b")],
        [
            part("", "f", index=0, id="a"),
            part("[1]", "f", index=0, id="x"),
            part("[2]", "g", index=1, id="b"),
        ],
        [
            part("[1]", "f", index=0, id="a"),
            part("", "f", index=0, id="x"),
            part("[2]", "g", index=1, id="b"),
        ],
        [part("", "f", id="a"), part("[1", "f"), part("]", "f"), part("[2]", "g", id="b")],
        [part("[1]", "f", index=0, id="a"), part("[2]", "g", index=0), part(index=0, id="b")],
    ],
)
async def test_streamed_calls_are_told_apart_by_index_or_by_id(ask, parts):
    reply, _ = await ask(streams(*parts, *END))
    assert [tuple(call.values()) for call in reply["calls"]] == [("a", "f", "[1]"), ("b", "g", "[2]")]


async def test_one_tool_can_be_called_twice_at_one_index(ask):
    parts = [("[[1]", "f", "a"), ("]", "f", "x"), ("", "f", "b"), ("[2]", None, None)]
    reply, _ = await ask(streams(*(part(text, name, index=0, id=id) for text, name, id in parts), *END))
    assert [tuple(call.values()) for call in reply["calls"]] == [("a", "f", "[[1]]"), ("b", "f", "[2]")]


@pytest.mark.parametrize("reason", ["STOP", "eos", "eos_token", "end_turn", "stop_sequence"])
async def test_other_words_for_a_whole_reply_are_understood(ask, reason):
    reply, _ = await ask(streams(delta("null", content="H"), "i", delta(reason)))
    assert reply["text"] == "Hi"


async def test_streamed_reasoning_goes_back_as_it_would_have_come_whole(ask):
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "x"}
    thoughts = [
        delta(reasoning_content="a", reasoning_details=[text | {"text": "a", "signature": None}]),
        delta(reasoning_content="b", reasoning_details=[text | {"text": "b", "signature": "s"}, sealed]),
    ]
    reply, _ = await ask(streams(*thoughts, "Hi", *END))
    details = [text | {"text": "ab", "signature": "s"}, sealed]
    assert reply["send_back"] == {"reasoning_content": "ab", "reasoning_details": details}


async def pings():
    await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("rest", "kind", "words"),
    [
        ([CUT], Transient, "broke off"),
        ([], Transient, "ended before the reply did"),
        ([END[2]], Transient, "ended before the reply did"),
        ([delta(""), *END[1:]], Transient, "ended before the reply did"),
        ([END[0], "more"], Transient, "ended before the reply did"),
        ([END[0], CUT], Transient, "broke off"),
        ([b'data: {"choices": [{"delta": {}, "finish_reason": "stop"'], Transient, "malformed event"),
        ([b"data: {oops}\n\n", *END], Transient, "malformed event"),
        ([b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', *END], Transient, "malformed event"),
        ([delta(content=7), *END], Transient, "malformed event"),
        ([b"<html>Bad Gateway</html>\n\n", *END], Transient, "no part of a stream"),
        ([{"error": {"message": "overloaded, key sesame"}}, *END], Transient, r"overloaded, key \*\*\*"),
        ([b'event: error\ndata: {"message": "busy"}\n\n', *END], Transient, "failed midway.*busy"),
        ([b'error: {"message": "busy"}\n\n', *END], Transient, "failed midway.*busy"),
        ([delta("error"), *END], Transient, "stopped midway"),
        ([part("{}", index=0), *END], Transient, "no name"),
        ([asyncio.Event().wait], Transient, "stall_seconds"),
        ([b": ping\n\n", pings] * 100 + [*END], Transient, "stall_seconds"),
        ([delta("length"), *END], Rejected, "cut off"),
        ([delta(refusal="No"), *END], Rejected, "declined"),
    ],
)
async def test_a_stream_that_is_cut_stalls_or_is_malformed_is_never_a_success(ask, rest, kind, words):
    with pytest.raises(kind, match=words):
        await ask(streams("Half an ans", *rest), stall_seconds=0.1 if "stall" in words else 60)


async def test_silence_before_a_reply_has_begun_is_bounded_by_the_timeout_alone(ask):
    slow = streams(delta(role="assistant"), lambda: asyncio.sleep(0.2), "Hi", *END)
    with pytest.raises(Transient, match="timeout_seconds"):
        await ask(slow, timeout_seconds=0.1)
    assert (await ask(slow, stall_seconds=0.1))[0]["text"] == "Hi"


async def test_an_endpoint_that_refuses_to_stream_is_asked_without(ask):
    options = web.Response(status=422, text='{"type": "extra_forbidden", "loc": ["body", "stream_options"]}')
    stream = web.Response(status=400, text="You must be verified to stream this model")
    _, request = await ask(options, streams("Hi", END[0]))
    assert (request.json["stream"], "stream_options" in request.json) == (True, False)
    for _, request in (await ask(stream, says("Hi")), await ask(says("Hi"), stream=False)):
        assert (request.json["stream"], "stream_options" in request.json) == (False, False)


async def test_a_reply_ends_with_the_budget(ask):
    with pytest.raises(OverBudget, match="cut off"):
        await ask(streams("Half", delta("length"), *END), turn={"budget": {"tokens": 38}})
    with pytest.raises(OverBudget, match="stopped midway"):
        await ask(streams(*["x" * 10_000] * 5, *END), budget=None, turn={"budget": {"tokens": 10_000}})


@pytest.mark.parametrize(
    "items", [["x" * 2**20] * 17, [b"data: " + b"x" * 2**24], [b"data: " + b"x" * 2**20 + b"\n"] * 17]
)
async def test_a_stream_has_the_limit_of_a_whole_answer(ask, items):
    with pytest.raises(Rejected, match="more than 16,777,216 bytes"):
        await ask(streams(*items, *END))


async def test_arguments_that_come_as_an_object_are_taken(ask):
    call = {"id": "a", "function": {"name": "find", "arguments": {"order": 7}}}
    reply, _ = await ask(says(None, "tool_calls", tool_calls=[call]))
    assert reply["calls"] == [{"id": "a", "name": "find", "arguments": '{"order":7}'}]


async def test_a_reply_that_does_not_stream_is_always_limited_to_the_budget(ask):
    _, request = await ask(says("Hi"), budget=None, turn={"budget": {"tokens": 50_031}}, stream=False)
    assert request.json["max_tokens"] == 50_000
    refusal = web.Response(status=400, text="You must be verified to stream this model")
    _, request = await ask(refusal, says("Hi"), budget=None, turn={"budget": {"tokens": 50_031}})
    assert request.json["max_tokens"] == 50_000


async def test_a_request_is_limited_to_the_budget_until_the_endpoint_has_streamed(tmp_path):
    replies = says("Hi"), streams("All at once", *END), streams("H", "i", *END), says("Hi"), says("Hi")
    async with scripted(*replies) as server, bench(tmp_path, models={"small": {"url": server.url}}) as cell:
        for _ in replies:
            await cell.perform(Effect(EffectKind.MODEL, "small"), REQUEST, budget=TurnBudget(tokens=50_031))
    assert [request.json.get("max_tokens") for request in server.requests] == [*[50_000] * 3, None, 50_000]


async def test_an_endpoint_that_will_not_take_the_whole_budget_as_a_limit_still_gets_one(ask):
    def quota():
        return web.Response(status=429, text="Request too large on tokens per min: Limit 30000")

    ample = {"budget": None, "turn": {"budget": {"tokens": 50_031}}}
    assert (await ask(quota(), says("Hi"), **ample))[1].json["max_tokens"] == 8192
    with pytest.raises(Transient, match="cut off at 8,192"):
        await ask(quota(), says("Half", "length"), **ample)
    for busy in ([quota(), quota()], [web.Response(status=429, text="Slow down")]):
        with pytest.raises(Transient, match="429"):
            await ask(*busy, says("Hi"), **ample)
    renamed = web.Response(status=400, text="'max_tokens' is not supported. Use 'max_completion_tokens'")
    _, request = await ask(renamed, says("Hi"), **ample)
    assert (request.json.get("max_tokens"), request.json["max_completion_tokens"]) == (None, 50_000)


async def test_a_budget_counts_digits_in_full_and_an_image_not_by_its_bytes(ask):
    def turn(content):
        return {"messages": [{"role": "user", "content": content}], "budget": {"tokens": 4_000}}

    with pytest.raises(OverBudget, match="input"):
        await ask(turn=turn("7" * 5_000))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 100_000}}
    assert (await ask(says("A lamp"), turn=turn([image])))[0]["text"] == "A lamp"
