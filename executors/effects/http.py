"""HTTP to an address from the config: no redirects, no cookies, a bounded answer, and errors by class."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from msgspec import Struct

from cellmesh.executors.effects.proxies import BadProxy, proxy_for
from cellmesh.executors.effects.secrets import mask
from cellmesh.executors.ports import Context, Rejected, Transient, Uncertain

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from yarl import URL

MAX_ANSWER_BYTES = 16 * 1024 * 1024
MAX_RETRY_AFTER_SECONDS = 86_400
MAX_EXCERPT = 500
CONNECT_SECONDS = 10
IDLE_SECONDS = 1.5
"""Below what common servers allow: a request on a connection that they just closed would be uncertain."""


class Answer(Struct, frozen=True):
    status: int
    is_json: bool
    body: bytes


class BadRequest(Rejected):
    """The other side found fault with what the request holds."""


class Http:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets = secrets
        self._session: ClientSession | None = None

    async def request(
        self,
        what: str,
        method: str,
        url: URL,
        *,
        headers: Mapping[str, str],
        body: bytes | None,
        seconds: float,
        harmless: bool = False,
    ) -> Answer:
        """A 2xx answer. A `harmless` request changes nothing, so its failure is never uncertain."""
        async with self.opened(
            what, method, url, headers=headers, body=body, seconds=seconds, harmless=harmless
        ) as response:
            data = await read(response)
        if len(data) > MAX_ANSWER_BYTES:
            raise too_large(what, Rejected if harmless else Uncertain)
        return Answer(response.status, response.content_type.endswith(("/json", "+json")), data)

    @asynccontextmanager
    async def opened(
        self,
        what: str,
        method: str,
        url: URL,
        *,
        headers: Mapping[str, str],
        body: bytes | None,
        seconds: float,
        harmless: bool,
    ) -> AsyncIterator[ClientResponse]:
        """As `request`, for a body that is read bit by bit. Errors in that get their class too."""
        import aiohttp

        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS)
            self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        error_type = Transient if harmless else Uncertain
        timeout = aiohttp.ClientTimeout(total=seconds, connect=CONNECT_SECONDS)
        if body is not None:
            headers = {"Content-Type": "application/json", **headers}
        try:
            async with self._session.request(
                method,
                url,
                headers=headers,
                data=body,
                timeout=timeout,
                allow_redirects=False,
                proxy=proxy_for(str(url)),
            ) as response:
                if response.status >= 300:
                    detail = self._excerpt((await read(response)).decode(errors="replace"))
                    raise status_error(what, response.status, response.headers, detail, error_type)
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Transient(f"{what} cannot be reached: {self._excerpt(str(error))}") from None
        except aiohttp.ClientHttpProxyError as error:
            raise Transient(f"{what} cannot be reached: the proxy answered {error.status}") from None
        except BadProxy as error:
            raise Rejected(f"{what} cannot be reached: {error}") from None
        except TimeoutError:
            raise error_type(f"{what} did not answer within its `timeout_seconds` ({seconds:g})") from None
        except ValueError as error:
            for name, value in headers.items():
                if len(value.splitlines()) > 1:
                    raise Rejected(
                        f"{what} has a line break in its header {name!r}: "
                        "if that uses a secret, its file must hold the value alone, on one line"
                    ) from None
            raise Rejected(f"{what} has a bad address or header: {self._excerpt(str(error))}") from None
        except aiohttp.ClientError as error:
            raise error_type(f"{what} broke off: {self._excerpt(str(error))}") from None

    def _excerpt(self, text: str) -> str:
        return excerpt(text, self._secrets)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


def trace_context(context: Context) -> dict[str, str]:
    """As HTTP headers, and as entries of MCP's `_meta`."""
    return {} if context.traceparent is None else {"traceparent": context.traceparent}


async def read(response: ClientResponse) -> bytes:
    """It stops once it is past `MAX_ANSWER_BYTES`."""
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > MAX_ANSWER_BYTES:
            break
    return bytes(data)


def excerpt(text: str, secrets: Mapping[str, str]) -> str:
    """Masks before it cuts, because half a secret could no longer be found."""
    return mask(text, secrets).strip()[:MAX_EXCERPT]


def too_large(what: str, kind: type[Exception]) -> Exception:
    return kind(f"{what} answered with more than {MAX_ANSWER_BYTES:,} bytes: ask it for less")


def status_error(
    what: str, status: int, headers: Mapping[str, str], detail: str, error_type: type[Exception]
) -> Exception:
    if status < 400:
        return Rejected(f"{what} answered {status}, a redirect: put the final address in the cell's config")
    message = f"{what} answered {status}{f': {detail}' if detail else ''}"
    if status in (429, 503):
        return Transient(message, retry_after=_retry_after(headers.get("Retry-After", "0")))
    if status in (400, 413, 422):
        return BadRequest(message)
    # Gateways also answer 408 when the server behind them is slow, so the request may have been served.
    return Rejected(message) if status < 500 and status != 408 else error_type(message)


def _retry_after(header: str) -> float:
    try:
        seconds = float(header)
    except ValueError:
        from email.utils import parsedate_to_datetime

        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0
