"""A client of a mesh whose cells run elsewhere."""

import os
import ssl
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from cellmesh.blocking import BlockingClient, Session
from cellmesh.cell.client.client import Client
from cellmesh.cell.client.errors import Invalid
from cellmesh.cell.client.http import HttpTransport, checked_url


def connect(
    url: str,
    *,
    client_id: str | None = None,
    client_secret: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    allow_http: bool = False,
    timeout: float = 30.0,
) -> Session[Client, BlockingClient]:
    """Give a client of the cell at `url`, for as long as the `with` or `async with` block lasts.

    `client_id`, `client_secret` and `ca_file` (the authority of the cell's certificate) default to
    CELLMESH_CLIENT_ID, CELLMESH_CLIENT_SECRET and CELLMESH_CA_FILE. `timeout` is the seconds that a cell may
    be silent. Raises `Invalid` without credentials, or for plain HTTP beyond loopback unless `allow_http`.
    """
    address = checked_url(url, allow_http=allow_http)
    name = client_id or os.environ.get("CELLMESH_CLIENT_ID", "").strip()
    secret = client_secret or os.environ.get("CELLMESH_CLIENT_SECRET", "").strip()
    if not (name and secret):
        raise Invalid(
            f"{address} needs a caller's credentials: set CELLMESH_CLIENT_ID and CELLMESH_CLIENT_SECRET, "
            "which `cellmesh admin callers add` prints",
            "client_secret" if name else "client_id",
        )
    authority = ca_file or os.environ.get("CELLMESH_CA_FILE")
    try:
        tls = ssl.create_default_context(cafile=authority) if authority else None
    except OSError as error:
        raise Invalid(f"cannot use {authority} as certificates: {error.strerror}", "ca_file") from None

    @asynccontextmanager
    async def opening() -> AsyncIterator[Client]:
        async with aclosing(HttpTransport(address, name, secret, tls=tls, timeout=timeout)) as transport:
            yield Client(transport)

    return Session(opening(), BlockingClient)
