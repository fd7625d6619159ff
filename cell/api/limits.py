"""How much one party may ask of a cell."""

import asyncio
import time
from collections import OrderedDict

from aiohttp import web

from cellmesh.cell.client.errors import Invalid, Overloaded, TooLarge
from cellmesh.executors.effects.config import Rate

MAX_PARTIES = 10_000
"""Whose rates are remembered. The one that has been quiet for longest is forgotten first."""
BODY_SECONDS = 120


class Limiter:
    """A bucket of calls for each party, which fills at the rate."""

    def __init__(self, rate: Rate, what: str) -> None:
        self._rate, self._what = rate, what
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def take(self, party: str) -> None:
        rate, now = self._rate, time.monotonic()
        left, then = self._buckets.pop(party, (rate.calls, now))
        left = min(rate.calls, left + (now - then) * rate.calls / rate.seconds)
        self._buckets[party] = (left - 1 if left >= 1 else left), now
        if len(self._buckets) > MAX_PARTIES:
            self._buckets.popitem(last=False)
        if left < 1:
            raise Overloaded(f"more than {rate.calls} {self._what} in {rate.seconds:g} s: slow down")


async def read_body(request: web.Request, limit: int) -> bytes:
    too_large = TooLarge(f"the body is past the limit of {limit:,} bytes")
    if (request.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Invalid(f"the body did not arrive within {BODY_SECONDS} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise Invalid("the body is cut short, or not in the encoding that it states") from None
    return bytes(body)
