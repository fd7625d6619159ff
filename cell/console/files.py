"""Serving the console's files. They hold no data, so anyone may fetch them."""

import hashlib
from functools import partial
from pathlib import Path

from aiohttp import web

STATIC = Path(__file__).with_name("static")
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types layout"
)
"""With trusted types the browser itself refuses to turn a string into markup."""
_HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def mount(app: web.Application) -> None:
    """A route for each file, so no part of a request ever becomes a path on the disk."""
    for file in STATIC.rglob("*"):
        if file.is_file():
            name = file.relative_to(STATIC).as_posix()
            data, kind = file.read_bytes(), _TYPES.get(file.suffix, "text/plain")
            handler = partial(_serve, data, kind, hashlib.sha256(data).hexdigest()[:32])
            app.router.add_get("/" if name == "index.html" else f"/console/{name}", handler)


async def _serve(data: bytes, kind: str, tag: str, request: web.Request) -> web.Response:
    if any(each.value == tag for each in request.if_none_match or ()):
        response = web.Response(status=304, headers=_HEADERS)
    else:
        response = web.Response(body=data, content_type=kind, charset="utf-8", headers=_HEADERS)
    response.etag = tag
    return response
