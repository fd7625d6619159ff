"""The pages at which a person signs in, through a provider or with an admin's link, and out again."""

import base64
import hmac
import logging
import re
import secrets
from collections.abc import Mapping
from urllib.parse import urlencode

import msgspec
from aiohttp import web
from markupsafe import Markup
from msgspec import Struct

from cellmesh.cell.api import pages
from cellmesh.cell.api.oidc import Attempt, ProviderError, RelyingParty
from cellmesh.cell.api.sessions import Sessions
from cellmesh.cell.api.settings import SignIn
from cellmesh.cell.client.errors import Forbidden, Invalid, NotFound, Unproven
from cellmesh.cell.service.identity import credentials
from cellmesh.cell.service.identity.credentials import Held, Kind
from cellmesh.cell.service.identity.presence import LINK_PATH
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage

PATH = "/signin"
CALLBACK_PATH = "/signin/callback"
SIGN_OUT_PATH = "/signout"
HOME = "/"
"""Where a person goes who came from nowhere in particular."""
FLOW = "flow"
FLOW_SECONDS = 900
MAX_NEXT = 4096
_OUR_PATH = re.compile(r"/(?!/)[!-\[\]-~]*")
"""Browsers drop white space and read a backslash as a slash, so neither may appear."""

log = logging.getLogger("cellmesh")


class _Flow(Struct, frozen=True, array_like=True):
    """Travels in `state`, signed with a cookie of the browser. So a stranger's visit writes nothing."""

    tenant: str
    next: str
    expires: int
    salt: bytes


class SignInPages:
    def __init__(
        self, storage: Storage, sessions: Sessions, settings: SignIn, declared: Mapping[str, str]
    ) -> None:
        self._storage, self._sessions, self._seconds = storage, sessions, settings.session_seconds
        self._parties = {tenant: RelyingParty(each, declared) for tenant, each in settings.providers.items()}

    async def start(self, request: web.Request) -> web.Response:
        target, tenant = _next(request.query), request.query.get("tenant")
        visitor = await self._sessions.visitor(request)
        if visitor is not None and tenant in (None, visitor.tenant):
            return pages.redirect(target)
        if tenant is None and len(self._parties) == 1:
            [tenant] = self._parties
        if tenant is None or tenant not in self._parties:
            return self._choices(target, list(self._parties) if tenant is None else [])
        key = self._sessions.cookie(request, FLOW) or secrets.token_hex(32)
        flow = _Flow(tenant, target, clock.now() + 1000 * FLOW_SECONDS, secrets.token_bytes(16))
        text = base64.urlsafe_b64encode(msgspec.msgpack.encode(flow)).rstrip(b"=").decode()
        try:
            response = pages.redirect(await self._parties[tenant].address(self._attempt(request, key, text)))
        except ProviderError as error:
            return _failed(error)
        self._sessions.set_cookie(request, response, FLOW, key, FLOW_SECONDS)
        return response

    async def callback(self, request: web.Request) -> web.Response:
        flow, attempt = self._returned(request)
        if not (code := request.query.get("code")):
            cause = ascii(request.query.get("error", "no code")[:100])
            raise Forbidden(f"the provider did not sign you in ({cause}): start again")
        try:
            name = await self._parties[flow.tenant].name(attempt, code, request.query.get("iss"))
        except ProviderError as error:
            return _failed(error)
        try:
            secret = await credentials.issue(self._storage, Kind.SESSION, flow.tenant, name, self._seconds)
        except Unproven:
            raise Forbidden(
                f"your provider calls you {name[:255]!r}, who is unknown or blocked here: ask an admin"
            ) from None
        response = pages.redirect(flow.next)
        await self._sessions.begin(request, response, secret)
        return response

    async def show_link(self, request: web.Request) -> web.Response:
        """Changes nothing, since mail and chat programs open links too."""
        code = request.query.get("code", "")
        try:
            held = await self._link(code)
        except NotFound:
            if (visitor := await self._sessions.visitor(request)) is None:
                raise
            body = Markup("<p>This link is used or has expired, but this browser needs none.</p>")
            return pages.page("You are signed in already", body + pages.TO_APPROVALS, visitor)
        button = Markup('<button class="main">Sign in</button>')
        body = Markup("<p>This link signs you in as <strong><bdi>{}</bdi></strong>. It works once.</p>{}")
        form = pages.form(LINK_PATH, {"code": code, "next": _next(request.query)}, button)
        return pages.page("Sign in", body.format(held.person.name, form))

    async def use_link(self, request: web.Request) -> web.Response:
        self._sessions.check_origin(request)
        form = await pages.submitted(request)
        target = _next(form)
        held = await self._link(form.get("code", "").strip().rpartition("code=")[2])
        if (secret := await credentials.exchange(self._storage, held, Kind.SESSION, self._seconds)) is None:
            raise _spent()
        response = pages.redirect(target)
        await self._sessions.begin(request, response, secret)
        return response

    async def show_sign_out(self, request: web.Request) -> web.Response:
        if (visitor := await self._sessions.visitor(request)) is None:
            body = Markup('<p>This browser has no session at the mesh.</p><p><a href="{}">Sign in</a></p>')
            return pages.page("You are signed out", body.format(PATH))
        form = pages.form(
            SIGN_OUT_PATH, {"csrf": visitor.csrf}, Markup('<button class="main">Sign out</button>')
        )
        body = Markup(
            "<p>This ends your session in this browser. Programs that act for you go on until you "
            '<a href="{}">withdraw them</a>.</p>{}'
        )
        return pages.page("Sign out", body.format(pages.ACCOUNT_PATH, form), visitor)

    async def sign_out(self, request: web.Request) -> web.Response:
        response = pages.redirect(SIGN_OUT_PATH)
        if (visitor := await self._sessions.visitor(request)) is not None:
            self._sessions.confirm(request, visitor, (await pages.submitted(request)).get("csrf", ""))
            await self._sessions.end(request, response)
            response.headers["Clear-Site-Data"] = '"storage"'  # The console keeps unsent answers there.
        return response

    def _choices(self, target: str, tenants: list[str]) -> web.Response:
        choice = Markup('<li><a href="{}">Sign in to <bdi>{}</bdi></a></li>')
        choices = Markup().join(choice.format(address(target, tenant), tenant) for tenant in tenants)
        controls = Markup(
            '<label for="code">Sign-in link</label><input id="code" name="code" required autocomplete="off">'
            '<button class="main">Sign in</button>'
        )
        body = Markup("{}<p>{} an admin for a one-time link, then open it or paste it here.</p>{}").format(
            Markup('<ul class="rows">{}</ul>').format(choices) if tenants else "",
            "If yours is not listed, ask" if tenants else "Ask",
            pages.form(LINK_PATH, {"next": target}, controls),
        )
        return pages.page("Sign in", body)

    def _attempt(self, request: web.Request, key: str, flow: str) -> Attempt:
        def derived(what: str) -> str:
            return hmac.digest(key.encode(errors="replace"), f"{what} {flow}".encode(), "sha256").hex()

        back = self._sessions.origin(request) + CALLBACK_PATH
        return Attempt(back, f"{flow}.{derived('state')}", derived("nonce"), derived("verifier"))

    def _returned(self, request: web.Request) -> tuple[_Flow, Attempt]:
        stale = Invalid("this sign-in was not begun in this browser, or too long ago: start again")
        key, state = self._sessions.cookie(request, FLOW), request.query.get("state", "")
        text = state.partition(".")[0]
        if not (key and state.isascii()):
            raise stale
        attempt = self._attempt(request, key, text)
        if not hmac.compare_digest(attempt.state, state):
            raise stale
        try:
            flow = msgspec.msgpack.decode(base64.urlsafe_b64decode(text + "=="), type=_Flow)
        except ValueError:
            raise stale from None
        if flow.expires <= clock.now() or flow.tenant not in self._parties:
            raise stale
        _next({"next": flow.next})
        return flow, attempt

    async def _link(self, code: str) -> Held:
        try:
            held = await credentials.find(self._storage, code, Kind.LINK)
        except Unproven:
            raise Unproven("your account is blocked or has been removed: ask an admin") from None
        if held is None:
            raise _spent()
        if held.record.tenant in self._parties:
            raise Forbidden(
                f"people of this tenant sign in through their provider, not by link: go to {PATH}"
            )
        return held


def address(target: str, tenant: str | None = None) -> str:
    """Of the page that signs a person in and then sends them to `target`."""
    return f"{PATH}?{urlencode({'next': target} | ({} if tenant is None else {'tenant': tenant}))}"


def _next(given: Mapping[str, str]) -> str:
    target = given.get("next") or HOME
    if len(target) > MAX_NEXT or not _OUR_PATH.fullmatch(target):
        raise Invalid(f"`next` must be a path on this mesh, of up to {MAX_NEXT} characters", "next")
    return target


def _spent() -> NotFound:
    return NotFound("this sign-in link is used, expired or cut short: ask an admin for a new one")


def _failed(error: ProviderError) -> web.Response:
    log.warning("a sign-in failed: %s", error)
    return pages.refusal(502, f"the sign-in failed: {error}. Try again, or tell an admin")
