"""What real cells tell Prometheus, an OTLP receiver and a log collector."""

import json
import logging
import re
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import yaml
from aiohttp import web
from aiohttp.test_utils import make_mocked_request
from msgspec import structs
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from cellmesh.cell.telemetry import counts
from cellmesh.cell.telemetry.logs import JsonLines
from cellmesh.cell.telemetry.observer import Observer
from cellmesh.cell.worker import members
from cellmesh.journal.store.contract import Delete, Unavailable
from tests.support.api import LINK, QUICK, document, served
from tests.support.cells import mesh
from tests.support.needs import ROOT, program
from tests.support.remotes import pair, parent
from tests.support.runs import until, write
from tests.support.scripted import CUT, END, scripted, streams

ALERTS = ROOT / "deploy/alerts.yaml"
PAYLOAD = "a-private-value"
TRACE, CALLER_SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [each for family in text_string_to_metric_families(text) for each in family.samples]

    def __call__(self, name, **labels):
        found = [
            s for s in self.samples if s.name == f"cellmesh_{name}" and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in found) if found else None


async def scrape(cell, token=None):
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    async with aiohttp.ClientSession() as http, http.get(f"{cell.url}/metrics", headers=headers) as answer:
        assert answer.status == 200
        return Scrape(await answer.text())


async def scrape_when(cell, condition, token=None):
    async def check():
        found = await scrape(cell, token)
        return found if condition(found) else None

    return await until(check)


@asynccontextmanager
async def receiver():
    """Gives its address and the spans that it has been sent."""
    spans = []

    async def take(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            about = {each.key: each.value.string_value for each in resource.resource.attributes}
            assert PAYLOAD not in str(resource)
            spans.extend(
                {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}
                | {"name": span.name, "trace": span.trace_id.hex(), "id": span.span_id.hex()}
                | {"parent": span.parent_span_id.hex(), "start": span.start_time_unix_nano}
                | {"sender": about["service.instance.id"], "service": about["service.name"]}
                | {"failure": span.status.message}
                for scope in resource.scope_spans
                for span in scope.spans
            )
        return web.Response(content_type="application/x-protobuf")

    app = web.Application()
    app.router.add_post("/v1/traces", take)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", spans
    finally:
        await runner.cleanup()


COUNTED = """
nodes:
  first: {type: skill, skill: work, input: {value: "${{ input.value }}"}}
  again: {type: skill, skill: flaky, retry: {attempts: 2, backoff: 1ms}}
  count: {type: service_call, service: metrics, op: count, input: {name: orders, value: 3}}
edges: [{from: first, to: again}, {from: again, to: count}]
"""


async def test_a_cell_serves_its_metrics_and_every_one_that_the_alerts_and_the_manual_name(tmp_path):
    async with mesh(tmp_path) as cells:
        config = {"secrets": {"scrape": {"env": "SCRAPE"}}, "metrics_token": "${{ secrets.scrape }}"}
        a = await cells.add("a", "--slots", "7", lease=6, config=config, env={"SCRAPE": "open-sesame"})
        assert await a.status("/metrics") == 401
        await cells.run(COUNTED, {"value": PAYLOAD})
        await cells.start("nodes: {far: {type: skill, skill: work, placement: {topology: {zone: none}}}}")
        held = await cells.start("nodes: {bad: {type: skill, skill: flaky, on_failure: hold}}")
        for _ in range(3):
            await cells.start(
                "metadata: {name: one, concurrency: {limit: 1}}\n"
                "nodes: {slow: {type: skill, skill: work, input: {gate: shut}}}"
            )
        wanted = {"steps_stranded": 1, "runs_held": 1, "runs_in_line": 2, "slots_busy": 1, "slots": 7}
        found = await scrape_when(
            a, lambda m: m("lease_renewals_total") and wanted == {n: m(n) for n in wanted}, "open-sesame"
        )
        assert found("runs_started_total", workflow="flow") == 3
        assert found("runs_ended_total") == found("runs_ended_total", status="completed") == 1
        assert [found("steps_total", result=each) for each in ("completed", "failed")] == [3, 2]
        assert (found("step_seconds_count"), found("incidents_total"), found("takeovers_total")) == (5, 1, 0)
        assert found("commit_seconds_sum") > 0 and found("count_orders_total", tenant="default") == 3
        assert PAYLOAD not in found.text and held not in found.text

        names = {sample.name for sample in found.samples}
        names |= {"cellmesh_store_used_bytes", "cellmesh_store_quota_bytes"}  # Of etcd: see test_quota.py.
        rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
        assert {name for rule in rules for name in re.findall(r"cellmesh_\w+", rule["expr"])} <= names
        listed = set(re.findall(r"`(cellmesh_[a-z_]+)`", (ROOT / "docs/telemetry.md").read_text()))
        listed.remove("cellmesh_model_cost_total")  # It has a test of its own.
        assert listed == {re.sub("_(bucket|sum|count)$", "", name) for name in names if "orders" not in name}

        await cells.client.resolve(held, "fail")
        member = next(iter((await cells.members()).values()))
        await cells.storage.store.commit([*map(Delete, (members.key(member.lease), members.name_key("a")))])
        await scrape_when(
            a,
            lambda m: (m("lease_losses_total"), m("lease_held"), m("runs_held")) == (1, 1, 0),
            "open-sesame",
        )


async def test_without_a_token_a_cell_shows_totals_and_nothing_that_a_user_named(tmp_path):
    count = {"name": "private_orders", "labels": {"customer": PAYLOAD}}
    flow = document(
        PAYLOAD, count={"type": "service_call", "service": "metrics", "op": "count", "input": count}
    )
    async with mesh(tmp_path) as cells:
        cell = await cells.add("a")
        await cells.client.wait((await cells.client.start(flow)).id)
        found = await scrape_when(cell, lambda m: m("runs_ended_total", status="completed") == 1)
    assert "private" not in found.text and "default" not in found.text
    assert "need a metrics_token" in found.text and found("lease_held") == 1


def test_promtool_accepts_the_alerts():
    promtool = program("promtool", "run .ci/servers")
    subprocess.run([promtool, "check", "rules", ALERTS], check=True)


TRACED = """
nodes:
  first: {type: skill, skill: work, input: {value: "${{ input.value }}"}}
  second: {type: skill, skill: work, input: {gate: second}}
  each:
    type: parallel
    over: "[1]"
    body: {nodes: {child: {type: subgraph, workflow: ./inner.yaml}}}
edges: [{from: first, to: second}, {from: second, to: each}]
"""


async def test_one_trace_and_json_logs_follow_a_run_over_a_takeover_and_into_its_child(tmp_path):
    async with receiver() as (address, spans), mesh(tmp_path) as cells:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": address, "OTEL_BSP_SCHEDULE_DELAY": 50}
        a = await cells.add("a", "--cost", "0", env=env)
        write(tmp_path, "nodes: {inside: {type: skill, skill: work}}", "inner")
        await cells.client.publish(write(tmp_path, TRACED))
        made = await cells.client.add_caller("shop", scopes=["drive"])
        async with aiohttp.ClientSession(a.url) as http:
            form = {"client_id": made.caller.client_id, "client_secret": made.client_secret}
            token = await (
                await http.post("/oauth/token", data=form | {"grant_type": "client_credentials"})
            ).json()
            headers = {"Authorization": f"Bearer {token['access_token']}"}
            headers["traceparent"] = f"00-{TRACE}-{CALLER_SPAN}-01"
            body = {"workflow": "flow", "input": {"value": PAYLOAD}}
            run = (await (await http.post("/v1/runs", json=body, headers=headers)).json())["id"]
        await cells.effect(node="second")
        b = await cells.add("b", "--log-format", "json", env=env | {"OTEL_BSP_SCHEDULE_DELAY": 600_000})
        await until(lambda: spans)
        a.kill()
        cells.open_gate("second")
        await cells.finish(run)
        assert (await scrape(b))("takeovers_total") == 1
        b.terminate()
        assert await b.exit_status() == 0

        assert {(span["trace"], span["service"]) for span in spans} == {(TRACE, "cellmesh")}
        names = {span["id"]: span["name"] for span in spans} | {CALLER_SPAN: "the caller"}
        assert sorted((span["name"], names[span["parent"]], span["sender"]) for span in spans) == [
            ("child", "each", "b"),
            ("each", "flow", "b"),
            ("first", "flow", "a"),
            ("flow", "the caller", "b"),
            ("inner", "child", "b"),
            ("inside", "inner", "b"),
            ("second", "flow", "b"),
            ("second", "flow", "b"),
            ("takeover", "flow", "b"),
        ]
        lost = next(span for span in spans if span["failure"] == "lost")
        intent = (await cells.entries(run, "intent"))[1]
        assert (lost["cellmesh.cell"], lost["start"] // 10**6) == ("a", round(intent.time.timestamp() * 1000))

        lines = [json.loads(line) for line in b.log.splitlines()]
        assert {line["cell"] for line in lines} == {"b"} and PAYLOAD not in a.log + b.log
        assert [line["message"] for line in lines if line.get("run") == run] == [f"run {run} is taken over"]


@asynccontextmanager
async def observed(folder, monkeypatch, address):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
    async with served(folder) as site:
        site.observer = Observer(site.cell)
        try:
            yield site
        finally:
            await site.observer.close()


async def start_with(site, headers, traceparent):
    answer = await site.http.post(
        "/v1/runs", json={"document": QUICK}, headers=headers | {"traceparent": traceparent}
    )
    return (await site.local().wait((await answer.json())["id"])).id


async def test_a_collector_on_this_host_is_not_reached_through_the_proxy(tmp_path, monkeypatch):
    async with receiver() as (proxy, proxied), receiver() as (address, spans):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        async with observed(tmp_path, monkeypatch, address) as site:
            await site.local().wait((await site.local().start(QUICK)).id)
    assert spans and not proxied


async def test_a_broken_traceparent_is_ignored_and_an_unsampled_one_is_obeyed(tmp_path, monkeypatch):
    async with receiver() as (address, spans):
        async with observed(tmp_path, monkeypatch, address) as site:
            headers = await site.bearer("shop")
            broken = await start_with(site, headers, f"00-{'0' * 32}-{CALLER_SPAN}-01")
            await start_with(site, headers, f"00-{TRACE}-{CALLER_SPAN}-00")
        assert {span["cellmesh.run"] for span in spans} == {broken}
        assert [span["name"] for span in spans if not span["parent"]] == ["quick"]


async def test_a_child_on_another_mesh_is_in_its_parents_trace(tmp_path, monkeypatch):
    async with receiver() as (address, spans), pair(tmp_path) as (near, far):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        observers = [Observer(near.cell), Observer(far.cell)]
        await near.finish(await near.begin(parent("quick")))
        for observer in observers:
            await observer.close()
    names = {span["id"]: span["name"] for span in spans}
    above = {span["name"]: names.get(span["parent"]) for span in spans}
    assert above == {"order": None, "child": "order", "quick": "child", "go": "quick"}
    assert len({span["trace"] for span in spans}) == 1


async def test_a_body_that_is_tried_again_repeats_no_span_id(tmp_path, monkeypatch):
    inner = {"type": "service_call", "service": "metrics", "op": "count", "input": {"name": "no way"}}
    outer = {"type": "parallel", "over": "[1]", "body": {"nodes": {"inner": inner}}, "on_failure": "hold"}
    async with receiver() as (address, spans):
        async with observed(tmp_path, monkeypatch, address) as site:
            client = site.local()
            run = (await client.start(document(outer=outer))).id

            async def held():
                return (await client.get(run)).status == "held"

            for action in ("retry", "fail"):
                await until(held)
                await client.resolve(run, action)
            await client.wait(run)
        assert [span["name"] for span in spans] == ["inner", "outer", "inner", "outer", "flow"]
        assert len({span["id"] for span in spans}) == 5
        assert [spans[0]["parent"], spans[2]["parent"]] == [spans[1]["id"], spans[3]["id"]]


async def test_waking_a_parked_run_is_no_takeover_and_labels_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "MAX_WORKFLOWS", 2)
    async with served(tmp_path) as site:
        site.cell.config = structs.replace(site.cell.config, metrics_token="open-sesame")
        observer, client = Observer(site.cell), site.local()
        run = (await client.start(LINK)).id
        await until(lambda: site.cell.owned_run(run) is None)
        await client.signal(run)
        await client.wait(run)
        for number in range(4):
            await client.wait((await client.start(document(f'w"{number}', go={"type": "parallel"}))).id)

        async def away(*arguments, **options):
            raise Unavailable("no leader")

        with monkeypatch.context() as patch:
            patch.setattr(site.storage.store, "range", away)
            request = make_mocked_request("GET", "/metrics", {"Authorization": "Bearer open-sesame"})
            found = Scrape((await observer.metrics(request)).body.decode())
    started = {
        s.labels["workflow"]: s.value for s in found.samples if s.name == "cellmesh_runs_started_total"
    }
    assert started == {"link": 1, 'w"0': 1, "(other)": 3}
    assert (found("takeovers_total"), found("store_up"), found("archive_backlog")) == (0, 0, None)


def test_a_json_line_tells_only_the_type_of_an_exception():
    error = ValueError(PAYLOAD)
    text = f"Task exception was never retrieved\nfuture: {error!r}"
    record = logging.LogRecord("asyncio", logging.ERROR, "", 0, text, None, (ValueError, error, None))
    line = JsonLines("a").format(record)
    assert json.loads(line)["exception"] == "ValueError" and PAYLOAD not in line


async def test_a_models_tokens_and_cost_are_in_metrics_and_spans_by_the_conventions(tmp_path):
    script = streams(PAYLOAD, CUT), streams(PAYLOAD, *END)
    async with scripted(*script) as server, receiver() as (collector, spans), mesh(tmp_path) as cells:
        model = {"url": server.url, "model": "vendor/small", "prices": {"input": 2, "output": 10}}
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector, "OTEL_BSP_SCHEDULE_DELAY": 20}
        a = await cells.add("a", skills=None, config={"models": {"small": model}}, env=env)
        run = await cells.run(
            "nodes: {ask: {type: agent, model: small, prompt: Hi, retry: {attempts: 2, backoff: 1ms}}}"
        )
        found = await scrape_when(a, lambda m: m("runs_ended_total"))
        await until(lambda: any("cellmesh.status" in span for span in spans))
    cut, whole = (span for span in spans if span["name"] == "chat vendor/small")
    assert (cut["error.type"], "gen_ai.usage.input_tokens" in cut) == ("transient", False)
    assert (whole["gen_ai.usage.input_tokens"], whole["gen_ai.usage.output_tokens"]) == (10, 5)
    assert (whole["gen_ai.operation.name"], whole["cellmesh.cost"]) == ("chat", 0.000_07)
    cost = found("model_cost_total", gen_ai_request_model="vendor/small")
    assert round(cost, 12) == run.usage["small"].cost > whole["cellmesh.cost"]

    def values(name, label):
        return {each.labels[label]: each.value for each in found.samples if each.name == name}

    assert values("gen_ai_client_token_usage_sum", "gen_ai_token_type") == {"input": 10, "output": 5}
    assert values("gen_ai_client_operation_duration_seconds_count", "error_type") == {"transient": 1, "": 1}
