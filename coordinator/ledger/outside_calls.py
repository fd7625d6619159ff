"""Asking a timestamp authority (RFC 3161) or a witness (C2SP tlog-witness) about a checkpoint."""

import base64
import re

import aiohttp
from yarl import URL

from cellmesh.coordinator.ledger.tiles import Tree
from cellmesh.executors.effects.proxies import BadProxy, proxy_for
from cellmesh.journal.cosignatures import WitnessKey
from cellmesh.journal.encoding import Malformed
from cellmesh.journal.timestamps import MAX_TIMESTAMP_SIZE, Query

CALL_SECONDS = 10.0
MAX_COSIGNATURES_SIZE = 128 * 1024

_UNKNOWN = "give it the key from `cellmesh checkpoint --verifier-key`"
_FORKED = "it has cosigned a ledger that this one does not continue: the store was rolled back or rewritten"
_REFUSALS = {
    403: f"it does not accept the ledger's key: {_UNKNOWN}",
    404: f"it does not know this ledger, or its address is wrong: {_UNKNOWN}",
    409: _FORKED,
    422: _FORKED,
}


class Refused(Exception):
    """No statement was given. The message never holds the address, which may have a password."""


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CALL_SECONDS))


async def timestamp(http: aiohttp.ClientSession, url: str, tree: Tree) -> bytes:
    query = Query(tree.checkpoint.text.encode())
    status, answer = await _post(
        http, URL(url), query.data, "application/timestamp-query", MAX_TIMESTAMP_SIZE
    )
    if status != 200:
        raise Refused(f"it answers with the status {status}")
    try:
        return query.accepted(answer)
    except Malformed as error:
        raise Refused(str(error)) from None


async def cosignature(http: aiohttp.ClientSession, url: str, key: WitnessKey, tree: Tree, old: int) -> bytes:
    """`old` is the size that the witness is thought to have. It says if it has another."""
    address = URL(url.rstrip("/").removesuffix("/add-checkpoint") + "/add-checkpoint")

    async def offer(old: int) -> tuple[int, bytes]:
        proof = [base64.b64encode(each).decode() for each in await tree.consistency(old)]
        body = "\n".join([f"old {old}", *proof, "", tree.latest.note]).encode()
        return await _post(http, address, body, "text/plain; charset=utf-8", MAX_COSIGNATURES_SIZE)

    size = tree.checkpoint.size
    status, answer = await offer(min(old, size))
    if status == 409 and re.fullmatch(rb"[0-9]{1,19}\n?", answer):
        if (theirs := int(answer)) > size:
            raise Refused(
                f"it has cosigned {theirs:,} leaves, and the ledger has {size:,}: it was rolled back"
            )
        status, answer = await offer(theirs)
    if status != 200:
        raise Refused(_REFUSALS.get(status, f"it answers with the status {status}"))
    try:
        if (found := key.find(answer.decode(errors="replace"))) is None:
            raise Refused("it answers with another key than the one in the config")
        key.time_of(found, tree.checkpoint.text)
    except Malformed as error:
        raise Refused(f"its answer cannot be used: {error}") from None
    return found


async def _post(
    http: aiohttp.ClientSession, url: URL, body: bytes, kind: str, limit: int
) -> tuple[int, bytes]:
    answer = bytearray()
    try:
        async with http.post(
            url, data=body, headers={"Content-Type": kind}, proxy=proxy_for(str(url)), allow_redirects=False
        ) as response:
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > limit:
                    raise Refused(f"it answers with status {response.status} and over {limit:,} bytes")
            return response.status, bytes(answer)
    except TimeoutError:
        raise Refused(f"it does not answer within {CALL_SECONDS:g} s") from None
    except BadProxy as error:
        raise Refused(str(error)) from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Refused(f"it cannot be reached ({type(error).__name__})") from None
