"""`storage`: objects under a prefix that is the tenant's alone."""

import hashlib
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Protocol

from msgspec import Meta, field

from cellmesh.dsl.values import Json, NotJson, decode
from cellmesh.executors.effects.config import Bucket
from cellmesh.executors.effects.extras import require
from cellmesh.executors.effects.policy import Policy
from cellmesh.executors.effects.services.calls import DEFAULT, Arguments, Call, Content, tenant_folder
from cellmesh.executors.effects.services.folder import Folder
from cellmesh.executors.ports import Context, Host, Rejected

MAX_OBJECT_BYTES = 10 * 1024 * 1024
MAX_KEY_BYTES = 768
MAX_SEGMENT_BYTES = 255
MAX_PAGE = 1_000


class Objects(Protocol):
    """Keys here are already checked, and start with the tenant's prefix."""

    async def put(self, key: str, data: bytes) -> None: ...

    async def get(self, key: str, limit: int) -> bytes | None:
        """None if there is no such object. It may stop reading once it has more than `limit` bytes."""

    async def size(self, key: str) -> int | None: ...

    async def page(self, folder: str, after: str, limit: int) -> list[tuple[str, int]]:
        """The first keys under `folder` that sort after `after`, with their sizes."""

    async def delete(self, key: str) -> None: ...


class _Key(Arguments, frozen=True, kw_only=True):
    key: str


class _Get(_Key, frozen=True, kw_only=True):
    form: Literal["text", "value", "base64"] = field(default="text", name="as")


class _Put(Content, frozen=True, kw_only=True):
    key: str


class _List(Arguments, frozen=True, kw_only=True):
    prefix: str = ""
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE


class Storage:
    def __init__(self, buckets: Mapping[str, Bucket], host: Host) -> None:
        self._host = host
        self._policy = Policy("services.buckets", buckets, host)
        self._remote: dict[str, Objects] = {}

    async def perform(self, call: Call) -> Json:
        objects, tenant = await self._open(call.target, call.context), tenant_folder(call.context.tenant)
        match call.op:
            case "put":
                return await _put(objects, tenant, call.read(_Put))
            case "get":
                return await _get(objects, tenant, call.read(_Get))
            case "list":
                return await _list(objects, tenant, call.read(_List))
        key = call.read(_Key).key
        if call.op == "delete":
            await objects.delete(_scoped(tenant, key))
            return {"key": key}
        size = await objects.size(_scoped(tenant, key))
        return {"key": key, "exists": size is not None, "size": size}

    async def _open(self, target: str, context: Context) -> Objects:
        name = target or DEFAULT
        what = f"bucket {name!r}"
        if not target and DEFAULT not in self._policy.entries:
            return Folder(what, self._host.folder / "services" / "storage")
        bucket = self._policy.check(name, context)
        if bucket.folder is not None:
            return Folder(what, Path(bucket.folder).expanduser())
        if name not in self._remote:
            await require("obstore", "s3", what)
            from cellmesh.executors.effects.services.s3 import S3

            self._remote[name] = S3(what, bucket, self._host.secrets)
        return self._remote[name]


def _scoped(tenant: str, key: str) -> str:
    segments = key.split("/")
    if len(key.encode()) > MAX_KEY_BYTES or any(len(part.encode()) > MAX_SEGMENT_BYTES for part in segments):
        raise Rejected(f"a key is at most {MAX_KEY_BYTES} bytes, and {MAX_SEGMENT_BYTES} between slashes")
    if any(part in ("", ".", "..") for part in segments) or any(c < " " or c in "\\\x7f" for c in key):
        raise Rejected(
            f"{key!r} is not a key: write names joined by `/`, none of them empty, `.` or `..`, "
            "without backslashes or control characters"
        )
    return f"{tenant}/{key}"


async def _put(objects: Objects, tenant: str, put: _Put) -> Json:
    data = put.data()
    if len(data) > MAX_OBJECT_BYTES:
        raise _too_large(put.key)
    await objects.put(_scoped(tenant, put.key), data)
    return {"key": put.key, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


async def _get(objects: Objects, tenant: str, get: _Get) -> Json:
    data = await objects.get(_scoped(tenant, get.key), MAX_OBJECT_BYTES)
    if data is None:
        raise Rejected(f"there is no object {get.key!r}: the op stat tells whether one exists")
    if len(data) > MAX_OBJECT_BYTES:
        raise _too_large(get.key)
    try:
        text = b64encode(data).decode() if get.form == "base64" else data.decode("utf-8-sig")
        return {"key": get.key, "size": len(data), get.form: decode(text) if get.form == "value" else text}
    except (UnicodeDecodeError, NotJson) as error:
        raise Rejected(
            f"the object {get.key!r} cannot be read as {get.form} ({error}): try `as: base64`"
        ) from None


async def _list(objects: Objects, tenant: str, asked: _List) -> Json:
    folder = _scoped(tenant, asked.prefix.removesuffix("/")) if asked.prefix else tenant
    found = await objects.page(folder, _scoped(tenant, asked.after) if asked.after else "", asked.limit + 1)
    page = [{"key": key.removeprefix(f"{tenant}/"), "size": size} for key, size in found[: asked.limit]]
    return {"objects": page, "next": page[-1]["key"] if len(found) > asked.limit else None}


def _too_large(key: str) -> Rejected:
    return Rejected(
        f"the object {key!r} is past the limit of {MAX_OBJECT_BYTES:,} bytes: move it with a skill"
    )
