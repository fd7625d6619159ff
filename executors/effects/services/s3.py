"""Objects on an S3 server."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

from obstore import exceptions
from obstore.store import S3Store

from cellmesh.executors.effects.config import Bucket
from cellmesh.executors.effects.http import excerpt
from cellmesh.executors.effects.secrets import inject_all
from cellmesh.executors.ports import Rejected, Transient
from cellmesh.journal.store.s3 import client_options

_REFUSAL = re.compile(r"status code: 40[0134]")
"""obstore gives every failure of a listing one class, so only its text tells a refusal apart."""


class S3:
    def __init__(self, what: str, bucket: Bucket, secrets: Mapping[str, str]) -> None:
        self._what = what
        self._secrets = secrets
        keys = ("endpoint", "region", "access_key_id", "secret_access_key")
        declared: Any = inject_all(
            {key: getattr(bucket, key) for key in keys if getattr(bucket, key)}, secrets
        )
        credential: Any = {key: declared.pop(key) for key in keys[2:] if key in declared}
        if len(credential) == 1:
            raise Rejected(f"{what} has half a key: give it both `access_key_id` and `secret_access_key`")
        config = _config(what, declared, own_keys=bool(credential))
        with self._errors():
            address = urlsplit(bucket.s3 or "")  # `from_url` cannot pass on `aws_endpoint_url_s3`.
            self._store = S3Store(
                address.netloc,
                prefix=unquote(address.path).strip("/") or None,
                config=config,
                # Keys that are given as settings would be joined by the host's AWS_SESSION_TOKEN.
                credential_provider=(lambda: credential | {"expires_at": None}) if credential else None,
                client_options=client_options(config.get("endpoint"), timeout=bucket.timeout_seconds),
                # The node's `retry` decides, and journals each attempt.
                retry_config={"max_retries": 0},
            )

    async def put(self, key: str, data: bytes) -> None:
        with self._errors():
            await self._store.put_async(key, data, use_multipart=False)

    async def get(self, key: str, limit: int) -> bytes | None:
        with self._errors(absent_is_fine=True):
            data = bytearray()
            async for chunk in (await self._store.get_async(key)).stream(1024 * 1024):
                data += chunk
                if len(data) > limit:
                    break
            return bytes(data)
        return None

    async def size(self, key: str) -> int | None:
        with self._errors(absent_is_fine=True):
            return (await self._store.head_async(key))["size"]
        return None

    async def page(self, folder: str, after: str, limit: int) -> list[tuple[str, int]]:
        with self._errors():
            async for chunk in self._store.list(folder, offset=after or None, chunk_size=limit):
                return [(item["path"], item["size"]) for item in chunk[:limit]]
        return []

    async def delete(self, key: str) -> None:
        with self._errors(absent_is_fine=True):
            await self._store.delete_async(key)

    @contextmanager
    def _errors(self, *, absent_is_fine: bool = False) -> Iterator[None]:
        """Every operation can be repeated without harm, so none is uncertain."""
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            if absent_is_fine and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                return
            detail = excerpt(str(error).partition("\n\nDebug source")[0], self._secrets)
            if isinstance(error, exceptions.GenericError) and not _REFUSAL.search(detail):
                raise Transient(f"{self._what} failed: {detail}") from None
            raise Rejected(
                f"{self._what} refused ({detail}): check its name and keys in the cell's config"
            ) from None


def _config(what: str, declared: dict[str, str], *, own_keys: bool) -> Any:
    """obstore takes whatever is not set here from the AWS_* variables, which may be for another server."""
    config: dict[str, str | bool] = {**declared, "disable_bulk_delete": True}
    if own_keys:
        region = declared.get("region") or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
        config["region"] = region = region or "us-east-1"
        config.setdefault("endpoint", f"https://s3.{region}.amazonaws.com")
        config |= {"skip_signature": False, "request_payer": False}
        if os.getenv("AWS_SERVER_SIDE_ENCRYPTION") == "sse-c":
            raise Rejected(
                f"{what} has keys of its own, but would be sent the host's encryption key: "
                "declare it on a cell without AWS_SERVER_SIDE_ENCRYPTION=sse-c"
            )
    if "endpoint" in config:
        config["aws_endpoint_url_s3"] = config["endpoint"]  # Its variable would win over `endpoint`.
        config |= {"virtual_hosted_style_request": False, "s3_express": False}
    return config
