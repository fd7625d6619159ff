"""What only a terminal gets: the moving line under a run, and help in colour."""

import os
import pty
import signal
import subprocess

import cellmesh
from tests.support.api import LINK
from tests.support.cli import PATIENCE, PROGRAM, environment, reaches_state
from tests.support.runs import write


def shown_until(text, folder, *words, interrupt=False):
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
            if interrupt:
                reaches_state(process.pid, "S")  # Python misses a signal that comes just before it reads.
                process.send_signal(signal.SIGINT)
                assert process.wait(PATIENCE) == 130
        finally:
            process.kill()
            os.close(ours)
    return shown.decode(errors="replace")


def test_a_waiting_run_has_a_moving_line(tmp_path):
    flow = write(tmp_path, "nodes: {pack: {type: parallel}, ship: {type: parallel, delay: 1h}}")
    hidden_cursor = "\x1b[?25l"
    assert hidden_cursor in shown_until("1 step ended", tmp_path, "run", flow)


def test_one_ctrl_c_ends_a_question(tmp_path):
    with cellmesh.open(tmp_path / ".cellmesh") as mesh:
        mesh.start(LINK)
    assert "1 run to cancel" in shown_until("[y/N]", tmp_path, "cancel", "--live", interrupt=True)


def test_the_help_is_styled(tmp_path):
    assert "\x1b[1m" in shown_until("verify", tmp_path, "--help")
