"""Taking requests to a cell over HTTP."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from types import NoneType
from typing import Any, cast

import aiohttp
import msgspec
from yarl import URL

from cellmesh.cell.client import operations as ops
from cellmesh.cell.client import requests as q
from cellmesh.cell.client.documents import Document, Documents, from_sources
from cellmesh.cell.client.errors import PROBLEM_TYPE, ClientError, Invalid, NotFound, Problem, Unauthenticated
from cellmesh.cell.client.operations import A, Media, Request, Stream
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.replies import Received
from cellmesh.cell.client.views import Event
from cellmesh.dsl.model import Workflow, case_text
from cellmesh.dsl.values import MAX_BYTES, MAX_COMPUTED_BYTES, Json
from cellmesh.executors.effects.proxies import BadProxy, proxy_for
from cellmesh.journal.store.contract import StoreError, Unavailable
from cellmesh.journal.store.options import is_loopback

PAUSES = (0.1, 0.4, 1.5)
"""Between the tries of a request that is safe to repeat."""
MAX_LINE_BYTES = MAX_COMPUTED_BYTES + MAX_BYTES
MAX_SMALL_BYTES = 1024 * 1024
"""Of a token or an error."""


class _Token(msgspec.Struct):
    access_token: str
    expires_in: float


def checked_url(url: str, *, allow_http: bool = False) -> URL:
    """Secrets travel in clear only to loopback, unless the user says so."""
    try:
        address = URL(url)
    except ValueError:
        address = URL()
    if address.scheme not in ("http", "https") or not address.host or address.user or address.query_string:
        raise Invalid("url must be like https://HOST:PORT, with no password or query", "url")
    if address.scheme == "http" and not (is_loopback(address.host) or allow_http):
        raise Invalid(
            f"{address} would carry the secret in clear: "
            "use https, or `allow_http` (CELLMESH_ALLOW_HTTP=1 for commands)",
            "url",
        )
    return address


class HttpTransport:
    """Also the `Published` of its documents. It follows no redirect."""

    def __init__(
        self, url: URL, client_id: str, client_secret: str, *, tls: ssl.SSLContext | None, timeout: float
    ) -> None:
        self._url, self._timeout = str(url).rstrip("/"), timeout
        self._grant = {
            "grant_type": "client_credentials",
            "client_id": client_id,
            "client_secret": client_secret,
        }
        self._token, self._renew_at = "", 0.0
        self._signing_in = asyncio.Lock()
        self._documents = Documents(self)
        # Waits hold their connections, so a bound on those would let them starve the calls that end them.
        connector = aiohttp.TCPConnector(ssl=tls or True, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, request: Request[A], proof: Proof | None) -> A:
        operation = request.operation
        if operation.streams:
            return cast(A, (self._chunks if operation.media is Media.BYTES else self._stream)(request, proof))
        repeatable = operation.method == "GET" or (isinstance(request, q.Start) and request.key is not None)
        for pause in PAUSES if repeatable else ():
            try:
                return await self._call(request, proof)
            except Unavailable:
                await asyncio.sleep(pause)
        return await self._call(request, proof)

    async def _chunks(self, request: Request[Any], proof: Proof | None) -> Stream[bytes]:
        pauses, begun = iter(PAUSES), False
        while True:
            try:
                async with self._request(request, proof) as response:
                    async for chunk in response.content.iter_any():
                        begun = True
                        yield chunk
                return
            except Unavailable:
                if begun:
                    raise Unavailable(f"{self._url} broke off its answer: its log may say why") from None
                if (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)

    async def _stream(self, request: Request[Any], proof: Proof | None) -> Stream[Any]:
        """A stream of events that is cut goes on from the last one."""
        operation, pauses, received = request.operation, iter(PAUSES), Received()
        while True:
            try:
                async with self._request(request, proof) as response:
                    async for line in _lines(response):
                        pauses = iter(PAUSES)
                        if operation.media is Media.LINES or line.startswith(b"data:"):
                            value = msgspec.json.decode(line.removeprefix(b"data:"), type=operation.answer)
                            if isinstance(value, Event) and value.entry is not None:
                                request = msgspec.structs.replace(request, after=value.entry.seq)
                            elif isinstance(value, Event) and value.piece is not None:
                                if (piece := received.new(value.piece)) is None:
                                    continue
                                value = Event(piece=piece)
                            yield value
                return
            except Unavailable:
                if operation.media is not Media.EVENTS or (pause := next(pauses, None)) is None:
                    raise
                await asyncio.sleep(pause)

    async def read(self, document: Document) -> Workflow:
        return await self._documents.read(document)

    async def workflow(self, name: str) -> Workflow | None:
        with suppress(NotFound, Invalid):
            return await from_sources(await self.call(q.GetSources(name=name), None))
        return None

    async def contract(self, name: str) -> Json:
        with suppress(NotFound, Invalid):
            return await self.call(q.GetContract(name=name), None)
        return None

    async def _call(self, request: Request[A], proof: Proof | None) -> A:
        async with self._request(request, proof) as response:
            operation, data = request.operation, await response.read()
            if operation.media is Media.BYTES or operation.answer is NoneType:
                return cast(A, data or None)
            return cast(A, msgspec.json.decode(data, type=operation.answer))

    @asynccontextmanager
    async def _request(
        self, request: Request[A], proof: Proof | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        operation, fields = request.operation, msgspec.to_builtins(request)
        url = self._url + operation.path.format_map({name: fields.pop(name) for name in operation.in_path})
        body = msgspec.json.encode(fields) if operation.has_body else None
        query = {} if operation.has_body else dict(_query(fields))
        headers = self._headers(request, proof)
        if body is not None:
            headers["Content-Type"] = Media.JSON.value
        silence = self._timeout + (q.MAX_WAIT_SECONDS if operation.lingers else 0)
        try:
            for last in (False, True):
                token = await self._bearer()
                async with self._session.request(
                    operation.method,
                    url,
                    params=query,
                    data=body and aiohttp.BytesIOPayload(BytesIO(body)),
                    headers={**headers, "Authorization": f"Bearer {token}"},
                    timeout=aiohttp.ClientTimeout(connect=self._timeout, sock_read=silence),
                    allow_redirects=False,
                    proxy=proxy_for(self._url, https_only=True),
                ) as response:
                    if response.status < 300:
                        if proof and (left := response.headers.get(ops.EXPIRES_HEADER, "")).isdecimal():
                            proof.expires_in = int(left)
                        yield response
                        return
                    if response.status != 401 or last:
                        raise await self._refusal(response)
                    if token == self._token:
                        self._renew_at = 0.0
        except aiohttp.ClientSSLError as error:
            raise StoreError(f"{self._url} is not trusted: {error}. Name the file of its authority") from None
        except aiohttp.ClientHttpProxyError as error:  # Its own text may hold the proxy's password.
            raise Unavailable(f"{self._url} cannot be reached: the proxy answers {error.status}") from None
        except BadProxy as error:
            raise Unavailable(f"{self._url} cannot be reached: {error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"{self._url} does not answer: {str(error) or 'timed out'}") from None
        except msgspec.DecodeError as error:
            raise StoreError(f"{self._url} does not answer as a cell does: {error}") from None

    def _headers(self, request: Request[Any], proof: Proof | None) -> dict[str, str]:
        return {} if proof is None else {ops.PERSON_HEADER: proof.header()}

    async def _bearer(self) -> str:
        async with self._signing_in:
            if time.monotonic() >= self._renew_at:
                async with self._session.post(
                    self._url + ops.TOKEN_PATH,
                    data=self._grant,
                    timeout=aiohttp.ClientTimeout(total=self._timeout),
                    allow_redirects=False,
                    proxy=proxy_for(self._url, https_only=True),
                ) as response:
                    if response.status == 401:
                        raise Unauthenticated(
                            f"{self._url} has no caller {self._grant['client_id']!r} with this secret: "
                            "ask an admin for new credentials"
                        )
                    if response.status != 200:
                        raise await self._refusal(response)
                    token = msgspec.json.decode(await _small(response), type=_Token)
                self._token, self._renew_at = token.access_token, time.monotonic() + 0.9 * token.expires_in
            return self._token

    async def _refusal(self, response: aiohttp.ClientResponse) -> Exception:
        try:
            problem = msgspec.json.decode(await _small(response), type=Problem)
        except ValueError:
            problem = Problem(
                "", "", response.status, f"{self._url} answers {response.status}: is it a cell?"
            )
        if known := ClientError.by_code.get(problem.type.removeprefix(PROBLEM_TYPE)):
            return known(problem.detail, problem.field, problem.misfits)
        return (Unavailable if response.status in (502, 503, 504) else StoreError)(problem.detail)


def _query(fields: dict[str, Json]) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from ((f"{name}[{key}]", case_text(each)) for key, each in value.items())
        else:
            yield name, _text(value)


def _text(value: Json) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


async def _small(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_SMALL_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    while line := await response.content.readline(max_line_length=MAX_LINE_BYTES):
        yield line
