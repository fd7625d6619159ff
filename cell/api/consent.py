"""The pages at which a person lets a caller act for them, sees who does, and withdraws that."""

from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import urlencode, urlsplit

from aiohttp import web
from markupsafe import Markup

from cellmesh.cell.api import pages, signin
from cellmesh.cell.api.sessions import Sessions
from cellmesh.cell.api.settings import SignIn
from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import Forbidden, Invalid
from cellmesh.cell.client.views import Caller, Scope
from cellmesh.cell.service.identity import credentials, directory, proofs
from cellmesh.cell.service.identity.credentials import Credential, Kind
from cellmesh.cell.service.identity.directory import Visitor
from cellmesh.cell.service.identity.presence import CODE_SECONDS
from cellmesh.coordinator.core.origin import DEFAULT_TENANT
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.executors.details import Scheme

PATH = "/presence"
WITHDRAW_PATH = "/account/withdraw"
MAX_STATE = 1024
_POWERS = {
    Scope.READ: "read the runs that you started",
    Scope.DRIVE: "start runs, and approve or reject steps, in your name",
    Scope.ADMIN: "resolve incidents in your name",
}
_UNITS = ((86_400, "days"), (3_600, "hours"), (60, "minutes"))


class ConsentPages:
    def __init__(self, storage: Storage, sessions: Sessions, settings: SignIn) -> None:
        self._storage, self._sessions, self._key_seconds = storage, sessions, settings.presence_seconds

    async def ask(self, request: web.Request) -> web.Response:
        """Who is not signed in learns nothing about callers."""
        client, state = _asked(request.query)
        tenant = client.partition("@")[2] or DEFAULT_TENANT
        visitor = await self._sessions.visitor(request)
        if visitor is None or visitor.tenant != tenant:
            return pages.redirect(signin.address(request.rel_url.raw_path_qs, tenant))
        caller, back = await self._caller(visitor, request.query)
        if not caller.consent:
            return await self._send_back(visitor, caller, back, state, allowed=True)
        powers = [
            Markup("<li>{}</li>").format(text) for scope, text in _POWERS.items() if scope in caller.scopes
        ]
        buttons = Markup(
            '<button class="main" name="answer" value="allow">Allow</button>'
            '<button name="answer" value="deny">Deny</button>'
        )
        hidden = {"client_id": client, "state": state, "redirect_uri": back, "csrf": visitor.csrf}
        body = Markup(
            "<p>The program <strong>{caller}</strong> at <strong>{host}</strong> asks to act as "
            "<strong><bdi>{person}</bdi></strong>. It could:</p><ul>{powers}</ul>"
            "<p>Allow this only if you have just come from there.</p>{form}"
            "<small>This lasts for {life}, and for longer while the program keeps using it. "
            'You can withdraw it at any time on <a href="{account}">your account page</a>.</small>'
        ).format(
            caller=caller.name,
            host=urlsplit(back).netloc,
            person=visitor.person.name,
            powers=Markup().join(powers),
            form=pages.form(PATH, hidden, buttons),
            life=_duration(caller.presence_seconds or self._key_seconds),
            account=pages.ACCOUNT_PATH,
        )
        return pages.page(f"Let {caller.name} act for you?", body, visitor)

    async def answer(self, request: web.Request) -> web.Response:
        visitor, form = await self._submitted(request)
        _, state = _asked(form)
        caller, back = await self._caller(visitor, form)
        return await self._send_back(visitor, caller, back, state, allowed=form.get("answer") == "allow")

    async def _send_back(
        self, visitor: Visitor, caller: Caller, back: str, state: str, *, allowed: bool
    ) -> web.Response:
        result = {"error": "access_denied"}
        if allowed:
            code = await credentials.issue(
                self._storage.up_to(visitor.clearance),
                Kind.CODE,
                visitor.tenant,
                visitor.person.name,
                CODE_SECONDS,
                caller=caller.name,
                key_seconds=caller.presence_seconds or self._key_seconds,
            )
            result = {"code": code}
        address = back + ("&" if "?" in back else "?") + urlencode({"state": state, **result})
        return pages.onward(f"Returning to {caller.name}", address, visitor)

    async def account(self, request: web.Request) -> web.Response:
        if (visitor := await self._sessions.visitor(request)) is None:
            return pages.redirect(signin.address(pages.ACCOUNT_PATH))
        lent: dict[str, list[Credential]] = {}
        async for each in credentials.lent(self._storage, visitor.tenant, visitor.person.name):
            lent.setdefault(each.caller or "", []).append(each)
        rows = Markup().join(_row(visitor, caller, lent[caller]) for caller in sorted(lent))
        body = Markup(
            "<dl><dt>Name</dt><dd>{name}</dd><dt>Tenant</dt><dd>{tenant}</dd>"
            "<dt>Roles</dt><dd>{roles}</dd><dt>Scopes</dt><dd>{scopes}</dd></dl>"
            "<h2>Programs that act for you</h2>{rows}{out}"
        ).format(
            name=visitor.person.name,
            tenant=visitor.tenant,
            roles=", ".join(visitor.person.roles) or "none",
            scopes=", ".join(visitor.scopes) or "none: your own runs and approvals",
            rows=Markup('<ul class="rows">{}</ul>' if rows else "<p>No program has your consent.</p>").format(
                rows
            ),
            out=pages.form(signin.SIGN_OUT_PATH, {"csrf": visitor.csrf}, Markup("<button>Sign out</button>")),
        )
        return pages.page("Your account", pages.TO_APPROVALS + body, visitor)

    async def withdraw(self, request: web.Request) -> web.Response:
        visitor, form = await self._submitted(request)
        await credentials.withdraw(
            self._storage.store, visitor.tenant, visitor.person.name, form.get("caller", "")
        )
        return pages.redirect(pages.ACCOUNT_PATH)

    async def _submitted(self, request: web.Request) -> tuple[Visitor, dict[str, str]]:
        if (visitor := await self._sessions.visitor(request)) is None:
            raise Forbidden("your session has ended, and nothing was changed: sign in and try again")
        form = await pages.submitted(request)
        self._sessions.confirm(request, visitor, form.get("csrf", ""))
        return visitor, form

    async def _caller(self, visitor: Visitor, given: Mapping[str, str]) -> tuple[Caller, str]:
        """With the one address that the browser may be sent to. A fault is shown here, and never sent on."""
        account = await directory.account(self._storage, given["client_id"])
        if account is None or account.caller.tenant != visitor.tenant:
            raise Invalid("`client_id` is not a caller of your tenant: tell whoever runs the program")
        caller = account.caller
        proofs.granted(caller, Scheme.PRESENCE)
        if (back := caller.presence_return) is None:
            raise Invalid(f"the caller {caller.name!r} has announced no address to return to: tell an admin")
        if given.get("redirect_uri", back) != back:
            raise Invalid(
                f"`redirect_uri` is not the address that {caller.name!r} has announced: start again"
            )
        # A handshake holds addresses to the rule for cells, which is looser than the one for browsers.
        return caller, browser_address(back, f"the return address of {caller.name!r}")


def _asked(given: Mapping[str, str]) -> tuple[str, str]:
    for name in ("client_id", "state"):
        if not (0 < len(given.get(name, "")) <= MAX_STATE and given[name].isprintable()):
            raise Invalid(
                f"`{name}` must be 1 to {MAX_STATE} printable characters: tell whoever runs the program"
            )
    return given["client_id"], given["state"]


def _row(visitor: Visitor, caller: str, lent: list[Credential]) -> Markup:
    since, until = min(each.issued for each in lent), max(each.expires for each in lent)
    button = Markup('<button aria-label="Withdraw {}">Withdraw</button>').format(caller)
    return Markup(
        "<li><div><strong>{}</strong><small>Since {}</small>"
        "<small>Until {}, unless it is used</small></div>{}</li>"
    ).format(
        caller,
        _moment(since),
        _moment(until),
        pages.form(WITHDRAW_PATH, {"caller": caller, "csrf": visitor.csrf}, button),
    )


def _moment(milliseconds: int) -> str:
    return f"{datetime.fromtimestamp(milliseconds / 1000, UTC):%Y-%m-%d %H:%M} UTC"


def _duration(seconds: int) -> str:
    size, unit = next((each for each in _UNITS if seconds >= 2 * each[0]), (1, "seconds"))
    return f"{seconds // size} {unit}"
