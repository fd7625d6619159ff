"""The peers and their servers, installed under build/peers on first use."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from bench.rig import BUILD, BenchError

FOLDER = BUILD / "peers"
PACKAGES = {
    "dbos": ["dbos==3.9.0"],
    "langgraph": [
        "langgraph==1.3.6",
        "langgraph-checkpoint==4.4.2",
        "langgraph-checkpoint-postgres==3.2.0",
        "langgraph-checkpoint-sqlite==3.1.2",
        "psycopg[binary,pool]==3.3.11",
    ],
    "restate": ["restate-sdk==1.2.0", "granian==3.0.0", "uvloop==0.24.0", "aiohttp==3.14.5"],
    "temporal": ["temporalio==1.38.0"],
}
RESTATE = "1.7.12"
TEMPORAL_CLI = "1.7.0"
SERVERS = [f"temporalio-cli={TEMPORAL_CLI}", "postgresql=18.6"]


def python(side: str) -> Path:
    """A peer gets an environment of its own, on the same interpreter as cellmesh."""
    if side not in PACKAGES:
        return Path(sys.executable)
    folder, packages = FOLDER / side, PACKAGES[side]
    _install(
        folder,
        packages,
        ["uv", "venv", "--quiet", "--python", sys.executable, str(folder)],
        ["uv", "pip", "install", "--quiet", "--python", str(folder), *packages],
    )
    return folder / "bin/python"


def server(program: str) -> Path:
    folder = FOLDER / "servers"
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(folder), "--channel", "conda-forge"]
    _install(folder, SERVERS, [*create, *SERVERS])
    return folder / "bin" / program


def restate_server() -> Path:
    processor = "x64" if platform.machine() == "x86_64" else "arm64"
    folder, package = FOLDER / "restate-server", f"@restatedev/restate-server-linux-{processor}"
    pin = f"{package}@{RESTATE}"
    _install(
        folder, [pin], ["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", str(folder), pin]
    )
    return folder / "node_modules" / package / "bin/restate-server"


def _install(folder: Path, pins: list[str], *commands: list[str]) -> None:
    """The stamp is written last, so an interrupted install or a changed pin starts afresh."""
    stamp, wanted = folder / "pins.txt", "\n".join([sys.version, *pins])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing {' '.join(pins)}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    for command in commands:
        if shutil.which(command[0]) is None:
            raise BenchError(f"{command[0]} is needed to install {pins[0]}: put it on the PATH")
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise BenchError(f"{command[0]} could not install {pins[0]}: see its message above")
    stamp.write_text(wanted)
