"""Carrying a message to a peer over HTTP."""

from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from cellmesh.cell.config import Config
from cellmesh.cell.peers.messages import HOLD_SECONDS, MAX_MESSAGE, PATH
from cellmesh.journal.store.options import is_loopback
from cellmesh.journal.store.renewable import Renewable, authority

if TYPE_CHECKING:
    from ssl import SSLContext

    import aiohttp

CONNECT_SECONDS = 2.0
SILENT_SECONDS = HOLD_SECONDS + 3.0
TRANSFER_SECONDS = 50.0
MAX_REASON = 300


class Undelivered(Exception):
    """No reply came. The message may have arrived all the same."""


class Direct:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._session: aiohttp.ClientSession | None = None

    async def carry(self, url: str, message: bytes) -> bytes:
        import aiohttp

        try:
            place = urlsplit(url)
            if not (
                place.scheme == "https"
                or self._config.encrypted_elsewhere
                or is_loopback(place.hostname or "")
            ):
                raise Undelivered("its address has no TLS, and this cell's config has no encrypted_elsewhere")
            tls = self._authority.latest() or True
            async with self._open().post(
                url + PATH, data=message, allow_redirects=False, ssl=tls
            ) as response:
                if response.content_length is None or response.content_length > MAX_MESSAGE:
                    raise Undelivered(
                        f"it answered HTTP {response.status} with no length, or too great a one"
                    )
                body = await response.read()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Undelivered(str(error) or type(error).__name__) from None
        if response.status != 200:
            reason = body[:MAX_REASON].decode(errors="replace")
            raise Undelivered(f"it answered HTTP {response.status}: {reason!r}")
        return body

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    @cached_property
    def _authority(self) -> Renewable["SSLContext | None"]:
        return authority(self._config.tls.ca)

    def _open(self) -> "aiohttp.ClientSession":
        import aiohttp

        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # Each link bounds its own.
                timeout=aiohttp.ClientTimeout(
                    total=TRANSFER_SECONDS, connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS
                ),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
        return self._session
