"""What a skill traces with the OpenTelemetry SDK belongs to its step's span."""

import asyncio
import json
import runpy
import socket
import sys

import pytest

import cellmesh
from cellmesh.cell.telemetry import tracing
from tests.cell.telemetry.test_telemetry import receiver
from tests.support.cells import mesh
from tests.support.effects import EVERYONE
from tests.support.needs import ROOT
from tests.support.runs import opened
from tests.support.scripted import scripted

SKILLS = """
import asyncio
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
import cellmesh

provider = TracerProvider(DEFAULT_ON, Resource.create({"service.instance.id": "skill"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=600_000))
tracer = provider.get_tracer("skills")

@cellmesh.skill
def plain():
    context, headers = cellmesh.context(), {}
    propagate.inject(headers)
    assert headers.get("traceparent") == context.traceparent
    with tracer.start_as_current_span(f"in {context.node}"):
        return context.traceparent

@cellmesh.skill
async def awaited():
    return await asyncio.to_thread(plain)

failures = [cellmesh.Transient("once")]

@cellmesh.skill
def stumbles():
    plain()
    if failures:
        raise failures.pop()
"""
FLOW = """
nodes:
  first: {type: skill, skill: plain}
  second: {type: skill, skill: awaited}
  each:
    type: parallel
    over: "[1]"
    retry: {attempts: 2, backoff: 1ms}
    body: {nodes: {repeated: {type: skill, skill: stumbles}}}
"""


@pytest.fixture
def steps(tmp_path):
    (tmp_path / "steps.py").write_text(SKILLS)
    return tmp_path / "steps.py"


def assert_under_their_steps(spans, nodes):
    by_id = {span["id"]: span for span in spans}
    own = [span for span in spans if span["sender"] == "skill"]
    assert sorted((span["name"], by_id[span["parent"]]["name"]) for span in own) == [
        (f"in {node}", node) for node in nodes
    ]
    assert len({span["parent"] for span in own}) == len(nodes)
    assert len({span["trace"] for span in spans}) == 1


@pytest.mark.parametrize("where", ["worker", "own process"])
async def test_a_skills_spans_are_children_of_its_attempt(tmp_path, monkeypatch, steps, where):
    async with receiver() as (address, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        module = {} if where == "worker" else runpy.run_path(str(steps))
        skills = [module[name] for name in ("plain", "awaited", "stumbles")] if module else [steps]
        async with opened(tmp_path, skills) as bench:
            assert (await bench.run(FLOW)).status == "completed"
        if module:
            await asyncio.to_thread(module["provider"].shutdown)
        assert_under_their_steps(spans, ["first", "repeated", "repeated", "second"])


CALLS = """
nodes:
  http: {type: tool, tool: shop.ping, input: {}}
  mcp: {type: tool, tool: mcp.report, input: {}}
  hook: {type: service_call, service: messaging, op: webhook, webhook: ops}
edges: [{from: http, to: hook}]
"""


async def test_tools_and_webhooks_are_sent_the_context_of_their_attempt(tmp_path, monkeypatch):
    async with receiver() as (address, spans), scripted({}, {}) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        tools = {
            "shop": {"url": server.url, "endpoints": {"ping": {}}, "allow": EVERYONE},
            "mcp": {
                "command": [sys.executable, str(ROOT / "tests/support/mcp_faults.py")],
                "allow": EVERYONE,
            },
        }
        hooks = {"ops": {"url": server.url, "secret": "whsec_" + "A" * 32, "allow": EVERYONE}}
        (config := tmp_path / "cell.json").write_text(
            json.dumps({"tools": tools, "services": {"webhooks": hooks}})
        )
        async with opened(tmp_path, config=config) as bench:
            run = await bench.run(CALLS + "metadata: {name: calls, output: '${{ nodes.mcp.traceparent }}'}")
    own = {span["name"]: f"00-{span['trace']}-{span['id']}-01" for span in spans}
    sent = [run.output, *(request.headers.get("traceparent") for request in server.requests)]
    assert sent == [own["mcp"], own["http"], own["hook"]]


async def test_the_context_goes_with_a_step_to_another_cell(tmp_path, monkeypatch, steps):
    async with receiver() as (address, spans), mesh(tmp_path) as cells:
        peer = await cells.add("a", "--skills", str(steps), env={"OTEL_EXPORTER_OTLP_ENDPOINT": address})
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        async with opened(tmp_path, []) as bench:
            assert (await bench.run("nodes: {far: {type: skill, skill: plain}}")).status == "completed"
        peer.terminate()
        assert await peer.exit_status() == 0
        assert_under_their_steps(spans, ["far"])
        assert [span["sender"] != span["cellmesh.cell"] for span in spans if span["name"] == "far"] == [True]


async def test_the_skills_of_an_unsampled_run_begin_no_trace_of_their_own(tmp_path, monkeypatch, steps):
    async with receiver() as (address, spans):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
        async with opened(tmp_path, [steps]) as bench:
            assert (await bench.run(FLOW)).output["first"].endswith("-00")
        assert spans == []


async def test_with_tracing_off_a_skill_gets_no_context_and_no_import(tmp_path, steps):
    steps.write_text(
        "import sys, cellmesh\n@cellmesh.skill\n"
        "def look(): return [cellmesh.context().traceparent, 'opentelemetry' in sys.modules]"
    )
    async with opened(tmp_path, [steps]) as bench:
        assert (await bench.run("nodes: {a: {type: skill, skill: look}}")).output == {"a": [None, False]}


async def test_a_collector_that_hangs_does_not_keep_an_embedded_cell_open(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracing, "CLOSE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        async with opened(tmp_path, [cellmesh.skill(name="one")(lambda: 1)]) as bench:
            await bench.run("nodes: {a: {type: skill, skill: one}}")
    assert "has not taken the last spans" in caplog.text
