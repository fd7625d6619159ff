"""The real `cellmesh` command, in a scratch folder whose `.cellmesh` is the home.

cli = Cli(tmp_path)
cli("validate", "flow.yaml").stdout            # must exit 0, unless `status=` says otherwise
cli.json("runs")                               # adds --json, and parses
with cli.spawn("run", "flow.yaml") as process: # killed on the way out if it still runs
    process.wait_for("started")
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import forked
from tests.support.needs import ROOT

PATIENCE = 120
PROGRAM = str(Path(sys.executable).with_name("cellmesh"))


def environment(**extra):
    """Without the developer's own mesh, and with bytecode cached, which makes each start much quicker."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CELLMESH_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    kept.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build/pycache"))
    kept["PATH"] = f"{Path(PROGRAM).parent}{os.pathsep}{kept['PATH']}"
    return kept | {name: str(value) for name, value in extra.items()}


def eventually(condition, what="the condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def reaches_state(pid, letter):
    """Wait until `ps` gives this state, such as S for asleep or T for stopped."""
    command = ["ps", "-o", "stat=", "-p", str(pid)]
    eventually(lambda: subprocess.check_output(command, text=True).strip().startswith(letter))


class Process:
    """A command in the background. Its output goes to files, so it never waits for a reader."""

    def __init__(self, popen, out, err):
        self.popen, self._out, self._err = popen, out, err

    @property
    def stdout(self):
        return self._out.read_text(encoding="utf-8", errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(encoding="utf-8", errors="replace")

    def wait_for(self, text):
        """Until either stream has this text."""

        def said():
            ended = self.popen.poll() is not None
            found = text in self.stdout + self.stderr
            assert found or not ended, f"it ended without saying {text!r}:\n{self.stdout}{self.stderr}"
            return found

        eventually(said, repr(text))

    def wait(self):
        return self.popen.wait(PATIENCE)

    def signal(self, number):
        """Send a signal, and give the exit status."""
        self.popen.send_signal(number)
        return self.wait()


class Cli:
    def __init__(self, folder, **env):
        self.folder, self.env = Path(folder), env
        self.home = Path(env.get("CELLMESH_HOME", self.folder / ".cellmesh"))

    def __call__(self, *arguments, status=0, stdin="", env=None):
        """A `CompletedProcess`. `status=None` accepts any. A traceback never passes."""
        command, extra = [PROGRAM, *map(str, arguments)], self.env | (env or {})
        if any(name.startswith(forked.READ_AT_START) for name in extra):
            done = subprocess.run(
                command,
                cwd=self.folder,
                env=environment(**extra),
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                timeout=PATIENCE,
            )
        else:
            done = forked.run(command, self.folder, environment(**extra), stdin, PATIENCE)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def lines(self, *arguments, **options):
        """For commands that print a line of JSON for each item."""
        return [json.loads(line) for line in self(*arguments, "--json", **options).stdout.splitlines()]

    @contextmanager
    def spawn(self, *arguments, env=None):
        with tempfile.TemporaryDirectory() as logs:
            out, err = Path(logs, "out"), Path(logs, "err")
            with out.open("wb") as stdout, err.open("wb") as stderr:
                popen = subprocess.Popen(
                    [PROGRAM, *map(str, arguments)],
                    cwd=self.folder,
                    env=environment(**self.env | (env or {})),
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            try:
                yield Process(popen, out, err)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(popen.pid, signal.SIGKILL)
                popen.wait()
