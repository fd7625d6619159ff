import pytest

from cellmesh.executors.effects.services.storage import MAX_OBJECT_BYTES
from cellmesh.executors.ports import Rejected, Transient
from tests.support.effects import EVERYONE, bench
from tests.support.needs import free_port
from tests.support.s3 import ACCESS_KEY, S3, SECRET_KEY


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield {
            "s3": server.address,
            "endpoint": server.environment["AWS_ENDPOINT_URL"],
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
            "allow": EVERYONE,
        }


@pytest.fixture(params=["built-in", "s3"])
async def storage(request, tmp_path):
    buckets = {}
    if request.param == "s3":
        bucket = request.getfixturevalue("s3")
        buckets["default"] = bucket | {"s3": f"{bucket['s3']}/{tmp_path.name}"}
    async with bench(tmp_path, services={"buckets": buckets}) as cell:
        yield lambda op, tenant="acme", **arguments: cell.service("storage", op, arguments, tenant=tenant)


@pytest.mark.parametrize(
    "content", [{"text": "é\n"}, {"text": ""}, {"value": {"a": [1.5, None]}}, {"base64": "AP8="}]
)
async def test_an_object_comes_back_as_it_was_put_until_it_is_deleted(storage, content):
    key, (form,) = "2026/a b+é #1?%2F[x].json", content
    size = (await storage("put", key=key, **content))["size"]
    assert await storage("get", key=key, **{"as": form}) == {"key": key, "size": size, **content}
    assert (await storage("list"))["objects"] == [{"key": key, "size": size}]
    assert await storage("stat", key=key) == {"key": key, "exists": True, "size": size}
    for _ in range(2):
        await storage("delete", key=key)
    assert not (await storage("stat", key=key))["exists"]
    with pytest.raises(Rejected, match="there is no object"):
        await storage("get", key=key)


async def test_a_list_is_paged_in_the_order_of_keys(storage):
    keys = ["a/1", "a/2/x", "a/3", "b", "c/1"]
    for key in reversed(keys):
        await storage("put", key=key, text="x")
    found, after = [], None
    while after or not found:
        page = await storage("list", limit=2, after=after)
        found, after = found + [item["key"] for item in page["objects"]], page["next"]
    assert found == keys
    assert [item["key"] for item in (await storage("list", prefix="a/"))["objects"]] == keys[:3]


async def test_no_key_leaves_the_tenants_prefix(storage):
    await storage("put", tenant="acme-eu", key="plan", text="theirs")
    await storage("put", tenant="acme/eu", key="plan", text="theirs")
    for key in (
        "../acme-eu/plan",
        "a/../../acme-eu/plan",
        "/plan",
        "..",
        "",
        "a//b",
        "..\\x",
        "a\0",
        "x" * 256,
    ):
        for op, more in (("get", {}), ("put", {"text": "mine"}), ("delete", {}), ("stat", {})):
            with pytest.raises(Rejected, match="a key"):
                await storage(op, key=key, **more)
    with pytest.raises(Rejected, match="not a key"):
        await storage("list", prefix="../")
    assert not (await storage("stat", key="%2e%2e/acme-eu/plan"))["exists"]
    assert await storage("list") == {"objects": [], "next": None}
    assert (await storage("get", tenant="acme-eu", key="plan"))["text"] == "theirs"


async def test_an_object_past_the_limit_or_of_another_form_is_refused(storage):
    with pytest.raises(Rejected, match="past the limit"):
        await storage("put", key="big", text="x" * (MAX_OBJECT_BYTES + 1))
    await storage("put", key="raw", base64="AP8=")
    with pytest.raises(Rejected, match="as: base64"):
        await storage("get", key="raw")


async def test_a_link_in_a_declared_folder_is_not_followed_out(tmp_path):
    (tmp_path / "reports/acme").mkdir(parents=True)
    (tmp_path / "private").write_text("no")
    (tmp_path / "reports/acme/link").symlink_to(tmp_path / "private")
    buckets = {"reports": {"folder": str(tmp_path / "reports"), "allow": EVERYONE}}
    async with bench(tmp_path, services={"buckets": buckets}) as cell:
        with pytest.raises(Rejected, match="through a link"):
            await cell.service("storage.reports", "get", {"key": "link"})
        assert (await cell.service("storage.reports", "list", {}))["objects"] == []


async def test_in_a_folder_a_prefix_can_become_an_object_once_it_is_empty(tmp_path):
    async with bench(tmp_path) as cell:
        await cell.service("storage", "put", {"key": "a/b", "text": "x"})
        with pytest.raises(Rejected, match="both an object and a prefix"):
            await cell.service("storage", "put", {"key": "a", "text": "x"})
        await cell.service("storage", "delete", {"key": "a/b"})
        assert (await cell.service("storage", "put", {"key": "a", "text": "x"}))["size"] == 1


async def test_a_wrong_key_is_rejected_and_a_server_that_is_away_is_transient(s3, tmp_path):
    buckets = {
        "wrong": s3 | {"secret_access_key": "x"},
        "away": s3 | {"endpoint": f"http://127.0.0.1:{free_port()}"},
    }
    async with bench(tmp_path, services={"buckets": buckets}) as cell:
        for op, arguments in (("put", {"key": "a", "text": "x"}), ("list", {})):
            with pytest.raises(Rejected, match="bucket 'wrong'"):
                await cell.service("storage.wrong", op, arguments)
            with pytest.raises(Transient, match="bucket 'away'"):
                await cell.service("storage.away", op, arguments)


async def test_a_bucket_that_does_not_exist_is_not_taken_for_an_absent_object(s3, tmp_path):
    async with bench(tmp_path, services={"buckets": {"default": s3 | {"s3": "s3://misspelt"}}}) as cell:
        with pytest.raises(Rejected, match="check its name"):
            await cell.service("storage", "get", {"key": "a"})
