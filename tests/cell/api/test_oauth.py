"""What RFC 6749, RFC 6750 and OpenID Connect ask of the mesh, in the cases that stock clients seldom meet."""

import base64
import time
from contextlib import nullcontext

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from joserfc import jwk, jwt

from cellmesh.cell.api.oidc import Attempt, ProviderError, RelyingParty
from cellmesh.cell.api.settings import Provider
from tests.support.api import served


async def test_the_token_endpoint_refuses_each_fault_by_its_code(tmp_path):
    async with served(tmp_path) as site:
        secret = (await site.credentials("shop", scopes=["read", "drive"]))["client_secret"]
        basic = {"Authorization": "basic " + base64.b64encode(f"shop:{secret}".encode()).decode()}
        grant, form = "grant_type=client_credentials", f"client_id=shop&client_secret={secret}"
        for headers, body, status, said in [
            (basic, f"{grant}&client_id=shop&scope=&resource=a&resource=b", 200, "read drive"),
            ({}, f"{grant}&{form}&scope=read", 200, "read"),
            (basic, "", 400, "invalid_request"),
            (basic, f"{grant}&{form}", 400, "invalid_request"),
            (basic, f"{grant}&scope=read&scope=drive", 400, "invalid_request"),
            (basic, "grant_type=password", 400, "unsupported_grant_type"),
            (basic, f"{grant}&scope=admin", 400, "invalid_scope"),
            ({}, f"{grant}&{form}x", 401, "invalid_client"),
            ({"Authorization": "Basic ?"}, grant, 401, "invalid_client"),
        ]:
            answer = await site.http.post("/oauth/token", data=body, headers=headers)
            found = await answer.json()
            assert (answer.status, found.get("error") or found["scope"]) == (status, said), body
            assert (answer.headers["Cache-Control"], answer.headers["Pragma"]) == ("no-store", "no-cache")
            assert answer.headers.get("WWW-Authenticate", "").startswith("Basic ") == (status == 401)


async def test_a_challenge_says_whether_another_token_would_help(tmp_path):
    async with served(tmp_path) as site:
        good = (await site.bearer("shop", scopes=["read"]))["Authorization"]
        for given, status, more in [
            ("", 401, ""),
            ("Basic YTpi", 401, ""),
            (good + "0", 401, ', error="invalid_token"'),
            (good.replace("Bearer", "bearer "), 403, ', error="insufficient_scope", scope="admin"'),
        ]:
            answer = await site.http.get("/v1/callers", headers={"Authorization": given} if given else {})
            assert answer.status == status
            assert answer.headers["WWW-Authenticate"] == 'Bearer realm="cellmesh"' + more


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")
@pytest.mark.parametrize(
    ("in_token", "in_userinfo", "refusal"),
    [
        ({}, {"email_verified": True}, None),
        ({}, {"email_verified": "true"}, None),
        ({}, {"email_verified": True, "sub": "8"}, "another person"),
        ({"xms_edov": True}, {}, None),
        ({"xms_edov": "1"}, {}, None),
        ({"xms_edov": False}, {}, "has not verified"),
        ({"xms_edov": True, "email_verified": False}, {}, "has not verified"),
        ({}, {}, "For Entra ID, add the optional claims"),
    ],
)
async def test_an_address_counts_where_the_token_or_userinfo_verifies_it(in_token, in_userinfo, refusal):
    """`oidc-provider` never divides the two claims so, nor marks an address as Entra ID does."""
    key, answers = jwk.OKPKey.generate_key("Ed25519"), {}

    async def answer(request):
        return web.json_response(answers[request.path])

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server:
        issuer, now = f"http://127.0.0.1:{server.port}", int(time.time())
        person = {"sub": "7", "email": "clerk@example.org"}
        claims = person | {"iss": issuer, "aud": "mesh", "nonce": "n", "iat": now, "exp": now + 600}
        places = ("authorization_endpoint", "token_endpoint", "jwks_uri", "userinfo_endpoint")
        answers |= {
            "/.well-known/openid-configuration": {"issuer": issuer} | {p: f"{issuer}/{p}" for p in places},
            "/jwks_uri": {"keys": [key.as_dict(private=False)]},
            "/token_endpoint": {
                "access_token": "a",
                "id_token": jwt.encode({"alg": "EdDSA"}, claims | in_token, key, algorithms=["EdDSA"]),
            },
            "/userinfo_endpoint": person | in_userinfo,
        }
        party = RelyingParty(Provider(issuer=issuer, client_id="mesh", claim="email"), {})
        attempt = Attempt(issuer, "s", "n", "v")
        with pytest.raises(ProviderError, match=refusal) if refusal else nullcontext():
            assert await party.name(attempt, "code", None) == "clerk@example.org"
