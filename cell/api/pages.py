"""What the pages for people have in common. `Markup.format` escapes all that it is given but markup."""

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from urllib.parse import parse_qsl

from aiohttp import web
from markupsafe import Markup

from cellmesh.cell.api.limits import read_body
from cellmesh.cell.service.identity.directory import Visitor

MAX_FORM_BYTES = 32 * 1024
ACCOUNT_PATH = "/account"
TO_APPROVALS = Markup('<p><a href="/#/approvals">Go to my approvals</a></p>')

_STYLE = files(__package__).joinpath("pages.css").read_text(encoding="utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; "
    "img-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_PAGE = Markup("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · cellmesh</title>
<link rel="icon" href="/console/icon.svg">
<style>{style}</style>
<header><a href="/"><strong>cellmesh</strong></a>{who}</header>
<main>
<h1>{title}</h1>
{body}
</main>
</html>
""")


def page(title: str, body: Markup, visitor: Visitor | None = None, status: int = 200) -> web.Response:
    who = Markup('<span>Signed in as <a href="{}"><bdi>{}</bdi></a></span>')
    text = _PAGE.format(
        title=title,
        style=Markup(_STYLE),
        who="" if visitor is None else who.format(ACCOUNT_PATH, visitor.person.name),
        body=body,
    )
    data = text.encode(errors="replace")
    return web.Response(status=status, body=data, content_type="text/html", charset="utf-8", headers=_HEADERS)


def refusal(status: int, message: str) -> web.Response:
    body = Markup('<p role="alert">{}.</p>').format(message[:1].upper() + message[1:])
    return page("That did not work", body + TO_APPROVALS, None, status)


def redirect(address: str) -> web.Response:
    return web.Response(status=303, headers={**_HEADERS, "Location": address})


def onward(title: str, address: str, visitor: Visitor | None = None) -> web.Response:
    """Leave the mesh after a form. A redirect, and each one after it, would be held to `form-action`."""
    response = page(title, Markup('<p><a href="{}">Continue</a></p>').format(address), visitor)
    response.headers["Refresh"] = f"0; url={address}"
    return response


def form(action: str, hidden: Mapping[str, str], controls: Markup) -> Markup:
    field = Markup('<input type="hidden" name="{}" value="{}">')
    fields = Markup().join(field.format(name, value) for name, value in hidden.items())
    return Markup('<form method="post" action="{}">{}{}</form>').format(action, fields, controls)


async def submitted(request: web.Request) -> dict[str, str]:
    return dict(parse_qsl((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace")))
