"""The tables of docs/command-line.md have every command, and no other."""

import re

from typer.main import get_command

from cellmesh.cli import _program
from tests.support.needs import ROOT


def commands(group, above=()):
    for name, each in group.commands.items():
        if hasattr(each, "commands"):
            yield from commands(each, (*above, name))
        else:
            yield " ".join((*above, name))


def listed():
    page = (ROOT / "docs/command-line.md").read_text()
    for first, rest in re.findall(r"^\| (`[a-z].*?) \| (.*)", page, re.MULTILINE):
        for name in re.findall(r"`([a-z]+(?: [a-z]+)?)\b[^`]*`", first):
            yield from [f"{name} {verb}" for verb in re.findall(r"`(\w+)`", rest)] if " " in name else [name]


def test_the_manual_lists_exactly_the_commands():
    assert sorted(listed()) == sorted(commands(get_command(_program("--help"))))
