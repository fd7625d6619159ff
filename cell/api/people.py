"""The routes of the pages for people. They answer in HTML, errors too."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from aiohttp import web

from cellmesh.cell.api import consent, pages, signin
from cellmesh.cell.api.limits import Limiter
from cellmesh.cell.api.sessions import Sessions
from cellmesh.cell.api.settings import SignIn
from cellmesh.cell.client.errors import ClientError
from cellmesh.cell.service.identity.presence import LINK_PATH
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.store.contract import StoreError

log = logging.getLogger("cellmesh")


def mount(
    app: web.Application, storage: Storage, sessions: Sessions, settings: SignIn, secrets: Mapping[str, str]
) -> None:
    """Raises `SecretError`."""
    entry = signin.SignInPages(storage, sessions, settings, secrets)
    lending = consent.ConsentPages(storage, sessions, settings)
    visits = Limiter(settings.rate, "pages for this address")
    for method, path, handler in (
        ("GET", signin.PATH, entry.start),
        ("GET", signin.CALLBACK_PATH, entry.callback),
        ("GET", LINK_PATH, entry.show_link),
        ("POST", LINK_PATH, entry.use_link),
        ("GET", signin.SIGN_OUT_PATH, entry.show_sign_out),
        ("POST", signin.SIGN_OUT_PATH, entry.sign_out),
        ("GET", consent.PATH, lending.ask),
        ("POST", consent.PATH, lending.answer),
        ("GET", pages.ACCOUNT_PATH, lending.account),
        ("POST", consent.WITHDRAW_PATH, lending.withdraw),
    ):
        app.router.add_route(method, path, partial(_guarded, visits, handler))


async def _guarded(
    visits: Limiter, handler: Callable[[web.Request], Awaitable[web.Response]], request: web.Request
) -> web.Response:
    try:
        visits.take(request.remote or "")
        return await handler(request)
    except ClientError as error:
        return pages.refusal(error.status, str(error))
    except StoreError as error:
        log.warning("a page failed: %s", error)
        return pages.refusal(503, "the mesh cannot reach its store: try again in a moment")
