"""What only a terminal gets: the moving line under a run, and help in colour."""

import os
import pty
import subprocess

from tests.support.cli import PROGRAM, environment
from tests.support.runs import write


def shown_until(text, folder, *words):
    """What the command shows up to this text. It fails if the command ends first."""
    ours, theirs = pty.openpty()
    env, shown = environment(TERM="xterm", COLUMNS=100), b""
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([PROGRAM, *words], cwd=folder, env=env, **streams) as process:
        os.close(theirs)
        try:
            while text.encode() not in shown:
                more = os.read(ours, 4096)
                assert more, shown
                shown += more
        finally:
            process.kill()
            os.close(ours)
    return shown.decode(errors="replace")


def test_a_waiting_run_has_a_moving_line(tmp_path):
    flow = write(tmp_path, "nodes: {pack: {type: parallel}, ship: {type: parallel, delay: 1h}}")
    hidden_cursor = "\x1b[?25l"
    assert hidden_cursor in shown_until("1 step ended", tmp_path, "run", flow)


def test_the_help_is_styled(tmp_path):
    assert "\x1b[1m" in shown_until("verify", tmp_path, "--help")
