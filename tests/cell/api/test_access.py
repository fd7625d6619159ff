"""Every route against no token, the wrong scope, another tenant and another caller."""

import pytest

import cellmesh
from cellmesh.cell.client.operations import OPERATIONS
from tests.support.api import ALL, LINK, QUICK, served

OPEN = {"/oauth/token", "/hooks/{name}", "/notices/{inlet}", "/openapi.json", "/reference"}
# The status for a stranger. None of them takes a token.
PAGES = {
    ("GET", "/.well-known/oauth-protected-resource/mcp"): 200,
    ("GET", "/.well-known/oauth-authorization-server"): 200,
    ("GET", "/signin"): 200,
    ("GET", "/signin/callback"): 400,
    ("GET", "/signin/link"): 404,
    ("POST", "/signin/link"): 404,
    ("GET", "/signout"): 200,
    ("POST", "/signout"): 303,
    ("GET", "/presence"): 400,
    ("POST", "/presence"): 403,
    ("GET", "/account"): 303,
    ("POST", "/account/withdraw"): 403,
}
MCP = ("POST", "/mcp")  # Its tests are in test_mcp_tools.py.
RUN, HANDLE = "/v1/runs/{run}", {"handle": "HANDLE"}
# Scope and fields, then the status for another tenant and for another caller of this one.
ROWS = {
    ("GET", "/v1/runs"): ("read", {}, 200, 200),
    ("GET", "/v1/incidents"): ("read", {}, 200, 200),
    ("GET", "/v1/unplaced"): ("read", {}, 200, 200),
    ("GET", f"{RUN}/rerun"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/transcript"): ("read", {"node": "ask"}, 404, 404),
    ("GET", "/v1/workflows"): ("read", {}, 200, 200),
    ("GET", "/v1/workflows/versions"): ("read", {"name": "link"}, 404, 200),
    ("GET", "/v1/workflows/graph"): ("read", {"name": "link"}, 404, 200),
    ("GET", f"{RUN}/approval"): ("read", {}, 404, 404),
    ("GET", "/v1/me"): ("read", {}, 200, 200),
    ("GET", "/v1/approvals"): ("read", {}, 200, 200),
    ("POST", "/v1/presence/redeem"): ("read", {"code": "none"}, 403, 403),
    ("POST", "/v1/presence/status"): ("read", {"key": "none"}, 403, 403),
    ("GET", RUN): ("read", {}, 404, 404),
    ("GET", f"{RUN}/graph"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/payloads"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/verdict"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/placement"): ("admin", {"address": "/nodes/ask"}, 404, 404),
    ("POST", "/v1/placement"): ("admin", {"document": QUICK, "node": "go"}, 200, 200),
    ("GET", "/v1/cells"): ("admin", {}, 200, 200),
    ("GET", f"{RUN}/wait"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/events"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/variables"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/journal"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/logs"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/files/{{file}}"): ("read", {}, 404, 404),
    ("GET", f"{RUN}/bundle"): ("read", {}, 404, 404),
    ("POST", "/v1/runs"): ("drive", {"workflow": "link", "key": "k"}, 404, 200),
    ("POST", f"{RUN}/cancel"): ("drive", {}, 404, 404),
    ("POST", f"{RUN}/variables"): ("drive", {"name": "a", "value": 1}, 404, 404),
    ("POST", f"{RUN}/signals"): ("drive", {}, 404, 404),
    ("GET", f"{RUN}/ballot"): ("drive", {}, 404, 404),
    ("POST", f"{RUN}/votes"): ("drive", {"vote": "approved"}, 404, 404),
    ("POST", "/v1/steps/view"): ("drive", HANDLE, 404, 404),
    ("POST", "/v1/steps/access"): ("drive", HANDLE, 404, 404),
    ("POST", "/v1/steps/resume"): ("drive", HANDLE, 404, 404),
    ("POST", "/v1/signals"): ("drive", {"correlation": "order"}, 404, 404),
    ("POST", "/v1/bulk"): ("read", {"verb": "cancel", "live": True}, 200, 200),
    ("POST", "/v1/messages"): ("drive", {"agent": "desk", "message": 1}, 200, 200),
    ("POST", "/v1/erasures"): ("admin", {"label": "nobody"}, 200, 200),
    ("POST", f"{RUN}/resolve"): ("admin", {"action": "fail"}, 404, 404),
    ("POST", f"{RUN}/pause"): ("admin", {}, 404, 404),
    ("POST", f"{RUN}/rerun"): ("admin", {}, 404, 404),
    ("POST", f"{RUN}/migrate"): ("admin", {}, 404, 404),
    ("POST", f"{RUN}/resume"): ("admin", {}, 404, 404),
    ("POST", "/v1/workflows"): ("admin", {"document": QUICK}, 200, 200),
    ("GET", "/v1/workflows/sources"): ("admin", {"name": "link"}, 404, 200),
    ("GET", "/v1/contracts"): ("admin", {"name": "terms"}, 404, 200),
    ("POST", "/v1/contracts"): ("admin", {"name": "more", "terms": {"clauses": []}}, 204, 204),
    ("GET", "/v1/callers"): ("admin", {}, 200, 200),
    ("POST", "/v1/callers"): ("admin", {"name": "owner"}, 200, 409),
    ("PATCH", "/v1/callers/{name}"): ("admin", {}, 404, 200),
    ("POST", "/v1/callers/{name}/secret"): ("admin", {}, 404, 200),
    ("DELETE", "/v1/callers/{name}"): ("admin", {}, 404, 204),
    ("POST", "/v1/schedules"): ("admin", {"name": "spare", "workflow": "link", "cron": "@daily"}, 404, 200),
    ("GET", "/v1/schedules"): ("admin", {}, 200, 200),
    ("POST", "/v1/schedules/{name}/pause"): ("admin", {}, 404, 200),
    ("POST", "/v1/schedules/{name}/resume"): ("admin", {}, 404, 200),
    ("POST", "/v1/schedules/{name}/trigger"): ("admin", {}, 404, 200),
    ("POST", "/v1/schedules/{name}/backfill"): (
        "admin",
        {"since": "2020-01-01T00:00:00Z", "until": "2020-01-02T00:00:00Z"},
        404,
        200,
    ),
    ("DELETE", "/v1/schedules"): ("admin", {"name": "spare"}, 404, 204),
    ("GET", "/v1/remotes"): ("admin", {}, 200, 200),
    ("POST", "/v1/remotes"): ("admin", {"name": "spare", "timeout": 1}, 400, 200),
    ("GET", "/v1/remotes/{name}/workflows"): ("admin", {}, 404, 409),
    ("DELETE", "/v1/remotes/{name}"): ("admin", {}, 404, 204),
    ("POST", "/v1/handshake"): ("drive", {"oldest_wire": 1, "wire": 1}, 200, 200),
    ("GET", f"{RUN}/standing"): ("read", {}, 404, 404),
    ("POST", "/v1/withdrawals"): ("drive", {"workflow": "link", "key": "unused"}, 200, 200),
    ("GET", "/v1/admin/log"): ("admin", {}, 200, 200),
    ("GET", "/v1/export"): ("audit", {}, 403, 403),
    ("GET", "/v1/people"): ("admin", {}, 200, 200),
    ("POST", "/v1/people"): ("admin", {"name": "new"}, 200, 200),
    ("POST", "/v1/people/links"): ("admin", {"name": "spare"}, 404, 200),
    ("DELETE", "/v1/people"): ("admin", {"name": "spare"}, 404, 204),
}


@pytest.fixture
async def site(tmp_path):
    async with served(tmp_path) as site:
        yield site


async def test_every_route_has_a_row(site):
    routes = {(route.method, route.resource.canonical) for route in site.app.router.routes()}
    assert {route for route in routes if route[1] not in OPEN} == {*ROWS, *PAGES, MCP}
    assert len(OPERATIONS) == len(ROWS)
    described = (await (await site.http.get("/openapi.json")).json())["paths"]
    assert described.keys() == {path for _, path in ROWS} | OPEN - {"/openapi.json", "/reference"}


async def test_no_route_lets_a_stranger_near_a_run(site):
    owner = await site.client("owner")
    await owner.publish(LINK)
    await owner.publish_contract("terms", {"clauses": []})
    await owner.add_caller("spare")
    await owner.save_remote("spare", url=site.url, client_id="none", secret="none", disabled=True)
    for tenant, name in (("default", "spare"), ("default", "clerk"), ("other", "clerk")):
        await site.local(tenant).save_person(name)
    run = (await owner.start("link", key="k", correlation="order")).id
    handle = (await owner.get(run)).steps[0].handle
    person = {"Cellmesh-Person": "asserted clerk"}
    others = [await site.bearer("peer", tenant=tenant) | person for tenant in ("other", "default")]
    lacking = {
        scope: await site.bearer(scope, scopes=[s for s in ALL if s != scope]) for scope in (*ALL, "audit")
    }
    for (method, path), (scope, fields, *statuses) in ROWS.items():
        given = {
            "params" if method in ("GET", "DELETE") else "json": {"handle": handle}
            if fields is HANDLE
            else fields
        }
        for headers, status in zip([{}, lacking[scope], *others], [401, 403, *statuses], strict=True):
            answer = await site.http.request(
                method, path.format(run=run, name="spare", file="0" * 32), headers=headers, **given
            )
            body = await answer.text()
            assert answer.status == status, (method, path, body)
            assert status < 400 or answer.content_type == "application/problem+json"
            assert status >= 400 or run not in body
            assert not (headers is others[0] and status < 400 and ("spare" in body or "link" in body))
    assert [entry.kind async for entry in owner.journal(run)][-1] == "waiting"


async def test_no_page_takes_a_stranger_or_a_caller_for_a_person(site):
    await site.local().save_person("clerk")
    for headers in ({}, await site.bearer("shop") | {"Cellmesh-Person": "asserted clerk"}):
        for (method, path), status in PAGES.items():
            answer = await site.http.request(method, path, headers=headers, allow_redirects=False)
            assert (answer.status, "clerk" in await answer.text()) == (status, False), (method, path)
            assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


async def test_the_meshs_own_runs_are_the_tenants_and_name_no_initiator(site):
    run = await site.local().start(QUICK, initiator="clerk")
    shop = await site.client("shop")
    assert (await shop.wait(run.id)).initiator is None
    assert "clerk" not in repr([entry async for entry in shop.journal(run.id)])
    assert [each.id for each in (await shop.runs()).runs] == [run.id]


async def test_an_initiator_may_read_a_run_through_any_caller_but_not_drive_it(site):
    await site.local().save_person("clerk")
    run = (await (await site.client("shop")).start(LINK, initiator="clerk")).id
    clerk = (await site.client("portal")).acting_for("clerk")
    assert (await clerk.get(run)).steps[0].handle is None
    assert [each.id for each in (await clerk.runs(initiator="clerk")).runs] == [run]
    with pytest.raises(cellmesh.NotFound):
        await clerk.cancel(run)


async def test_a_name_needs_a_grant_a_scheme_and_an_account(site):
    cellmesh.identity_scheme("mail")(lambda tenant, name: {"clerk@example.org": "clerk"}.get(name))
    await site.local().save_person("clerk")
    cases = [{"proofs": ()}, *({"identity_scheme": each} for each in ("none", "absent", "mail"))]
    for number, options in enumerate(cases):
        client = await site.client(f"c{number}", **options)
        with pytest.raises(cellmesh.Unproven):
            await client.start(QUICK, initiator="clerk")
    with pytest.raises(cellmesh.Unproven):
        await (await site.client("plain")).start(QUICK, initiator="Clerk")
    assert (await site.local().runs()).runs == []
    assert (await client.start(QUICK, initiator="clerk@example.org")).initiator == "clerk"


async def test_a_change_to_a_caller_holds_from_its_next_call(site):
    shop = await site.client("shop")
    await shop.start(QUICK)
    await site.local().change_caller("shop", scopes=["read", "drive"])
    with pytest.raises(cellmesh.Forbidden, match="not published"):
        await shop.start(QUICK)
    await site.local().remove_caller("shop")
    await site.local().add_caller("shop")
    with pytest.raises(cellmesh.Unauthenticated):
        await shop.runs()


async def test_a_cell_serves_no_payload_above_its_clearance(tmp_path):
    secret = QUICK | {"metadata": QUICK["metadata"] | {"placement": {"clearance": "secret"}}}
    async with served(tmp_path, clearance="public") as site, cellmesh.open(site.home.path) as cleared:
        run = await cleared.wait((await cleared.start(secret, {"pin": 1})).id)
        shop = await site.client("shop")
        seen = await shop.wait(run.id)
        assert (run.output, seen.status, seen.output) == ({"pin": 1}, "completed", None)
        assert "clearance" in seen.withheld
        for call in (shop.export, shop.variables):
            with pytest.raises(cellmesh.Misplaced):
                await call(run.id)
