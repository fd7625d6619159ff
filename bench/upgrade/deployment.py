"""Three cells with a home each, a root's home and one etcd, worked through the command line."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from bench.rig import CELLMESH, BenchError, Rig, environment, free_port
from tests.support.etcd import Etcd
from tests.support.released import unpack

CELLS = {"low": "public", "mid": "confidential", "high": "secret"}
SKILLS = Path(__file__).with_name("skills.py")


class Deployment:
    def __init__(self, rig: Rig, shares_blobs: bool) -> None:
        self.rig, self.folder = rig, rig.folder
        self.etcd = rig.enter_context(Etcd(rig.folder / "etcd"))
        self.urls = {name: f"http://127.0.0.1:{free_port()}" for name in CELLS}
        self.cells: dict[str, subprocess.Popen[str]] = {}
        self.env = environment(
            CELLMESH_HOME="root", CELLMESH_STORE=self.etcd.address, UPGRADE_FOLDER=str(rig.folder)
        )
        if shares_blobs:
            self.name_blobs()
        source = unpack(1, rig.folder)
        rig.run("uv", "sync", "--quiet", "--frozen", "--no-dev", "--project", source)
        self.old = self.program = source / ".venv/bin/cellmesh"

    def name_blobs(self) -> None:
        self.env["CELLMESH_BLOBS"] = str(self.folder / "blobs")

    def install_the_new_version(self) -> None:
        self.program = CELLMESH

    def __call__(self, *arguments: object, program: Path | None = None, refusal: str | None = None) -> str:
        """What a command prints. It must succeed, or else fail with the `refusal` in its message."""
        command = list(map(str, (program or self.program, *arguments)))
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        said = done.stdout + done.stderr
        if bool(done.returncode) != bool(refusal) or (refusal or "") not in " ".join(said.split()):
            raise BenchError(f"`{' '.join(command[:4])}` ended with {done.returncode}:\n{said}")
        return said if refusal else done.stdout

    def json(self, *arguments: object) -> Any:
        return json.loads(self(*arguments, "--json"))

    def configure(self, **settings: object) -> None:
        (self.folder / "cell.yaml").write_text(json.dumps({"drain_seconds": 1, "lease_ttl": 5} | settings))

    def cell_options(self, name: str) -> list[object]:
        return ["--home", name, "--name", name, "--config", "cell.yaml"]

    def start_cells(self) -> None:
        rig = self.rig
        ready = rig.log.read_text().count(" is ready at ") + len(CELLS)
        for name, url in self.urls.items():
            options = [*self.cell_options(name), "--skills", SKILLS, "--listen", url.removeprefix("http://")]
            self.cells[name] = rig.spawn(self.program, "cell", *options, env=self.env, stop=signal.SIGTERM)
        for cell in self.cells.values():
            rig.wait_for(cell, "a cell", lambda: rig.log.read_text().count(" is ready at ") >= ready)

    def stop_cells(self) -> None:
        """One is killed, so that its lease is still there for the upgrade."""
        for name, cell in self.cells.items():
            cell.send_signal(signal.SIGKILL if name == "mid" else signal.SIGTERM)
        for cell in self.cells.values():
            cell.wait()

    def clear_etcd(self) -> None:
        """Defragment it, and put a snapshot in place of its files."""
        etcd, member, snapshot = self.etcd, self.etcd.members[0], str(self.folder / "cleared.db")
        etcd.control("defrag", "--cluster")
        etcd.control("snapshot", "save", snapshot)
        data, cluster = self.folder / "etcd" / member.name, f"{member.name}={member.peer_url}"
        options = [f"--name={member.name}", f"--initial-cluster={cluster}"]
        options += [f"--initial-advertise-peer-urls={member.peer_url}", f"--data-dir={data}.new"]
        etcd.control("snapshot", "restore", snapshot, *options)
        etcd.kill()
        shutil.rmtree(data)
        Path(f"{data}.new").rename(data)
        etcd.start()
