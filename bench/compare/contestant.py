"""A running engine, which does jobs on request."""

import json
import os
import select
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench.compare import installs
from bench.compare.engines import Engine
from bench.compare.jobs import Job
from bench.rig import ROOT, BenchError, Rig, cpu_seconds, environment, process_status
from cellmesh.cell.runtime.upkeep import IDLE_SECONDS, LOOK_SECONDS

REPLY_SECONDS = 180
QUIET_SECONDS, QUIET_SHARE = 0.25, 0.1


class Contestant:
    def __init__(self, engine: Engine, rig: Rig) -> None:
        self.engine, self._rig = engine, rig
        command = [
            installs.python(engine.side),
            "-m",
            f"bench.compare.sides.{engine.side}",
            *engine.prepare(rig),
        ]
        reading, writing = os.pipe()
        self._replies = rig.enter_context(os.fdopen(reading))
        variables = environment(PYTHONPATH=str(ROOT), BENCH_REPLIES=str(writing), LANGSMITH_TRACING="false")
        with os.fdopen(writing):
            self._side = rig.spawn(*command, stdin=subprocess.PIPE, pass_fds=[writing], env=variables)
        self.versions: str = self._reply()

    def seconds(self, job: Job) -> float:
        """From the first start to the last result, by the side's own clock."""
        return float(self._timed(job))

    def settle(self) -> None:
        """Let it do what a job has left, such as archiving, now and not during the next one."""
        time.sleep(IDLE_SECONDS + 2 * LOOK_SECONDS)
        used = 0.0
        while (now := sum(cpu_seconds(each.pid) for each in self._running())) - used > (
            QUIET_SHARE * QUIET_SECONDS
        ):
            used = now
            time.sleep(QUIET_SECONDS)

    def latencies(self, job: Job) -> tuple[float, list[float]]:
        """Half the runs a second that it manages with this job, and the seconds of each run at that rate."""
        rate = job.runs / self.seconds(job) / 2
        self.settle()
        return rate, self._timed(replace(job, rate=rate))

    def _timed(self, job: Job) -> Any:
        if self._side.poll() is not None:
            raise self._rig.failure("it has exited")
        print(json.dumps(asdict(job)), file=self._side.stdin, flush=True)
        seconds, results = self._reply()
        if results != job.expected:
            wrong = next((result for result in results if result != job.expected[0]), "too few or too many")
            raise BenchError(f"a wrong result for {job}: {wrong}")
        return seconds

    def syncs(self, job: Job) -> int | None:
        """Calls of fsync and fdatasync by the engine and its servers. None without strace."""
        if shutil.which("strace") is None:
            return None
        pids = [pid for each in self._running() for pid in _with_descendants(each.pid)]
        trace = self._rig.folder / "syncs"
        flags = ["-f", "-e", "trace=fsync,fdatasync", "-e", "signal=none", "-o", trace]
        tracer = self._rig.spawn("strace", *flags, *(f"--attach={pid}" for pid in pids))
        self._rig.wait_for(tracer, "strace", lambda: all(map(_traced, pids)))
        self.seconds(job)
        tracer.terminate()
        tracer.wait()
        # A call that another thread interrupts takes two lines, and only the first has the bracket.
        return trace.read_text().count("sync(")

    def _running(self) -> list[subprocess.Popen[str]]:
        return [each for each in self._rig.processes if each.poll() is None]

    def _reply(self) -> Any:
        if not select.select([self._replies], [], [], REPLY_SECONDS)[0]:
            raise self._rig.failure(f"it gave no answer in {REPLY_SECONDS} s")
        if not (line := self._replies.readline()):
            raise self._rig.failure("it has exited")
        return json.loads(line)


def _with_descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        for listing in Path(f"/proc/{parent}/task").glob("*/children"):
            with suppress(FileNotFoundError, ProcessLookupError):
                found += map(int, listing.read_text().split())
    return found


def _traced(pid: int) -> bool:
    """Every thread of it. A process that has ended leaves nothing to wait for."""
    try:
        return all(process_status(int(thread), "TracerPid") for thread in os.listdir(f"/proc/{pid}/task"))
    except (FileNotFoundError, ProcessLookupError):
        return not Path(f"/proc/{pid}").exists()
