"""Against llama.cpp and a model of 135 million parameters, which `.ci/model` installs."""

import hashlib
import subprocess
import urllib.request
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

import cellmesh
from cellmesh.executors.replies import most_tokens
from tests.support.api import document
from tests.support.cli import eventually
from tests.support.effect_runs import finished, written
from tests.support.effects import EVERYONE
from tests.support.needs import ROOT, free_port
from tests.support.scripted import asks_for, says, scripted

FOLDER = ROOT / "build/model"
ASK = {"type": "agent", "model": "small", "max_tokens": 120}
STORY = ASK | {"prompt": "What is the capital of France? Describe it in two sentences."}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}

pytestmark = pytest.mark.skipif(
    not (FOLDER / "small.gguf").exists(), reason="run .ci/model to install a model"
)


@contextmanager
def llama():
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [FOLDER / "server/bin/llama-server", "--model", FOLDER / "small.gguf", "--jinja"]
    command += ["--chat-template-file", ROOT / "tests/support/tool_calls.jinja"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048", "--threads", "1"]

    def ready():
        assert server.poll() is None
        with (
            suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/health"),
        ):
            return True

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(ready)
            yield (
                server,
                {"url": f"{url}/v1", "options": {"temperature": 0}, "prices": {"input": 1, "output": 2}},
            )
        finally:
            server.kill()


@pytest.fixture(scope="module")
def model():
    with llama() as (_, settings):
        yield settings


@asynccontextmanager
async def following(folder, model, ask):
    flow, config = written(folder, document(ask=ask), {"models": {"small": model}})
    async with cellmesh.open(folder / "home", config=config) as mesh:
        yield mesh.follow((await mesh.start(flow)).id, replies=True)


async def test_a_reply_comes_in_pieces_and_is_what_it_would_be_whole(tmp_path, model):
    async with following(tmp_path, model, STORY) as events:
        *events, last = [event async for event in events]
    texts, run = [event.piece.text for event in events if event.piece], last.run
    assert len(texts) > 2 and "Paris" in "".join(texts) == run.output["ask"]["text"]
    whole = await finished(tmp_path, document(ask=STORY), models={"small": model | {"stream": False}})
    assert (whole.output["ask"]["text"], whole.usage) == ("".join(texts), run.usage)


async def test_a_reply_that_is_cut_off_fails_and_is_paid_for(tmp_path, model):
    run = await finished(tmp_path, document(ask=STORY | {"max_tokens": 2}), models={"small": model})
    assert (run.status, "cut off" in run.error, run.usage["small"].output_tokens) == ("failed", True, 2)


async def test_a_server_that_is_killed_midway_fails_the_turn(tmp_path):
    with llama() as (server, model):
        async with following(tmp_path, model, STORY) as events:
            async for event in events:
                if event.piece:
                    server.kill()
    assert (event.run.status, "broke off" in event.run.error) == ("failed", True)


async def test_the_server_enforces_a_schema(tmp_path, model):
    ask = STORY | {"output_schema": CITY, "max_turns": 1}
    run = await finished(tmp_path, document(ask=ask), models={"small": model | {"structured_output": True}})
    assert run.output["ask"]["value"] == {"city": "Paris"}


async def test_a_streamed_call_reaches_its_tool_and_the_result_goes_back(tmp_path, model):
    """So small a model calls a tool only if it is told what to write."""
    call = '<tool_call>{"name": "sky_weather", "arguments": {"city": "Paris"}}</tool_call>'
    ask = ASK | {
        "prompt": f"Reply with exactly this text: {call}",
        "tools": ["sky.weather"],
        "max_turns": 2,
        "max_tokens": 70,
    }
    async with scripted({"sky": "clear"}) as server:
        endpoints = {"weather": {"description": "The weather in a city", "schema": CITY}}
        tools = {"sky": {"url": server.url, "endpoints": endpoints, "allow": EVERYONE}}
        run = await finished(tmp_path, document(ask=ask), models={"small": model}, tools=tools)
    assert [request.json for request in server.requests] == [{"city": "Paris"}], run.error
    assert run.usage["small"].requests == 2
    assert run.usage["small"].output_tokens > 29


async def test_a_conversation_goes_on_after_a_call_whose_arguments_were_broken(tmp_path, model):
    """No server lets so small a model make that mistake, so a script makes it."""
    async with scripted(asks_for("weather", '{"city": '), says("Sorry")) as server:
        models = {"small": model, "careless": {"url": server.url}}
        nodes = {
            "first": ASK | {"model": "careless", "prompt": "Is it raining?"},
            "second": STORY | {"messages": "${{ nodes.first.messages }}"},
        }
        flow = document(**nodes) | {"edges": [{"from": "first", "to": "second"}]}
        run = await finished(tmp_path, flow, models=models)
    assert run.status == "completed", run.error


@pytest.mark.parametrize(
    "prompt",
    [
        "Tell me about the history of Rome. " * 8,
        " ".join(str(n**5) for n in range(40)),
        "東京の天気を教えてください。" * 6,
        hashlib.sha512().hexdigest() * 2,
    ],
    ids=["prose", "numbers", "japanese", "hex"],
)
async def test_a_budget_holds_by_the_models_own_count(tmp_path, model, prompt):
    tokens = most_tokens({"messages": [{"role": "user", "content": prompt}]}) + 3
    ask = ASK | {"prompt": prompt, "budget": {"tokens": tokens}}
    used = (await finished(tmp_path, document(ask=ask), models={"small": model})).usage["small"]
    print(tokens - 3, used.input_tokens, len(prompt.encode()) // 4 + 12)
    assert 0 < used.input_tokens + used.output_tokens <= tokens
