"""`cellmesh admin log`."""

import json
from typing import Annotated

import typer

from cellmesh.cell.client.admin_log import AdminEntry
from cellmesh.cell.client.requests import MAX_PAGE
from cellmesh.cli import output
from cellmesh.cli.client import Target
from cellmesh.cli.commands import command
from cellmesh.cli.filters import moment
from cellmesh.cli.options import AsJson
from cellmesh.journal.admin import Act

app = typer.Typer()

DETAIL_WIDTH = 120
_SAID_ELSEWHERE = ("name", "tenant", "client_id")


@command(app)
async def log(
    target: Target,
    act: Annotated[
        Act | None, typer.Option("--act", metavar="ACT", help="Such as add_person or publish.")
    ] = None,
    subject: Annotated[str | None, typer.Option(metavar="NAME", help="What was acted on.")] = None,
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="A person, caller or user.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Then or later: 2026-03-01, or 2h for that long ago.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before then.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="How many to list.")] = 50,
    cursor: Annotated[str | None, typer.Option(metavar="TEXT", help="Go on from an earlier page.")] = None,
    as_json: AsJson = False,
) -> None:
    """List who changed what in the tenant and in the whole mesh, newest first."""
    first = None if since is None else moment(since, "--since")
    last = None if until is None else moment(until, "--until")
    found: list[AdminEntry] = []
    unread = 0
    async with target.client() as mesh:
        while len(found) < limit:
            most = min(limit - len(found), MAX_PAGE)
            page = await mesh.admin_log(
                act=act, subject=subject, actor=actor, since=first, until=last, limit=most, cursor=cursor
            )
            found, unread = found + page.records, unread + page.unread
            if (cursor := page.cursor) is None:
                break
    if as_json:
        output.emit({"records": found, "cursor": cursor, "unread": unread})
        return
    if found:
        rows = ((output.when(each.time), each.who, each.act, each.subject, _detail(each)) for each in found)
        output.table(("time", "who", "act", "subject", "detail"), rows)
    else:
        output.note("no admin records")
    if unread:
        output.note(f"{output.count(unread, 'record')} could not be read: above your clearance, or damaged")
    if cursor is not None:
        output.note(f"there are more: add --cursor {cursor}")


def _detail(record: AdminEntry) -> str:
    if record.problem is not None:
        return f"NOT PROVEN: {record.problem}"
    text = " ".join(
        f"{name}={_text(value)}"
        for name, value in record.detail.items()
        if value and name not in _SAID_ELSEWHERE
    )
    return text if len(text) <= DETAIL_WIDTH else text[: DETAIL_WIDTH - 3] + "..."


def _text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
