"""The manual names every command, and no command or option that is not there."""

import re

from typer.main import get_command

from cellmesh.cli import _program
from tests.support.needs import ROOT


def commands(group, above=()):
    for name, each in group.commands.items():
        if hasattr(each, "commands"):
            yield from commands(each, (*above, name))
        else:
            yield " ".join((*above, name)), {flag for option in each.params for flag in option.opts}


OPTIONS = dict(commands(get_command(_program("--help"))))


def listed():
    page = (ROOT / "docs/command-line.md").read_text()
    for first, rest in re.findall(r"^\| (`[a-z].*?) \| (.*)", page, re.MULTILINE):
        for name in re.findall(r"`([a-z]+(?: [a-z]+)?)\b[^`]*`", first):
            verbs = re.findall(r"`(\w+)`", rest)
            yield from [f"{name} {verb}" for verb in verbs] if name.startswith("admin ") and verbs else [name]


def test_the_manual_lists_exactly_the_commands():
    assert sorted(listed()) == sorted(OPTIONS)


def test_every_option_that_a_page_gives_to_a_command_exists():
    call = re.compile(rf"cellmesh ({'|'.join(OPTIONS)})\b([^`|;()\n]*)")
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]
    given = {
        (page.name, name, flag)
        for page in pages
        for name, rest in call.findall(page.read_text())
        for flag in re.findall(r" (--[a-z-]+)", re.sub("'.*?'", "", rest))
    }
    assert ("schedules.md", "runs", "--label") in given
    assert [each for each in given if each[2] not in {"--help", *OPTIONS[each[1]]}] == []
