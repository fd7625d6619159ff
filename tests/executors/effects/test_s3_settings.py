"""What reaches an S3 server, seen by a mock of one that has no bulk delete."""

import os
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from cellmesh.executors.effects.config import Bucket
from cellmesh.executors.effects.services.s3 import S3
from cellmesh.executors.ports import Rejected
from cellmesh.journal.store.addresses import open_blobs
from tests.support.effects import EVERYONE, bench

KEYS = {"access_key_id": "bucket-key", "secret_access_key": "bucket-secret"}
LISTED = [f"runs/r1/{n}" for n in range(70)]


@asynccontextmanager
async def server():
    """Gives its address and the requests that it got. Like some providers, it says 404 of a deleted key."""
    seen = []

    async def answer(request):
        seen.append(request)
        if request.method == "POST":
            return web.Response(status=501, text="<Error><Code>NotImplemented</Code></Error>")
        if request.method == "GET":
            about = "<Size>1</Size><LastModified>2026-01-02T03:04:05Z</LastModified>"
            found = "".join(f"<Contents><Key>{key}</Key>{about}</Contents>" for key in LISTED)
            return web.Response(text=f"<ListBucketResult>{found}</ListBucketResult>")
        if request.path.endswith(LISTED[0]):
            return web.Response(status=404, text="<Error><Code>NoSuchKey</Code></Error>")
        return web.Response(headers={"ETag": '"1"'})

    async with RawTestServer(answer) as running:
        yield f"http://127.0.0.1:{running.port}", seen


@pytest.fixture
async def hosts(monkeypatch):
    """The requests to the server that the host's variables name."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    async with server() as (url, seen):
        for name, value in {
            "ENDPOINT_URL": url,
            "ENDPOINT_URL_S3": url,
            "ALLOW_HTTP": "true",
            "REGION": "host-region",
            "ACCESS_KEY_ID": "host-key",
            "SECRET_ACCESS_KEY": "host-secret",
            "SESSION_TOKEN": "host-token",
        }.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield seen


async def put_and_delete(folder, **settings):
    buckets = {"default": {"s3": "s3://reports", "allow": EVERYONE, **settings}}
    async with bench(folder, services={"buckets": buckets}) as cell:
        await cell.service("storage", "put", {"key": "a", "text": "x"})
        await cell.service("storage", "delete", {"key": "a"})


@pytest.mark.parametrize("flag", ["SKIP_SIGNATURE", "VIRTUAL_HOSTED_STYLE_REQUEST", "REQUEST_PAYER"])
async def test_a_declared_bucket_gets_its_own_keys_at_its_own_endpoint(hosts, tmp_path, monkeypatch, flag):
    monkeypatch.setenv(f"AWS_{flag}", "true")
    async with server() as (url, seen):
        await put_and_delete(tmp_path, endpoint=url, region="own-region", **KEYS)
    assert hosts == []
    assert [(each.method, each.path) for each in seen] == [
        (verb, "/reports/acme/a") for verb in ("PUT", "DELETE")
    ]
    for request in seen:
        assert "=bucket-key/" in request.headers["Authorization"]
        assert "/own-region/" in request.headers["Authorization"]
        assert "x-amz-security-token" not in request.headers and "x-amz-request-payer" not in request.headers


async def test_a_bucket_gets_a_changed_secret(hosts, tmp_path):
    (file := tmp_path / "key").write_text("first-key")
    async with server() as (url, seen):
        bucket = {"s3": "s3://reports", "allow": EVERYONE, "endpoint": url, **KEYS}
        services = {"buckets": {"default": bucket | {"access_key_id": "${{ secrets.key }}"}}}
        async with bench(tmp_path, services=services, secrets={"key": {"file": str(file)}}) as cell:
            await cell.service("storage", "put", {"key": "a", "text": "x"})
            cell.secrets["key"] = "second-key"
            await cell.service("storage", "put", {"key": "a", "text": "x"})
    assert "=first-key/" in seen[0].headers["Authorization"]
    assert "=second-key/" in seen[1].headers["Authorization"]


async def test_a_bucket_with_keys_and_no_endpoint_is_at_amazon_whatever_the_host_names(hosts):
    """Nothing is sent: making a client opens no connection."""
    client = S3("bucket 'b'", Bucket(s3="s3://reports", region="eu-west-1", **KEYS), {})
    assert client._store.config["endpoint_url_s3"] == "https://s3.eu-west-1.amazonaws.com"


async def test_a_bucket_that_declares_nothing_follows_the_hosts_variables(hosts, tmp_path):
    await put_and_delete(tmp_path)
    assert [request.headers["x-amz-security-token"] for request in hosts] == ["host-token"] * 2


async def test_a_buckets_keys_are_never_mixed_with_the_hosts(hosts, tmp_path, monkeypatch):
    async with server() as (url, seen):
        with pytest.raises(Rejected, match="half a key"):
            await put_and_delete(tmp_path, endpoint=url, access_key_id="bucket-key")
        monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "sse-c")
        with pytest.raises(Rejected, match="the host's encryption key"):
            await put_and_delete(tmp_path, endpoint=url, **KEYS)
    assert seen == hosts == []


async def test_a_server_on_this_host_is_not_reached_through_the_proxy(hosts, tmp_path, monkeypatch):
    async with server() as (proxy, proxied), server() as (url, seen):
        for name in ("http_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", proxy)
        monkeypatch.setenv("NO_PROXY", "")
        await put_and_delete(tmp_path, endpoint=url, **KEYS)
        await open_blobs("s3://blobs").put("a", b"x")
    assert (len(proxied), len(seen), len(hosts)) == (0, 2, 1)


async def test_blobs_are_deleted_without_the_bulk_call_and_past_one_that_is_gone(hosts):
    blobs = open_blobs("s3://blobs")
    await blobs.delete("one")
    await blobs.delete_folder("runs/r1")
    deleted = [request.path for request in hosts if request.method == "DELETE"]
    assert sorted(deleted) == sorted(f"/blobs/{name}" for name in ("one", *LISTED))
