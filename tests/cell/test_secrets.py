"""A secret reaches neither the journal, nor the log, nor the API, and no result is rewritten to hide one."""

import html
import json
from base64 import b64encode
from urllib.parse import quote, quote_plus

import pytest
from aiohttp import web
from psycopg.conninfo import conninfo_to_dict
from yarl import URL

import cellmesh
from cellmesh.executors.effects.secrets import find, inject_url, mask
from tests.support.cells import mesh
from tests.support.documents import document
from tests.support.effect_runs import finished
from tests.support.effects import EVERYONE
from tests.support.journals import unpacked
from tests.support.needs import free_port
from tests.support.replays import journalled
from tests.support.runs import until
from tests.support.scripted import scripted

SKILLS = """
import cellmesh

@cellmesh.skill
def shout():
    token = cellmesh.context().secrets["token"]
    raise OSError(f"GET /?token={token} and postgresql://app:open-sesame@db/x")
"""
FLOW = """
nodes:
  skill: {type: skill, skill: shout, on_failure: hold}
  tool: {type: tool, tool: shop.find, on_failure: hold}
"""


async def test_a_serving_cell_shows_a_secret_nowhere(tmp_path):
    (tmp_path / "skills.py").write_text(SKILLS)
    url = f"http://127.0.0.1:{free_port()}/${{{{ secrets.token }}}}"
    config = {
        "secrets": {"token": {"env": "TOKEN"}},
        "tools": {"shop": {"url": url, "endpoints": {"find": {}}, "allow": [{"tenants": ["*"]}]}},
    }
    async with mesh(tmp_path) as cells:
        cell = await cells.add("a", skills="skills.py", config=config, env={"TOKEN": "sesame-1234"})
        run = await cells.start(FLOW)
        await until(lambda: both_held(cells, run))
        made = await cells.client.add_caller("shop")
        login = {"client_id": made.caller.client_id, "client_secret": made.client_secret}
        async with cellmesh.connect(cell.url, **login) as shop:
            served = repr(
                [await shop.get(run), *[await shop.payloads(run, node) for node in ("skill", "tool")]]
            )
            bundle = unpacked(await shop.export(run))
    assert "token=***" in served and "app:***@" in served and b"token=***" in bundle
    assert "sesame" not in served + cell.log and b"sesame" not in bundle


async def both_held(cells, run):
    return len(await cells.entries(run, "held")) == 2


AWKWARD = "p@ss w/ö\"r'd\\&<1>+%"


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs one tool, whose address holds the secret, and gives the run and the requests."""

    async def once(secret, *script):
        monkeypatch.setenv("TOKEN", secret)
        node = {"type": "tool", "tool": "shop.pay", "compensate": {"type": "tool", "tool": "shop.undo"}}
        async with scripted(*script) as server:
            url = server.url.replace("://", "://app:${{ secrets.token }}@")
            shop = {"url": url, "endpoints": {"pay": {}, "undo": {"path": "/undo"}}, "allow": EVERYONE}
            config = {"tools": {"shop": shop}, "secrets": {"token": {"env": "TOKEN"}}}
            return await finished(tmp_path, document({"pay": node}), **config), server.requests

    return once


@pytest.mark.parametrize("secret", ["sesame-1234", "ano", "7"])
async def test_a_result_is_never_rewritten(call, secret):
    result = {"mirror": "ftp://anon:anon@host", "another": ["Basic YW5vbjphbm9u", 7, "1977"]}
    run, _ = await call(secret, result)
    assert run.output == {"pay": result}


@pytest.mark.parametrize(
    ("result", "place"),
    [({"rows": [1, {"note": "use sesame-1234"}]}, "rows[1].note"), ({"seen": {"sesame-1234": 1}}, "seen")],
)
async def test_a_result_that_holds_a_secret_fails_its_step_which_is_undone(call, tmp_path, result, place):
    run, requests = await call("sesame-1234", result, None)
    assert f"returned the secret 'token' in {place}" in run.error
    assert [request.path for request in requests] == ["/", "/undo"]
    kept = await journalled(tmp_path / "home", run.id)
    assert b"returned the secret" in kept and b"sesame" not in kept


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("secret", [AWKWARD, "pw"])
async def test_an_echoed_basic_header_is_not_journalled(call, status, secret):
    async def echo(request):
        return web.Response(status=status, text=f"you sent {request.headers['Authorization'][6:]}")

    run, requests = await call(secret, echo, None)
    assert ("you sent ***" if status == 401 else "returned the secret 'token'") in run.error
    assert requests[0].headers["Authorization"][6:] not in repr(run)


@pytest.mark.parametrize(
    "encoded",
    [
        AWKWARD,
        quote(AWKWARD),
        quote_plus(AWKWARD).lower(),
        quote(quote(AWKWARD, safe=""), safe=""),
        URL("http://host").with_query(key=AWKWARD).raw_query_string.removeprefix("key="),
        json.dumps(AWKWARD)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
        json.dumps(json.dumps(AWKWARD)[1:-1])[1:-1],
        repr(AWKWARD.encode())[2:-1],
        html.escape(AWKWARD),
        inject_url("password=${{ secrets.key }}", {"key": AWKWARD}).removeprefix("password="),
        *(b64encode(f"{user}:{AWKWARD}".encode()).decode() for user in ("a", "ab", "abc")),
        b64encode(f"mesh:{quote_plus(AWKWARD)}".encode()).decode(),
    ],
)
def test_a_secret_is_recognised_in_each_encoding(encoded):
    assert mask(f"got ({encoded})", {"key": AWKWARD}) == "got (***)"
    assert find({"a": [f"got ({encoded})"]}, {"key": AWKWARD}) == ("key", ("a", 0))


@pytest.mark.parametrize(
    ("secret", "part"),
    [
        ("postgresql://app:open%20sesame%2012@db/x", "open sesame 12"),
        ("host=db password='open sesame 12'", "open sesame 12"),
        ("https://hooks.example/services/T0KEN12345", "T0KEN12345"),
        ("Bearer sesame-1234", "sesame-1234"),
    ],
)
def test_the_part_of_a_secret_that_travels_alone_is_masked(secret, part):
    assert mask(f"bad: {part}.", {"key": secret}) == "bad: ***."


def test_a_result_may_name_the_user_who_shares_a_dsns_weak_password():
    assert find({"user": "postgres"}, {"db": "postgresql://postgres:postgres@db/x"}) is None


def test_secrets_that_overlap_are_masked_whole():
    assert mask("abcdefghijkl", {"one": "abcdefgh", "two": "efghijkl"}) == "***"


@pytest.mark.parametrize("dsn", ["host=db password=${{ secrets.key }}", "password='${{ secrets.key }}'"])
def test_a_password_stays_whole_in_a_dsn(dsn):
    assert conninfo_to_dict(inject_url(dsn, {"key": AWKWARD}))["password"] == AWKWARD
