"""What the benchmarks share: a scratch folder, processes that end with it, and the report's form."""

import os
import platform
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
CELLMESH = Path(sys.executable).with_name("cellmesh")
START_SECONDS = 120


class BenchError(Exception):
    """A measurement that could not be made, or whose result was wrong."""


class Rig(ExitStack):
    """Its folder is under build/, because the temporary folder may be in memory, where a sync is free."""

    def __init__(self) -> None:
        super().__init__()
        (BUILD / "bench").mkdir(parents=True, exist_ok=True)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=BUILD / "bench")))
        self.home = self.folder / "home"
        self.processes: list[subprocess.Popen[str]] = []
        self.log = self.folder / "log"
        self._launcher: list[object] = []

    def spawn(
        self, *command: object, stop: signal.Signals = signal.SIGKILL, **options: Any
    ) -> subprocess.Popen[str]:
        with self.log.open("a") as log:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": environment()}
            process = subprocess.Popen(
                [str(part) for part in (*self._launcher, *command)],
                cwd=self.folder,
                text=True,
                **defaults | options,
            )
        self.push(process)
        self.callback(process.send_signal, stop)
        self.processes.append(process)
        return process

    def run(self, *command: object, **options: Any) -> None:
        if self.spawn(*command, **options).wait():
            raise self.failure(f"{command[0]} failed")

    def isolate(self) -> None:
        """From now on its processes share a network namespace that has only loopback."""
        as_user = os.geteuid() != 0
        script = "ip link set lo up && echo isolated && exec sleep infinity"
        holder = self.spawn("unshare", "--net", *["--map-root-user"] * as_user, "sh", "-c", script)
        self.wait_for(holder, "a network namespace", lambda: "isolated" in self.log.read_text())
        user = ["--user", "--preserve-credentials"] * as_user
        self._launcher = ["nsenter", f"--target={holder.pid}", "--net", *user]

    def failure(self, what: str) -> BenchError:
        return BenchError(f"{what}. The log ends:\n{self.log.read_text(errors='replace')[-1500:]}")

    def wait_for(self, process: subprocess.Popen[str], name: str, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"{name} did not start")
            time.sleep(0.05)

    def etcd(self) -> str:
        """Start one member with its default settings, and give its address."""
        client, peer = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        server = self.spawn(
            etcd_program(),
            "--data-dir=etcd",
            f"--listen-client-urls={client}",
            f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.wait_for(server, "etcd", lambda: "ready to serve client requests" in self.log.read_text())
        return client.replace("http", "etcd")

    def cells(self, names: Sequence[str], store: str | None = None) -> list[subprocess.Popen[str]]:
        """Start serving cells that have the benchmarks' skills, each with the label `zone=NAME`."""
        self.run(CELLMESH, "init", "--home", self.home)
        flags = ["--home", self.home, "--listen", "127.0.0.1:0", "--skills", ROOT / "bench/shapes.py"]
        (self.folder / "blobs.yaml").write_text("blobs: home/blobs")
        flags += ["--store", store, "--config", "blobs.yaml"] if store else []
        cells = [
            self.spawn(CELLMESH, "cell", "--name", name, "--topology", f"zone={name}", *flags)
            for name in names
        ]
        for cell in cells:
            self.wait_for(cell, "a cell", lambda: self.log.read_text().count(" is ready at ") >= len(cells))
        return cells


def environment(**more: str) -> dict[str, str]:
    """Without the caller's own mesh, and with bytecode cached as in any installed program."""
    dropped = ("CELLMESH_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | more


def etcd_program() -> str:
    found = shutil.which("etcd", path=BUILD / "servers/bin") or shutil.which("etcd")
    if found is None:
        raise BenchError("etcd is not installed: run .ci/servers")
    return found


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def process_status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def cpu_seconds(pid: int) -> float:
    """Of a process and those below it."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(cpu_seconds(int(each)) for each in children)


def megabytes(pid: int, *, peak: bool = False) -> float:
    return process_status(pid, "VmHWM" if peak else "VmRSS") * 1024 / 1e6


def machine() -> str:
    """Call it before the benchmark, so that the load is that of other programs."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, {memory:.0f} GiB, "
        f"Linux {platform.release()}, Python {platform.python_version()}. "
        f"An append and sync takes {_sync_ms():.2f} ms. Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _sync_ms() -> float:
    samples = []
    with Rig() as rig, (rig.folder / "probe").open("wb", buffering=0) as file:
        for _ in range(100):
            started = time.perf_counter()
            file.write(bytes(4096))
            os.fdatasync(file.fileno())
            samples.append(time.perf_counter() - started)
    return statistics.median(samples) * 1000


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is known."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def launch(main: Callable[[], None]) -> None:
    """SIGTERM unwinds as Ctrl-C does, so that no server outlives its benchmark."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
