"""A relying party of OpenID Connect: the authorization code flow, with PKCE and a nonce."""

import base64
import hashlib
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote_plus

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from cellmesh.cell.api.settings import Provider
from cellmesh.cell.client.addresses import browser_address
from cellmesh.cell.client.errors import Invalid
from cellmesh.executors.effects.config import SecretError
from cellmesh.executors.effects.proxies import BadProxy, proxy_for
from cellmesh.executors.effects.secrets import inject, mask
from cellmesh.journal.store.renewable import authority

ALGORITHMS = (
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "Ed25519",
    "EdDSA",
)
TIMEOUT_SECONDS = 15
DISCOVERY_SECONDS = 300
LEEWAY_SECONDS = 60
MAX_ANSWER_BYTES = 1024 * 1024
_VERIFIED = {"email": ("email_verified", "xms_edov"), "phone_number": ("phone_number_verified",)}
"""The first that is present decides. Entra ID sends only `xms_edov`: the address's domain is verified."""
_ENTRA_ADVICE = (
    "For Entra ID, add the optional claims `email` and `xms_edov` to the ID token, or set `claim: oid`"
)

T = TypeVar("T")


class ProviderError(Exception):
    """The provider is away, or its answer cannot be believed. The message holds no secret."""


class _Discovery(Struct, frozen=True):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)
    authorization_response_iss_parameter_supported: bool = False


class _Tokens(Struct, frozen=True):
    id_token: str
    access_token: str


class _Refusal(Struct, frozen=True):
    error: str


class Attempt(Struct, frozen=True):
    """What ties the two halves of one sign-in together."""

    redirect_uri: str
    state: str
    nonce: str
    verifier: str


class RelyingParty:
    def __init__(self, provider: Provider, secrets: Mapping[str, str]) -> None:
        self.provider, self._secrets = provider, secrets
        try:
            inject(provider.client_secret or "", secrets)
            self._tls = authority(provider.ca)
        except KeyError as error:
            raise SecretError(f"{provider.issuer} uses the secret {error}: declare it in `secrets`") from None
        except OSError as error:
            raise SecretError(f"cannot use {provider.ca} as certificates: {error.strerror}") from None
        self._known: tuple[_Discovery, float] | None = None

    async def address(self, attempt: Attempt) -> str:
        """Where the person signs in."""
        digest = hashlib.sha256(attempt.verifier.encode()).digest()
        query = {
            "response_type": "code",
            "client_id": self.provider.client_id,
            "redirect_uri": attempt.redirect_uri,
            "scope": " ".join(dict.fromkeys(("openid", *self.provider.scopes))),
            "state": attempt.state,
            "nonce": attempt.nonce,
            "code_challenge": base64.urlsafe_b64encode(digest).rstrip(b"=").decode(),
            "code_challenge_method": "S256",
        }
        return str(URL((await self._discovery()).authorization_endpoint).update_query(query))

    async def name(self, attempt: Attempt, code: str, issuer: str | None) -> str:
        """The claim that names the person who came back with this code."""
        found, claim = await self._discovery(), self.provider.claim
        # RFC 9207: a code from one provider must never be shown to another.
        if issuer != found.issuer and (issuer or found.authorization_response_iss_parameter_supported):
            raise ProviderError("the answer comes from another provider than the one that was asked")
        tokens = await self._tokens(found, attempt, code)
        # Read for each sign-in, so that a key which the provider adds or drops counts at once.
        published = await _read(self._tls.latest(), found.jwks_uri, dict[str, Any])
        claims = checked_claims(tokens.id_token, published, self.provider, attempt.nonce)
        # An ID token may hold an address and leave it to userinfo to say whether that is verified.
        if (claim not in claims or _verified(claim, claims) is None) and found.userinfo_endpoint is not None:
            bearer = {"Authorization": f"Bearer {tokens.access_token}"}
            subject = claims["sub"]
            claims = await _read(self._tls.latest(), found.userinfo_endpoint, dict[str, Any], headers=bearer)
            if claims.get("sub") != subject:
                raise ProviderError("the provider describes another person than its ID token names")
        if not isinstance(name := claims.get(claim), str) or not name.isprintable():
            raise ProviderError(
                f"the provider gives no name in the claim `{claim}`: check `claim` and `scopes`"
            )
        if not (verified := _verified(claim, claims)):
            advice = f". {_ENTRA_ADVICE}" if verified is None and claim == "email" else ""
            raise ProviderError(f"the provider has not verified this person's `{claim}`{advice}")
        return name

    async def _tokens(self, found: _Discovery, attempt: Attempt, code: str) -> _Tokens:
        client, headers = self.provider.client_id, {}
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "redirect_uri": attempt.redirect_uri,
            "code_verifier": attempt.verifier,
        }
        if not (secret := inject(self.provider.client_secret or "", self._secrets)):
            form["client_id"] = client
        elif "client_secret_basic" in found.token_endpoint_auth_methods_supported:
            pair = f"{quote_plus(client)}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form |= {"client_id": client, "client_secret": secret}
        return await _read(self._tls.latest(), found.token_endpoint, _Tokens, headers=headers, form=form)

    async def _discovery(self) -> _Discovery:
        if self._known is None or self._known[1] <= time.monotonic():
            issuer = self.provider.issuer
            found = await _read(
                self._tls.latest(), f"{issuer.rstrip('/')}/.well-known/openid-configuration", _Discovery
            )
            if found.issuer != issuer:
                raise ProviderError(
                    f"{issuer} calls itself {found.issuer[:200]!r}: `issuer` must be exactly that"
                )
            try:
                for field in ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint"):
                    if (address := getattr(found, field)) is not None:
                        browser_address(address, field)
            except Invalid as error:
                raise ProviderError(f"the provider's {error}") from None
            self._known = found, time.monotonic() + DISCOVERY_SECONDS
        return self._known[0]


def _verified(claim: str, claims: Mapping[str, Any]) -> bool | None:
    """None where the provider does not say. Some providers write the mark as text."""
    if claim not in _VERIFIED:
        return True
    mark = next((claims[name] for name in _VERIFIED[claim] if name in claims), None)
    return None if mark is None else str(mark).lower() in ("true", "1")


def checked_claims(id_token: str, published: Any, provider: Provider, nonce: str) -> dict[str, Any]:
    """OpenID Connect Core, section 3.1.3.7. Raises `ProviderError`."""
    # Most cells sign nobody in, and need not load a second library of cryptography.
    from joserfc import jwk, jws, jwt
    from joserfc.errors import JoseError

    client = provider.client_id
    try:
        registry = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
        claims = jwt.decode(id_token, jwk.KeySet.import_key_set(published), registry=registry).claims
        jwt.JWTClaimsRegistry(
            leeway=LEEWAY_SECONDS,
            iss={"essential": True, "value": provider.issuer},
            aud={"essential": True, "value": client},
            azp={"essential": claims.get("aud") not in (client, [client]), "value": client},
            nonce={"essential": True, "value": nonce},
            sub={"essential": True},
            exp={"essential": True},
            iat={"essential": True},
        ).validate(claims)
    except (JoseError, ValueError, LookupError, TypeError) as error:
        raise ProviderError(f"the ID token is refused: {ascii(str(error))[1:-1][:200]}") from None
    audiences = [claims["aud"]] if isinstance(claims["aud"], str) else claims["aud"]
    if others := [each for each in audiences if each not in (client, *provider.audiences)]:
        raise ProviderError(
            f"the ID token is also meant for {others[0][:200]!a}: if you trust that, add it to `audiences`"
        )
    return claims


async def _read(
    tls: ssl.SSLContext | None,
    url: str,
    kind: type[T],
    *,
    headers: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
) -> T:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)) as http,
            http.request(
                "GET" if form is None else "POST",
                url,
                data=form,
                headers={"Accept": "application/json", **(headers or {})},
                ssl=tls or True,
                allow_redirects=False,
                proxy=proxy_for(url),
            ) as response,
        ):
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise ProviderError(f"{url} answers with more than {MAX_ANSWER_BYTES:,} bytes")
        if response.status != 200:
            cause = ""
            with suppress(ValueError):
                cause = f" {msgspec.json.decode(body, type=_Refusal).error[:100]!r}"
            raise ProviderError(f"{url} answers {response.status}{cause}")
        return msgspec.json.decode(body, type=kind)
    except (aiohttp.ClientError, TimeoutError, BadProxy) as error:
        raise ProviderError(f"{url} does not answer: {mask(str(error), {}) or 'timed out'}") from None
    except ValueError as error:
        raise ProviderError(f"{url} does not answer as an OpenID provider does: {error}") from None
