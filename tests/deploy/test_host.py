"""The image's install step and the systemd unit, as far as they run with no engine or service manager."""

import json
import re
import shutil
import sys

from tests.support.cli import PROGRAM, environment
from tests.support.needs import ROOT, program
from tests.support.stage import DEPLOY, answers, call, instruction

UNIT = (DEPLOY / "systemd/cellmesh.service").read_text()
HELLO = DEPLOY / "compose/config"


def setting(name):
    return re.search(rf"^{name}=(.*)$", UNIT, re.MULTILINE)[1]


def test_the_images_install_step_works_on_what_its_build_is_given(tmp_path):
    program("uv", "pip install uv")
    source = tmp_path / "src"
    source.mkdir()
    for name in re.findall(r"^!(.*)$", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, symlinks=True)  # As COPY does.
        else:
            shutil.copy(ROOT / name, source / name)
    (step,) = re.findall(r"^RUN (.*uv sync.*)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    # Compiling every dependency would take most of the time, and can break nothing.
    step = step.replace("/opt/cellmesh", str(tmp_path / "opt")).replace("--compile-bytecode", "")
    call("sh", "-ec", step, cwd=source, env=environment(UV_PYTHON=sys.executable))
    shutil.rmtree(source)
    command = [tmp_path / "opt/bin/cellmesh", "run", HELLO / "hello.yaml", "--skills", HELLO / "skills.py"]
    assert "Hello, mesh" in call(*command, cwd=tmp_path, env=environment()).stdout
    assert int(instruction("USER").partition(":")[0]) > 0


def test_systemd_accepts_the_unit_and_rates_it_as_hardened(tmp_path):
    analyze, unit = program("systemd-analyze", "apt-get install systemd"), tmp_path / "cellmesh.service"
    unit.write_text(UNIT.replace("/opt/cellmesh/bin/cellmesh", PROGRAM))
    assert unit.name not in call(analyze, "verify", unit).stderr
    call(analyze, "security", "--offline=true", "--threshold=20", unit)


def test_the_units_command_serves_a_run_and_stops_in_time(stage):
    etc, state = shutil.copytree(DEPLOY / "systemd", stage.folder / "etc"), stage.folder / "state"
    mounts = {"/etc/cellmesh": etc, f"/var/lib/{setting('StateDirectory')}": state}
    variables = dict(pair.split("=") for pair in setting("Environment").split())
    box = stage.box("host", mounts | {"/opt/cellmesh/bin/cellmesh": PROGRAM}, variables)
    box.localise(etc / "cell.yaml")
    box.run(["cellmesh", "enroll", "--home=root", "--cell=host", "--out=/etc/cellmesh/home"])
    box.start([*setting("ExecStart").split(), "--name=host", f"--skills={HELLO / 'skills.py'}"])
    box.wait_until(lambda: answers(f"http://{box.address}:7400/readyz"))
    config = "--config=/etc/cellmesh/cell.yaml"
    run = json.loads(box.run(["cellmesh", "start", str(HELLO / "hello.yaml"), config, "--json"]).stdout)[
        "run"
    ]
    assert "Hello, mesh, from host" in box.run(["cellmesh", "wait", run, config]).stdout
    assert box.uses_services(config)
    box.stop(int(setting("TimeoutStopSec")))
