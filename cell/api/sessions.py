"""A browser's session: its cookie, and what keeps other sites from using it."""

import hmac

from aiohttp import web

from cellmesh.cell.api.settings import SignIn
from cellmesh.cell.client.errors import Forbidden, Unauthenticated, Unproven
from cellmesh.cell.service.identity import credentials, directory
from cellmesh.cell.service.identity.credentials import Held, Kind
from cellmesh.cell.service.identity.directory import Visitor
from cellmesh.coordinator.runs import keys
from cellmesh.coordinator.runs.storage import Storage

CSRF_HEADER = "Cellmesh-CSRF"
SESSION = "session"


class Sessions:
    def __init__(self, storage: Storage, settings: SignIn) -> None:
        self._storage, self._settings = storage, settings
        self._mesh = keys.tag(storage.trust.mesh)[:8]

    def origin(self, request: web.Request) -> str:
        """Of this mesh, as the browser knows it."""
        return (self._settings.url or f"{request.scheme}://{request.host}").rstrip("/")

    def cookie(self, request: web.Request, what: str) -> str:
        return request.cookies.get(self._name(request, what), "")

    def set_cookie(
        self, request: web.Request, response: web.Response, what: str, value: str, seconds: int
    ) -> None:
        """Lax, since a person comes here by a link from a caller or from their provider."""
        name, secure = self._name(request, what), self._secure(request)
        response.set_cookie(name, value, max_age=seconds, httponly=True, samesite="Lax", secure=secure)

    async def visitor(self, request: web.Request) -> Visitor | None:
        """Who is signed in. Whatever changes anything must also `confirm`."""
        if (held := await self._held(request)) is None:
            return None
        csrf = hmac.digest(self.cookie(request, SESSION).encode(), b"csrf", "sha256").hex()
        return directory.visitor(held.record.tenant, held.person, csrf)

    async def caller(self, request: web.Request) -> Visitor:
        """For a call of the API that has a cookie and no token."""
        if (visitor := await self.visitor(request)) is None:
            raise Unauthenticated("the session has ended: sign in again at /signin")
        if request.method == "GET":
            _check_site(request)
        if request.method != "GET" or request.headers.get(CSRF_HEADER):
            self.confirm(request, visitor, request.headers.get(CSRF_HEADER, ""))
        return visitor

    def confirm(self, request: web.Request, visitor: Visitor, token: str) -> None:
        self.check_origin(request)
        if not token:
            raise Forbidden(
                f"the request lacks this session's token: send `csrf` from /v1/me as {CSRF_HEADER}"
            )
        if not hmac.compare_digest(token.encode(errors="replace"), visitor.csrf.encode()):
            raise Forbidden("that page is from an earlier sign-in, so nothing was done: reload it", "csrf")

    def check_origin(self, request: web.Request) -> None:
        """Browsers say where a request comes from in one of two ways. Other clients need not."""
        _check_site(request)
        ours = self.origin(request).partition("://")[2]
        stated = request.headers.get("Origin")
        if "Sec-Fetch-Site" not in request.headers and stated and stated.partition("://")[2] != ours:
            raise _foreign()

    async def begin(self, request: web.Request, response: web.Response, secret: str) -> None:
        """In place of the session that this browser had."""
        await self.end(request, response)
        self.set_cookie(request, response, SESSION, secret, self._settings.session_seconds)

    async def end(self, request: web.Request, response: web.Response) -> None:
        if (held := await self._held(request)) is not None:
            await credentials.end(self._storage.store, held)
        self.set_cookie(request, response, SESSION, "", 0)

    async def _held(self, request: web.Request) -> Held | None:
        try:
            return await credentials.find(self._storage, self.cookie(request, SESSION), Kind.SESSION)
        except Unproven:
            return None

    def _secure(self, request: web.Request) -> bool:
        return self.origin(request).startswith("https:")

    def _name(self, request: web.Request, what: str) -> str:
        """Ports share cookies, so the name tells meshes apart. The prefix shuts out sibling hosts."""
        return f"{'__Host-' if self._secure(request) else ''}cellmesh_{self._mesh}_{what}"


def _check_site(request: web.Request) -> None:
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise _foreign()


def _foreign() -> Forbidden:
    return Forbidden("the request comes from another site's page: use this mesh's own pages")
