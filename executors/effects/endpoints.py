"""Tools that are plain HTTP endpoints."""

import re
from collections.abc import Mapping
from string import punctuation
from urllib.parse import quote

from yarl import URL

from cellmesh.dsl.values import Json, NotJson, decode, double, encode
from cellmesh.executors.effects.config import Endpoint, Server
from cellmesh.executors.effects.http import Http, trace_context
from cellmesh.executors.effects.secrets import inject_all, inject_url
from cellmesh.executors.ports import Context, Rejected, Uncertain

_PLACEHOLDER = re.compile(r"\{([\w-]+)\}")


class Endpoints:
    def __init__(self, name: str, server: Server, secrets: Mapping[str, str]) -> None:
        self._name = name
        self._server = server
        self._secrets = secrets
        self._http = Http(secrets)

    async def listing(self, wanted: str) -> Mapping[str, Json]:
        return {
            name: {"description": endpoint.description, "parameters": endpoint.schema}
            for name, endpoint in self._server.endpoints.items()
        }

    async def call(self, tool: str, arguments: dict[str, Json], context: Context) -> Json:
        what = f"tool {f'{self._name}.{tool}'!r}"
        endpoint = self._server.endpoints[tool]
        url = _address(what, URL(inject_url(self._server.url or "", self._secrets)), endpoint, arguments)
        in_path = _PLACEHOLDER.findall(endpoint.path)
        rest = {key: value for key, value in arguments.items() if key not in in_path}
        has_body = endpoint.method not in ("GET", "DELETE")
        headers = inject_all(self._server.headers, self._secrets) | trace_context(context)
        headers["Idempotency-Key"] = quote(context.effect_key, safe=punctuation.replace("%", ""))
        answer = await self._http.request(
            what,
            endpoint.method,
            url if has_body else _with_query(what, url, rest),
            headers=headers,
            body=encode(rest) if has_body else None,
            seconds=self._server.timeout_seconds,
            harmless=endpoint.method == "GET",
        )
        if not answer.body:
            return None
        try:
            return decode(answer.body, double) if answer.is_json else answer.body.decode()
        except (NotJson, UnicodeDecodeError) as error:
            raise Uncertain(
                f"{what} answered {answer.status} with a body that cannot be read: {error}"
            ) from None

    async def close(self) -> None:
        await self._http.close()


def _address(what: str, base: URL, endpoint: Endpoint, arguments: dict[str, Json]) -> URL:
    if not endpoint.path:
        return base
    path = "".join(
        _segment(what, part, arguments.get(part)) if index % 2 else quote(part, safe="/%:@,;=+")
        for index, part in enumerate(_PLACEHOLDER.split(endpoint.path))
    )
    return base.with_path(base.raw_path.rstrip("/") + path, encoded=True, keep_query=True)


def _segment(what: str, name: str, value: Json) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise Rejected(f"{what} needs the argument {name!r}, as text or a whole number, for its path")
    # Some servers unescape before they route, so escaping alone would not keep a value in its place.
    if re.search(r"[/\\]", str(value)) or str(value).partition(";")[0] in ("", ".", ".."):
        raise Rejected(
            f"{what} puts {name!r} in its path, so it cannot be empty, `.` or `..`, or hold a slash"
        )
    return quote(str(value), safe="")


def _with_query(what: str, url: URL, arguments: dict[str, Json]) -> URL:
    pairs = []
    for key, value in arguments.items():
        if key in url.query:
            raise Rejected(f"{what} has {key!r} fixed by the cell's config: remove that argument")
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                pairs.append((key, item if isinstance(item, str) else encode(item).decode()))
    return url.extend_query(pairs)
