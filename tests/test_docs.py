"""Runs the examples of README.md and of every page under docs/, each page in a scratch folder.

- A yaml, python, json5 or toml block whose first line is a comment with a file name is written to that file.
- A console block has `$ command` lines. Each must succeed, and the lines under it must appear in its output,
  where `...` stands for any text. A trailing backslash continues a command.
- A python block with no file name is run. Other blocks are not.

A page is one bash session, so variables and background jobs carry over.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support import forked
from tests.support.cli import PATIENCE, PROGRAM, environment
from tests.support.needs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"(?:#|//) ([\w./-]+\.\w+)\n")
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)


def absent(expected, output):
    """The expected lines that the output lacks. Runs of spaces count as one."""
    text = re.sub(r"[ \t]+", " ", output)
    patterns = {
        line: ".*".join(map(re.escape, " ".join(line.split()).split("..."))) for line in expected.splitlines()
    }
    return [line for line, pattern in patterns.items() if not re.search(pattern, text)]


class Session:
    def __init__(self, shell, logs):
        self.shell, self.logs, self.count = shell, logs, 0

    def scratch(self, suffix):
        self.count += 1
        return self.logs / f"{self.count}{suffix}"

    def run(self, where, command, expected=""):
        script, log, status = self.scratch(".sh"), self.scratch(".log"), self.scratch(".status")
        script.write_text(command + "\n", encoding="utf-8")
        log.touch()
        status.touch()
        source, out, code = (shlex.quote(str(path)) for path in (script, log, status))
        print(f". {source} </dev/null >>{out} 2>&1; echo $? >{code}", file=self.shell.stdin, flush=True)
        in_background = command.rstrip().endswith("&")
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and self.shell.poll() is None:
            if status.read_text() and not (in_background and absent(expected, self.read(log))):
                break
            time.sleep(0.02)
        report = f"{where}\n$ {command}\n{self.read(log)}"
        assert status.read_text() == "0\n", (
            f"exit status {status.read_text().strip() or 'none yet'}: {report}"
        )
        assert not (lacking := absent(expected, self.read(log))), f"no line {lacking[0]!r}: {report}"

    @staticmethod
    def read(log):
        return log.read_text(encoding="utf-8", errors="replace")


@contextmanager
def session(folder, logs, first_on_path):
    env = environment(LC_ALL="C.UTF-8")
    env["PATH"] = os.pathsep.join([*first_on_path, env["PATH"], str(ROOT / "build/servers/bin")])
    with subprocess.Popen(
        ["bash", "--norc", "-o", "pipefail"],
        cwd=folder,
        env=env,
        stdin=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            yield Session(shell, logs)
        finally:
            # Jobs are asked first, so that each can end the processes that it started.
            with suppress(subprocess.TimeoutExpired):
                shell.communicate("kill $(jobs -p) 2>/dev/null; wait\n", timeout=20)
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def run_page(page, scratch):
    folder, logs = scratch / "page", scratch / "logs"
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns(".cellmesh"))
    logs.mkdir()
    text = page.read_text(encoding="utf-8")
    fresh = page.name == "README.md"
    with forked.for_a_shell(PROGRAM) as stub, session(folder, logs, [] if fresh else [stub]) as shell:
        for block in BLOCK.finditer(text):
            language, body = block[2], textwrap.dedent(block[3])
            where = f"{page.name}, the block at line {len(text[: block.start()].splitlines()) + 1}"
            if language in ("yaml", "python", "json5", "toml") and (named := FILE_NAME.match(body)):
                file = folder / named[1]
                file.parent.mkdir(parents=True, exist_ok=True)
                # JSON has no comments, so there the name is not part of the file.
                file.write_text(body[named.end() :] if language == "json5" else body, encoding="utf-8")
            elif language == "python":
                program = shell.scratch(".py")
                program.write_text(body, encoding="utf-8")
                shell.run(where, f"{shlex.quote(sys.executable)} - <{shlex.quote(str(program))}")
            elif language == "console":
                before, *rest = COMMAND.split(body)
                assert not before.strip(), f"{where} does not begin with `$ command`"
                for command, expected in zip(rest[::2], rest[1::2], strict=True):
                    shell.run(where, command, expected)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_of_a_page_work(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize(
    "block",
    [
        "console\n$ false",
        "console\n$ false | cat",
        "console\n$ echo one\ntwo",
        "console\n$ echo one; echo two\none...two",
        "python\nassert 1 == 2",
    ],
)
def test_a_wrong_example_is_noticed(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError, match="the block at line 1"):
        run_page(page, tmp_path)
