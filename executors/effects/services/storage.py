"""`storage`: objects under prefixes that are the tenant's alone, one for each clearance level.

A step sees the prefixes up to its own level. A put removes the key from those below, so the lowest copy that
a step finds is the newest.
"""

import hashlib
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Protocol

from msgspec import Meta, field

from cellmesh.dsl.values import Json, NotJson, decode, double
from cellmesh.executors.effects.config import Bucket
from cellmesh.executors.effects.extras import require
from cellmesh.executors.effects.policy import Policy, rank
from cellmesh.executors.effects.secrets import used_by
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
        self._remote: dict[str, tuple[list[str], Objects]] = {}
        """Each with the secrets that it was made with."""

    async def perform(self, call: Call) -> Json:
        objects, roots = await self._open(call.target, call.context), self._roots(call.context)
        match call.op:
            case "put":
                return await _put(objects, roots, call.read(_Put))
            case "get":
                return await _get(objects, roots, call.read(_Get))
            case "list":
                return await _list(objects, roots, call.read(_List))
        key = call.read(_Key).key
        if call.op == "delete":
            await _delete(objects, roots, key)
            return {"key": key}
        for root in roots:
            if (size := await objects.size(_scoped(root, key))) is not None:
                return {"key": key, "exists": True, "size": size}
        return {"key": key, "exists": False, "size": None}

    def _roots(self, context: Context) -> list[str]:
        """The prefixes that the step sees, its own last."""
        tenant, levels = tenant_folder(context.tenant), self._host.levels
        higher = levels[1 : rank(context.clearance, self._host) + 1]
        return [tenant, *(f"{tenant}@{tenant_folder(level)}" for level in higher)]

    async def _open(self, target: str, context: Context) -> Objects:
        name = target or DEFAULT
        what = f"bucket {name!r}"
        if not target and DEFAULT not in self._policy.entries:
            return Folder(what, await self._host.service_folder() / "storage")
        bucket = self._policy.check(name, context)
        if bucket.folder is not None:
            return Folder(what, Path(bucket.folder).expanduser())
        secrets = used_by(bucket, self._host.secrets)
        if name not in self._remote or self._remote[name][0] != secrets:
            await require("obstore", "s3", what)
            from cellmesh.executors.effects.services.s3 import S3

            self._remote[name] = secrets, S3(what, bucket, self._host.secrets)
        return self._remote[name][1]


def _scoped(root: str, key: str) -> str:
    segments = key.split("/")
    if len(key.encode()) > MAX_KEY_BYTES or any(len(part.encode()) > MAX_SEGMENT_BYTES for part in segments):
        raise Rejected(f"a key is at most {MAX_KEY_BYTES} bytes, and {MAX_SEGMENT_BYTES} between slashes")
    if any(part in ("", ".", "..") for part in segments) or any(c < " " or c in "\\\x7f" for c in key):
        raise Rejected(
            f"{key!r} is not a key: write names joined by `/`, none of them empty, `.` or `..`, "
            "without backslashes or control characters"
        )
    return f"{root}/{key}"


async def _put(objects: Objects, roots: Sequence[str], put: _Put) -> Json:
    data = put.data()
    if len(data) > MAX_OBJECT_BYTES:
        raise _too_large(put.key)
    await objects.put(_scoped(roots[-1], put.key), data)
    await _delete(objects, roots[:-1], put.key)
    return {"key": put.key, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


async def _delete(objects: Objects, roots: Sequence[str], key: str) -> None:
    """The oldest copy first, so that none shows again."""
    for root in reversed(roots):
        await objects.delete(_scoped(root, key))


async def _get(objects: Objects, roots: Sequence[str], get: _Get) -> Json:
    for root in roots:
        if (data := await objects.get(_scoped(root, get.key), MAX_OBJECT_BYTES)) is not None:
            break
    else:
        raise Rejected(
            f"there is no object {get.key!r} at this step's level or below: the op stat tells whether one "
            "exists, and one that a higher step has put needs that `placement.clearance`"
        )
    if len(data) > MAX_OBJECT_BYTES:
        raise _too_large(get.key)
    try:
        text = b64encode(data).decode() if get.form == "base64" else data.decode("utf-8-sig")
        content = decode(text, double) if get.form == "value" else text
        return {"key": get.key, "size": len(data), get.form: content}
    except (UnicodeDecodeError, NotJson) as error:
        raise Rejected(
            f"the object {get.key!r} cannot be read as {get.form} ({error}): try `as: base64`"
        ) from None


async def _list(objects: Objects, roots: Sequence[str], asked: _List) -> Json:
    sizes: dict[str, int] = {}
    for root in roots:
        folder = _scoped(root, asked.prefix.removesuffix("/")) if asked.prefix else root
        after = _scoped(root, asked.after) if asked.after else ""
        for key, size in await objects.page(folder, after, asked.limit + 1):
            sizes.setdefault(key.removeprefix(f"{root}/"), size)
    page = [{"key": key, "size": sizes[key]} for key in sorted(sizes)[: asked.limit]]
    return {"objects": page, "next": page[-1]["key"] if len(sizes) > asked.limit else None}


def _too_large(key: str) -> Rejected:
    return Rejected(
        f"the object {key!r} is past the limit of {MAX_OBJECT_BYTES:,} bytes: move it with a skill"
    )
