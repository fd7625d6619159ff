"""Folders stand in for the payment provider and the pager."""

from datetime import datetime
from pathlib import Path

import cellmesh

CENTS = {"basic": 900, "pro": 2900}


@cellmesh.skill
def charge(customer: str, plan: str, due: datetime) -> int:
    _record("charges", f"{customer} pays {CENTS[plan]} for the month from {due:%Y-%m-%d}")
    return CENTS[plan]


@cellmesh.skill
def alert(text: str) -> None:
    _record("alerts", text)


def _record(folder: str, text: str) -> None:
    # Every attempt has the same effect key, so a second one replaces the file and does not add one.
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{cellmesh.context().effect_key}.txt").write_text(text + "\n")
