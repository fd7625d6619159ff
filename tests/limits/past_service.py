"""The API, schedules, remotes, telemetry and a cell's own bounds."""

import json
from types import SimpleNamespace

import pytest

import cellmesh
from cellmesh.cell.api import consent, limits
from cellmesh.cell.api.settings import ApiSettings
from cellmesh.cell.client import requests
from cellmesh.cell.peers import server as peer_server
from cellmesh.cell.remotes.settings import RemoteSettings
from cellmesh.cell.runtime import timekeeper
from cellmesh.cell.service import definitions
from cellmesh.cell.service.identity import credentials
from cellmesh.cell.service.remotes import management as remotes
from cellmesh.cell.service.runs import inspection, listing, transcripts
from cellmesh.cell.service.schedules import management as schedules
from cellmesh.cell.service.schedules import scheduler
from cellmesh.cell.service.steps import answers
from cellmesh.cell.telemetry import counts, gauges
from cellmesh.coordinator.runs import notices, queue_limit, remote_links, summaries
from cellmesh.journal.store.contract import Put
from tests.limits.stated import async_edge, edge, elsewhere, stated
from tests.support.api import LINK, QUICK, document, served
from tests.support.runs import until

API, REMOTES = ApiSettings(), RemoteSettings()


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


@pytest.fixture
def frozen_rates(monkeypatch):
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: 0.0))


@stated("A request's body: `max_body_bytes`", API.max_body_bytes)
async def test_body(most, site):
    async def chunks(size):
        yield json.dumps({"document": QUICK}).ljust(size).encode()

    headers = await site.bearer("shop")
    answers = [await site.http.post("/v1/runs", data=chunks(n), headers=headers) for n in (most, most + 1)]
    assert (answers[0].ok, answers[1].status) == (True, 413)


@stated("A URL or a header", 8190)
async def test_line(most, site):
    """The value is aiohttp's."""
    urls = [await site.http.get("/".ljust(size, "x")) for size in (most - 20, most + 1)]
    headers = [await site.http.get("/x", headers={"A": "x" * size}) for size in (most - 20, most + 1)]
    assert [each.status for each in urls + headers] == [404, 400, 404, 400]


@stated("Calls of a caller or hook: `rate`", API.rate.calls)
def test_rate(most, frozen_rates):
    limiter = limits.Limiter(API.rate, "calls")
    for _ in range(most - 1):
        limiter.take("shop")
    edge(lambda _: limiter.take("shop"), most, cellmesh.Overloaded, "slow down")


@stated("Refused calls of an address: `refusal_rate`", API.refusal_rate.calls)
async def test_refusal_rate(most, frozen_rates, site):
    assert [(await site.http.get("/v1/runs")).status for _ in range(most + 1)] == [401] * most + [429]


@stated("Sign-in pages for an address: `sign_in.rate`", API.sign_in.rate.calls)
async def test_sign_in_rate(most, frozen_rates, site):
    assert [(await site.http.get("/signin")).status == 429 for _ in range(most + 1)] == [False] * most + [
        True
    ]


@stated("Waits that a caller holds open: `max_waits`", API.max_waits, lowered=3)
async def test_waits(most, tmp_path):
    async with served(tmp_path, max_waits=most) as site:
        headers, run = await site.bearer("shop"), (await site.local().start(LINK)).id
        streams = [await site.http.get(f"/v1/runs/{run}/events", headers=headers) for _ in range(most + 1)]
        for each in streams:
            each.close()
    assert [each.status for each in streams] == [200] * most + [429]


@stated("A start's `key`", requests.MAX_KEY)
async def test_key(most, site):
    await async_edge(lambda n: site.local().start(QUICK, key="k" * n), most, cellmesh.Invalid, "key")


@stated("A `label`, `correlation` or message `id`", requests.MAX_TAG)
async def test_tags(most, site):
    mesh = site.local()
    await async_edge(lambda n: mesh.start(QUICK, label="x" * n), most, cellmesh.Invalid, "label")
    await async_edge(lambda n: mesh.start(QUICK, correlation="x" * n), most, cellmesh.Invalid, "correlation")
    await async_edge(lambda n: mesh.send("desk", 1, id="x" * n), most, cellmesh.Invalid, "id")


@stated("A page of runs", requests.MAX_PAGE)
async def test_page(most, site):
    await async_edge(lambda n: site.local().runs(limit=n), most, cellmesh.Invalid, "limit")


@stated("Runs looked at for one filtered page", listing.MAX_EXAMINED, lowered=3)
async def test_examined(most, site, monkeypatch):
    monkeypatch.setattr(listing, "MAX_EXAMINED", most)
    mesh = site.local()
    runs = sorted([(await mesh.start(QUICK, label="all")).id for _ in range(most + 1)])
    page = await mesh.runs(label="all", workflow="other")
    assert (page.runs, page.cursor) == ([], runs[1])
    assert (await mesh.runs(label="all", workflow="other", cursor=page.cursor)).cursor is None


@stated("A published contract", definitions.MAX_CONTRACT_BYTES)
async def test_contract(most, site):
    def publish(size):
        return site.local().publish_contract("terms", {"value": "x" * (size - len('{"value":""}'))})

    await async_edge(publish, most, cellmesh.Invalid, "past the limit")


@stated("Versions that are kept of a workflow", definitions.MAX_VERSIONS)
async def test_versions(most, site):
    mesh = site.local()
    for n in range(most + 1):
        await mesh.publish(document(**{f"go{n}": {"type": "parallel"}}))
    assert [each.version for each in await mesh.versions("flow")] == list(range(most + 1, 1, -1))


@stated("The life of a sign-in link", requests.MAX_LINK_SECONDS)
async def test_link(most, site):
    await site.local().save_person("clerk")
    await async_edge(
        lambda n: site.local().sign_in_link("clerk", seconds=n), most, cellmesh.Invalid, "seconds"
    )


@stated("Payloads shown for a step", inspection.MAX_PAYLOADS)
async def test_payloads(most, site):
    mesh = site.local()
    run = (await mesh.start(LINK)).id
    for n in range(most):
        await mesh.set_variable(run, "n", n)

    async def shown():
        found = await mesh.payloads(run, "")
        return str(most - 1) in found[-1].text and found

    assert [each.kind for each in await until(shown)] == ["variable"] * most


@stated("A payload that is shown", inspection.MAX_PAYLOAD_BYTES)
async def test_shown_payload(most, site):
    async def is_cut(size):
        run = await site.local().wait((await site.local().start(QUICK, "x" * (size - 2))).id)
        return (await site.local().payloads(run.id, ""))[0].cut

    assert [await is_cut(most), await is_cut(most + 1)] == [False, True]


TRANSCRIPT = "cell/console/test_operations.py::a_transcript_is_cut_to_its_limits_and_says_what_is_redacted"
elsewhere("Messages in an agent's transcript", transcripts.MAX_MESSAGES, TRANSCRIPT)
elsewhere("A text in a transcript", transcripts.MAX_TEXT, TRANSCRIPT)


@stated("A schedule's `input`", schedules.MAX_INPUT_BYTES)
async def test_schedule_input(most, site):
    def save(size):
        return site.local().save_schedule("job", "quick", "@daily", input="x" * (size - 2))

    await site.local().publish(QUICK)
    await async_edge(save, most, cellmesh.ClientError, "past the limit")


@stated("Schedules of a tenant", schedules.MAX_SCHEDULES, lowered=1)
async def test_schedules(most, site, monkeypatch):
    monkeypatch.setattr(schedules, "MAX_SCHEDULES", most)
    mesh = site.local()
    await mesh.publish(QUICK)
    await async_edge(
        lambda n: mesh.save_schedule(f"s{n}", "quick", "@daily"), most, cellmesh.Conflict, "remove"
    )
    assert (await mesh.save_schedule("s1", "quick", "@hourly")).cron == "@hourly"


@stated("Remotes of a tenant", remotes.MAX_REMOTES, lowered=1)
async def test_remotes(most, site, monkeypatch):
    def save(n):
        return site.local().save_remote(f"r{n}", url=site.url, client_id="shop", secret="s", disabled=True)

    monkeypatch.setattr(remotes, "MAX_REMOTES", most)
    await async_edge(save, most, cellmesh.Conflict, "which is the limit")


@stated("Variables in a notice", notices.MAX_VARIABLE_BYTES)
async def test_notice(most, site):
    async def is_told(size):
        nodes = {"go": {"type": "parallel", "set": {"v": "${{ input }}"}}}
        run = await shop.start(document(**nodes), "x" * (size - len('{"v":""}')), notify_variables=["v"])
        await shop.wait(run.id)
        [queued] = [each for each in (await store.range(notices.QUEUES)).items if each.key.endswith(run.id)]
        return notices.Queued.read(site.storage.keyring, queued).standing.variables is not None

    shop, store = await site.client("shop"), site.storage.store
    await store.commit([Put(notices.announcement_key("default", "shop"), b"")])
    assert [await is_told(most), await is_told(most + 1)] == [True, False]


@stated("Workflows with series of their own", counts.MAX_WORKFLOWS)
def test_workflow_series(most):
    counted = counts.Counts()
    series = [counted.of(SimpleNamespace(tenant="t", workflow=f"w{n}")) for n in range(most + 2)]
    assert len(set(map(id, series))) == most + 1 and series[-1] is series[-2]


@stated("A gauge of the mesh", gauges.MAX_COUNTED, lowered=3)
async def test_gauge(most, site, monkeypatch):
    monkeypatch.setattr(gauges, "MAX_COUNTED", most)
    await site.storage.store.commit([Put(f"{summaries.HELD}{n}", b"") for n in range(most + 1)])
    found = {each.name: each.samples[0].value for each in await gauges.Backlogs(site.storage.store).read()}
    assert found["cellmesh_runs_held"] == most


@stated("Steps that a cell keeps beyond its slots", peer_server.SPARE_ATTEMPTS)
def test_spare_attempts(most):
    def has_room(kept):
        worker = SimpleNamespace(slots=2, attempts=dict.fromkeys(range(2 + kept - 1)))
        server = peer_server.PeerServer(None, SimpleNamespace(identity=None), None, worker, None)
        return server._has_room(SimpleNamespace(intent=b"new"))

    assert has_room(most) and not has_room(most + 1)


elsewhere(
    "Runs that a cell drives: `max_runs`",
    API.max_runs,
    "cell/api/test_http.py::a_busy_caller_and_a_full_cell_are_told_to_wait",
    lowered=True,
)
elsewhere(
    "Runs in a queue, or messages in an inbox",
    queue_limit.MAX_WAITING,
    "cell/service/test_contract.py::a_full_queue_refuses_new_starts_until_it_moves",
    lowered=True,
)
elsewhere(
    "A vote's wait for its approval to be journalled",
    answers.CATCH_UP_SECONDS,
    "cell/service/test_early_votes.py::it_is_refused_at_the_limit_after_one_load",
    lowered=True,
)
elsewhere(
    "Verifications at once on a cell",
    inspection.MAX_VERIFICATIONS,
    "cell/console/test_operations.py::a_cell_answers_while_it_verifies_and_refuses_a_pile_of_them",
)
elsewhere(
    "A person's sessions, links, codes or keys",
    credentials.MAX_HELD,
    "cell/api/test_presence.py::what_has_run_out_is_swept_and_what_is_held_is_bounded",
)
elsewhere(
    "The `state` of a request for presence",
    consent.MAX_STATE,
    "cell/api/test_presence.py::the_browser_returns_only_to_the_announced_address",
)
elsewhere(
    "Missed times that are caught up on",
    scheduler.MAX_CATCH_UP,
    "cell/service/test_schedules.py::years_of_downtime_start_only_the_latest_hundred",
)
elsewhere(
    "Queued runs of a schedule", scheduler.MAX_QUEUED, "cell/service/test_schedules.py::overlap", lowered=True
)
elsewhere(
    "Meshes that a chain of children crosses",
    remote_links.MAX_HOPS,
    "cell/remotes/test_children.py::workflows_that_start_each_other_come_to_an_end",
)
for row, rate in (
    ("Notices from one remote: `notice_rate`", REMOTES.notice_rate),
    ("Notices from all: `total_notice_rate`", REMOTES.total_notice_rate),
):
    elsewhere(
        row, rate, "cell/remotes/test_notices.py::rates_are_limited_for_a_remote_and_in_total", lowered=True
    )
elsewhere(
    "Jumps of a test's clock in one wait",
    timekeeper.MAX_JUMPS,
    "cellmesh/testing/test_mesh.py::a_wait_for_an_endless_run_ends",
    lowered=True,
)
