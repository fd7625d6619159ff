"""Blobs in an S3 bucket."""

import asyncio
import os
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from datetime import timedelta
from itertools import starmap
from typing import TYPE_CHECKING

from obstore.exceptions import (
    AlreadyExistsError,
    BaseError,
    PermissionDeniedError,
    PreconditionError,
    UnauthenticatedError,
)
from obstore.store import S3Store

from cellmesh.journal.store.blobs import checked_name
from cellmesh.journal.store.contract import Full, StoreError, Unavailable

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import ClientConfig

CONNECT_SECONDS = 3
REQUEST_SECONDS = 60
CALL_SECONDS = 600
DELETES_AT_ONCE = 32
PAGE = 1000
ONE_PUT_BYTES = 32 * 1024 * 1024
"""Larger blobs go in parts, which a crash leaves behind in the bucket."""
ADDRESS = re.compile(r"s3://(?P<bucket>[\w.-]+)(/(?P<prefix>[\w./=+-]*))?", re.ASCII)
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
LOOPBACK = re.compile(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)", re.IGNORECASE)
ERROR_CODE = re.compile(r"<Code>(\w+)</Code>")
FULL_CODES = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")


def client_options(endpoint: str | None, *, timeout: float) -> "ClientConfig":
    """For a declared endpoint, or with None for the one that the AWS_* variables name."""
    # obstore leaves this variable unread once any client option is given.
    allowed = os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "yes", "on")
    options: ClientConfig = {
        "allow_http": endpoint.startswith("http://") if endpoint else allowed,
        "timeout": timedelta(seconds=timeout),
    }
    if LOOPBACK.match(endpoint or next(filter(None, map(os.getenv, ENDPOINT_VARIABLES)), "")):
        # Only a proxy of our own, from which every host is excepted, turns the proxy variables off.
        options |= {"proxy_url": "http://localhost", "proxy_excludes": "*,0.0.0.0/0,::/0"}
    return options


class S3Blobs:
    def __init__(self, address: str) -> None:
        match = ADDRESS.fullmatch(address)
        if not match:
            raise StoreError("an S3 address looks like s3://BUCKET/PREFIX; keys go in the AWS_* variables")
        self.address, self._name = address.rstrip("/"), f"the blob store {address}"
        self._is_unordered = match["bucket"].endswith("--x-s3")
        """Amazon lists a directory bucket in no order."""
        self._has_conditions = True
        try:
            self._bucket = S3Store(
                match["bucket"],
                prefix=(match["prefix"] or "").strip("/") or None,
                # Not every provider has the call that deletes many objects.
                disable_bulk_delete=True,
                client_options=client_options(None, timeout=REQUEST_SECONDS)
                | {"connect_timeout": timedelta(seconds=CONNECT_SECONDS)},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=CONNECT_SECONDS)},
            )
        except (BaseError, ValueError) as error:
            raise self._explained(error) from None

    async def inode(self, folder: str) -> None:
        return None

    async def put(self, name: str, data: bytes) -> None:
        async with self._request():
            await self._bucket.put_async(checked_name(name), data, use_multipart=len(data) > ONE_PUT_BYTES)

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """On a server without conditional writes, a rival can come between the comparison and the write."""
        mode: PutMode = "create"
        if old is not None or not self._has_conditions:
            found = None
            async with self._request():
                answer = await self._bucket.get_async(checked_name(name))
                mode = {"e_tag": answer.meta["e_tag"]}
                found = bytes(await answer.bytes_async())
            if found != old:
                return False
        if not self._has_conditions:
            await self.put(name, new)
            return True
        async with self._request():
            try:
                await self._bucket.put_async(checked_name(name), new, mode=mode)
                return True
            except (AlreadyExistsError, PreconditionError):
                return False
            except (BaseError, NotImplementedError) as error:
                if isinstance(error, BaseError) and "<Code>NotImplemented</Code>" not in str(error):
                    raise
                self._has_conditions = False
        return not self._has_conditions and await self.swap(name, old, new)

    async def get(self, name: str) -> bytes | None:
        async with self._request():
            return bytes(await (await self._bucket.get_async(checked_name(name))).bytes_async())
        return None

    async def delete(self, name: str) -> None:
        await self._delete(checked_name(name))

    async def delete_folder(self, folder: str) -> None:
        async with self._request():
            async for batch in self._bucket.list(checked_name(folder), chunk_size=PAGE):
                for start in range(0, len(batch), DELETES_AT_ONCE):
                    some = batch[start : start + DELETES_AT_ONCE]
                    await asyncio.gather(*(self._delete(blob["path"]) for blob in some))

    async def _delete(self, path: str) -> None:
        """Some providers report an absent key, which must not end the deletion of its folder."""
        async with self._request():
            await self._bucket.delete_async(path)

    async def occupied(self, folders: Collection[str]) -> set[str]:
        if self._is_unordered:
            return set(folders)
        siblings: defaultdict[str, list[str]] = defaultdict(list)
        for prefix in sorted(f"{checked_name(folder)}/" for folder in folders):
            siblings[prefix[:-1].rpartition("/")[0]].append(prefix)
        return set[str]().union(*await asyncio.gather(*starmap(self._occupied, siblings.items())))

    async def _occupied(self, parent: str, prefixes: list[str]) -> set[str]:
        """One page of a listing settles all the prefixes that it passes. The rest go on in two halves."""
        paths: list[str] = []
        # From just before the first, since some providers skip a folder whose very name is the offset.
        before = prefixes[0][:-2] if len(prefixes[0]) > len(parent) + 3 else None
        async with self._request():
            listing = self._bucket.list(parent or None, offset=before, chunk_size=PAGE)
            paths = [blob["path"] for blob in await anext(listing, [])]
        passed = len(prefixes) if len(paths) < PAGE else max(bisect(prefixes, paths[-1]), 1)
        found = {
            prefix[:-1]
            for prefix in prefixes[:passed]
            if (paths[at].startswith(prefix) if (at := bisect(paths, prefix)) < len(paths) else at == PAGE)
        }
        middle = (passed + len(prefixes)) // 2
        halves = filter(None, (prefixes[passed:middle], prefixes[middle:]))
        return found.union(*await asyncio.gather(*(self._occupied(parent, half) for half in halves)))

    async def names(self, folder: str) -> AsyncIterator[str]:
        batches = self._bucket.list(checked_name(folder), chunk_size=PAGE)
        while True:
            batch = None
            async with self._request():
                batch = await anext(batches, None)
            if batch is None:
                return
            for blob in batch:
                yield blob["path"]

    @asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        """A missing key ends the block quietly. A missing bucket must not look like one."""
        try:
            async with asyncio.timeout(CALL_SECONDS):
                yield
        except TimeoutError:
            raise Unavailable(f"{self._name} did not finish a call in {CALL_SECONDS} s") from None
        except (BaseError, OSError) as error:
            if "<Code>NoSuchKey</Code>" not in str(error):
                raise self._explained(error) from None

    def _explained(self, error: Exception) -> StoreError:
        # Only the code of an S3 error is shown: its body may repeat the request, session token and all.
        found = ERROR_CODE.search(str(error))
        cause = found[1] if found else str(error).partition("\n")[0]
        if cause in FULL_CODES:
            return Full(f"{self._name} is full ({cause}); free some space or raise its quota")
        if cause == "NoSuchBucket":
            return StoreError(f"{self._name}: the bucket does not exist; create it")
        if isinstance(error, PermissionDeniedError | UnauthenticatedError):
            return StoreError(
                f"{self._name} refuses access ({cause}); check the AWS_* keys and the bucket's policy"
            )
        return Unavailable(
            f"{self._name} failed: {cause}; check AWS_ENDPOINT_URL, AWS_REGION and AWS_ALLOW_HTTP"
        )
