"""OAuth2 client credentials (RFC 6749, section 4.4), and the bearer tokens that they buy.

A token has an HMAC under a key in its caller's account, which each request reads. So it is good on every
cell, is stored nowhere, and stops when the account goes or its secret changes. Any reader of the store has
that key, so a token is also a grant that the issuing cell signs.
"""

import base64
import hmac
from urllib.parse import parse_qsl, unquote_plus

import msgspec
from aiohttp import web
from msgspec import Struct

from cellmesh.cell.client.errors import BadToken, ClientError, MissingScope, Unauthenticated
from cellmesh.cell.client.operations import TOKEN_PATH
from cellmesh.cell.client.views import Caller, Scope
from cellmesh.cell.service import grants
from cellmesh.cell.service.identity import directory
from cellmesh.cell.service.identity.directory import Account
from cellmesh.coordinator.runs import clock
from cellmesh.coordinator.runs.storage import Storage
from cellmesh.journal.certificates import Untrusted

PREFIX = "cmt2"
TOKEN = "token"
"""Stands for a key of the store in its grant."""
REALM = 'realm="cellmesh"'
MAX_FORM_BYTES = 16 * 1024
FIELDS = ("grant_type", "client_id", "client_secret", "scope")
"""Any other is ignored."""


class Token(Struct, frozen=True):
    access_token: str
    token_type: str
    expires_in: int
    scope: str


class TokenError(Struct, frozen=True):
    """An error of the token endpoint, in OAuth2's own form."""

    error: str
    error_description: str


class Refused(Exception):
    def __init__(self, error: str, description: str) -> None:
        self.body = TokenError(error, description)
        self.status = 401 if error == "invalid_client" else 400


class _Claims(Struct, frozen=True, array_like=True):
    client: str
    expires: int
    scopes: tuple[Scope, ...]


async def issue(storage: Storage, request: web.Request, body: bytes, seconds: int) -> Token:
    """Raises `Refused`."""
    pairs = parse_qsl(body.decode(errors="replace"))
    form = dict(pairs)
    if any(sum(given == name for given, _ in pairs) > 1 for name in FIELDS):
        raise Refused("invalid_request", f"give each of {', '.join(FIELDS)} at most once")
    if "grant_type" not in form:
        raise Refused("invalid_request", "send the form field grant_type=client_credentials")
    if form["grant_type"] != "client_credentials":
        raise Refused("unsupported_grant_type", "grant_type must be client_credentials")
    client, secret = _credentials(request, form)
    account = await directory.account(storage, client)
    if account is None or not hmac.compare_digest(account.secret, directory.hashed(secret)):
        raise Refused("invalid_client", "no caller has this id and secret")
    granted = account.caller.scopes
    asked = form.get("scope", "").split() or list(granted)
    if not set(asked) <= set(granted):
        raise Refused("invalid_scope", f"this caller has the scopes: {' '.join(granted)}")
    scopes = tuple(scope for scope in Scope if scope in asked)
    grant = grants.sign(storage, TOKEN, _Claims(client, clock.now() + 1000 * seconds, scopes))
    return Token(
        _signed(account, base64.urlsafe_b64encode(grant).rstrip(b"=").decode()),
        "Bearer",
        seconds,
        " ".join(scopes),
    )


async def bearer(storage: Storage, request: web.Request) -> Caller:
    """The caller, with the scopes and the clearance that both it and its token have."""
    if (token := _authorization(request, "bearer")) is None:
        raise Unauthenticated(f"send `Authorization: Bearer TOKEN`, with a token from {TOKEN_PATH}")
    stale = BadToken(f"the token is not good, or no longer: get one from {TOKEN_PATH}")
    try:
        _, text, _ = token.split(".")
        grant = grants.checked(storage.trust, TOKEN, base64.urlsafe_b64decode(text + "=="))
        claims, given = msgspec.json.decode(grant.content, type=_Claims), token.encode()
    except (ValueError, Untrusted):
        raise stale from None
    account = await directory.account(storage, claims.client)
    if account is None or not hmac.compare_digest(_signed(account, text).encode(), given):
        raise stale
    if claims.expires <= clock.now():
        raise stale
    scopes = tuple(scope for scope in account.caller.scopes if scope in claims.scopes)
    level = grants.lowest(storage, account.caller.clearance, grant.clearance)
    return msgspec.structs.replace(account.caller, scopes=scopes, clearance=level)


def challenge(error: ClientError) -> str | None:
    """The `WWW-Authenticate` of a refusal (RFC 6750, section 3). It has no code if no token was tried."""
    match error:
        case BadToken():
            return f'Bearer {REALM}, error="invalid_token"'
        case MissingScope():
            return f'Bearer {REALM}, error="insufficient_scope", scope="{error.scope}"'
        case Unauthenticated():
            return f"Bearer {REALM}"
    return None


def _signed(account: Account, claims: str) -> str:
    return f"{PREFIX}.{claims}.{hmac.digest(account.token_key, claims.encode(), 'sha256').hex()}"


def _authorization(request: web.Request, scheme: str) -> str | None:
    kind, _, value = request.headers.get("Authorization", "").partition(" ")
    return value.lstrip(" ") if kind.lower() == scheme else None


def _credentials(request: web.Request, form: dict[str, str]) -> tuple[str, str]:
    if (encoded := _authorization(request, "basic")) is None:
        return form.get("client_id", ""), form.get("client_secret", "")
    if "client_secret" in form:
        raise Refused("invalid_request", "send the secret by Basic authentication or in the form, not both")
    try:
        client, _, secret = base64.b64decode(encoded).decode().partition(":")
    except ValueError:
        raise Refused("invalid_client", "the Basic credentials cannot be read") from None
    return unquote_plus(client), unquote_plus(secret)
