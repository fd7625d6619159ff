import hashlib
from base64 import b64encode

import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

from cellmesh.executors.effects.services.metrics import MAX_SERIES_PER_TENANT
from cellmesh.executors.machine import EffectKind
from cellmesh.executors.ports import Rejected, Transient
from tests.support.effects import bench
from tests.support.scripted import scripted


@pytest.fixture
async def cell(tmp_path):
    async with bench(tmp_path) as made:
        yield made


async def test_the_catalog_shows_a_tenant_its_own(cell):
    cell.listed["acme", "workflows"] = [{"name": "refund"}, {"name": "audit"}]
    assert await cell.service("catalog", "list", {"kind": "workflows"}) == [
        {"name": "audit"},
        {"name": "refund"},
    ]
    asked = {"kind": "workflows", "name": "refund"}
    assert await cell.service("catalog", "get", asked) == {"name": "refund"}
    assert await cell.service("catalog", "get", asked, tenant="other") is None
    with pytest.raises(Rejected, match="use one of workflows, skills"):
        await cell.service("catalog", "list", {"kind": "secrets"})


async def test_every_attempt_of_a_send_has_one_id_and_another_step_has_another(cell):
    for changes in ({}, {"attempt": 2}, {"effect_key": "run-1/other"}):
        await cell.service("messaging", "send", {"agent": "desk", "message": {"n": 1}}, **changes)
    first, again, other = cell.sent
    assert first[:3] == ("acme", "desk", {"n": 1})
    assert first == again != other
    with pytest.raises(Rejected, match=r"unknown field `tenant`.*takes agent, message, id"):
        await cell.service("messaging", "send", {"agent": "desk", "message": 1, "tenant": "other"})


async def test_a_webhook_verifies_with_the_standard_library_and_keeps_its_id_on_retry(tmp_path, monkeypatch):
    secret = "whsec_" + b64encode(b"k" * 32).decode()
    monkeypatch.setenv("HOOK", secret)
    async with scripted(web.Response(status=503), web.Response(status=204)) as server:
        hook = {"url": server.url, "secret": "${{ secrets.hook }}", "allow": [{"tenants": ["acme"]}]}
        async with bench(
            tmp_path, services={"webhooks": {"ops": hook}}, secrets={"hook": {"env": "HOOK"}}
        ) as cell:
            with pytest.raises(Rejected, match="not allowed for tenant 'other'"):
                await cell.service("messaging.ops", "webhook", {}, tenant="other")
            with pytest.raises(Transient):
                await cell.service("messaging.ops", "webhook", {"note": "é"})
            sent = await cell.service("messaging.ops", "webhook", {"note": "é"}, attempt=2)
    first, second = server.requests
    assert sent == {"id": first.headers["webhook-id"], "status": 204}
    assert Webhook(secret).verify(second.body, dict(second.headers)) == {"note": "é"}
    with pytest.raises(WebhookVerificationError):
        Webhook(secret).verify(b"{}", dict(second.headers))


@pytest.mark.parametrize(
    ("content", "data"),
    [
        ({"text": "é"}, "é".encode()),
        ({"value": {"b": 1, "a": None}}, b'{"a":null,"b":1}'),
        ({"base64": "AP8="}, b"\0\xff"),
    ],
)
async def test_a_hash_is_that_of_the_stated_bytes(cell, content, data):
    assert (await cell.service("security", "hash", content))["digest"] == hashlib.sha256(data).hexdigest()


async def test_a_signature_holds_only_for_its_content_and_its_tenant(cell):
    signed = await cell.service("security", "sign", {"value": {"a": 1, "b": 2}})
    claim = {"value": {"b": 2, "a": 1}, **signed}
    assert await cell.service("security", "verify", claim) == {"valid": True}
    assert await cell.service("security", "verify", claim | {"value": {"a": 1}}) == {"valid": False}
    assert await cell.service("security", "verify", claim, tenant="other") == {"valid": False}


async def test_a_level_is_checked_against_another_or_against_the_steps_own(cell):
    def check(**levels):
        return cell.service("security", "check_clearance", levels, clearance="confidential")

    assert await check(level="internal", required="internal") == {"cleared": True, "required": "internal"}
    assert await check(level="internal") == {"cleared": False, "required": "confidential"}
    with pytest.raises(Rejected, match="'top' is not a clearance level"):
        await check(level="top")


async def test_metrics_are_served_by_tenant_whatever_labels_each_chose(cell):
    registry = CollectorRegistry()
    registry.register(cell.providers[EffectKind.SERVICE].metrics)
    await cell.service("metrics", "count", {"name": "refunds", "labels": {"big": True}})
    await cell.service("metrics", "count", {"name": "refunds_total", "value": 2, "labels": {"big": True}})
    await cell.service("metrics", "count", {"name": "refunds"}, tenant="other")
    await cell.service("metrics", "gauge", {"name": "refunds", "value": -4})
    await cell.service("metrics", "observe", {"name": "amount", "value": 90})
    page = generate_latest(registry).decode()
    assert page.count("# TYPE cellmesh_count_refunds_total") == 1
    assert 'cellmesh_count_refunds_total{big="true",tenant="acme"} 3.0' in page
    assert 'cellmesh_count_refunds_total{tenant="other"} 1.0' in page
    assert 'cellmesh_gauge_refunds{tenant="acme"} -4.0' in page
    assert 'cellmesh_observe_amount_bucket{le="100.0",tenant="acme"} 1.0' in page


@pytest.mark.parametrize(
    "sample", [{"name": "a b"}, {"name": "a", "value": -1}, {"name": "a", "labels": {"tenant": "other"}}, {}]
)
async def test_a_bad_sample_is_rejected(cell, sample):
    with pytest.raises(Rejected):
        await cell.service("metrics", "count", sample)


async def test_a_tenant_that_fills_its_series_keeps_those_and_harms_no_other(cell):
    def count(order, **changes):
        return cell.service("metrics", "count", {"name": "orders", "labels": {"order": order}}, **changes)

    for order in range(MAX_SERIES_PER_TENANT):
        await count(order)
    with pytest.raises(Rejected, match="has reached 2,000 series"):
        await count(-1)
    assert await count(0) == await count(-1, tenant="other") == {"metric": "cellmesh_count_orders_total"}


@pytest.mark.parametrize("secret", ["whsec_", "whsk_a2V5", "my-own-secret", "whsec_a2V5a"])
async def test_a_webhook_secret_that_is_not_base64_signs_nothing(tmp_path, secret):
    async with scripted() as server:
        hook = {"url": server.url, "secret": secret, "allow": [{"tenants": ["acme"]}]}
        async with bench(tmp_path, services={"webhooks": {"ops": hook}}) as cell:
            with pytest.raises(Rejected, match="followed by base64"):
                await cell.service("messaging.ops", "webhook", {})
    assert not server.requests
