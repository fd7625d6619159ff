"""HTTP to other meshes."""

import asyncio
import ssl
from typing import Any, cast

import msgspec
from yarl import URL

from cellmesh.cell.client.errors import ClientError, Misplaced, Overloaded
from cellmesh.cell.client.http import HttpTransport
from cellmesh.cell.client.operations import A, Request
from cellmesh.cell.client.people import Proof
from cellmesh.cell.client.remotes import Remote
from cellmesh.cell.client.requests import Start
from cellmesh.coordinator.runs.remote_links import Refusal, Silent
from cellmesh.dsl.values import MAX_BYTES, MAX_COMPUTED_BYTES, double
from cellmesh.journal.store.contract import StoreError

MAX_ANSWER_BYTES = MAX_COMPUTED_BYTES + MAX_BYTES + 65_536
"""A run's output and its variables."""
MAX_CAUSE = 500
"""Characters of another mesh's error that are kept."""


class RemoteClient(HttpTransport):
    """One remote, with its own token. It calls once: whoever counts silences decides about another try."""

    def __init__(self, remote: Remote, secret: str, tls: ssl.SSLContext | None) -> None:
        super().__init__(URL(remote.url), remote.client_id, secret, tls=tls, timeout=remote.timeout)

    def _headers(self, request: Request[Any], proof: Proof | None) -> dict[str, str]:
        headers = super()._headers(request, proof)
        if isinstance(request, Start) and request.traceparent is not None:
            headers["traceparent"] = request.traceparent  # For the proxies on the way, which read no body.
        return headers

    async def call(self, request: Request[A], proof: Proof | None) -> A:
        """Raises `Refusal` or `Silent`."""
        try:
            async with asyncio.timeout(self._timeout), self._request(request, proof) as response:
                data = bytearray()
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_ANSWER_BYTES:
                        raise Silent(f"{self._url} answers with more than {MAX_ANSWER_BYTES:,} bytes")
                return cast(A, msgspec.json.Decoder(request.operation.answer, float_hook=double).decode(data))
        except TimeoutError:
            raise Silent(f"{self._url} does not answer within {self._timeout:g} s") from None
        except (ValueError, RecursionError):
            raise Silent(f"{self._url} does not answer as a cell does") from None
        except RuntimeError:
            if self._session.closed:
                raise Silent("the remote was changed during the call") from None
            raise
        except (StoreError, Overloaded, Misplaced) as error:
            raise Silent(str(error)[:MAX_CAUSE]) from None
        except ClientError as error:
            raise Refusal(str(error)[:MAX_CAUSE], error.field) from None
