"""Skills that misbehave, for worker processes only. They leave their traces in the current folder."""

import asyncio
import atexit
import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cellmesh

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
time.sleep(1 if Path("slow-import").exists() else 0)
atexit.register(Path("exited").touch)
EXECUTOR = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
DAEMON = "sleep 600 >/dev/null 2>&1 & echo $! >> pids"


def note(*pids):
    with open("pids", "a") as file:
        print(*pids, file=file)


def noted():
    return Path("pids").read_text().split() if Path("pids").exists() else []


def wait_for(gate):
    while not Path(gate).exists():
        time.sleep(0.01)


@cellmesh.skill
def pid(gate="."):
    Path(f"began-{cellmesh.context().node}").touch()
    wait_for(gate)
    return os.getpid()


@cellmesh.skill(process=True)
def own_pid(gate="."):
    return pid(gate)


@cellmesh.skill
def survivors():
    """Those of the noted processes that have not ended."""

    def state(pid):
        return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()

    alive = [each for each in noted() if state(each)[:1] not in ("", "Z")]
    Path("survivors").write_text(" ".join(alive))
    return alive


@cellmesh.skill
def surroundings():
    return {"environment": dict(os.environ), "secrets": dict(cellmesh.context().secrets)}


@cellmesh.skill
def die(how, times=99, gate="."):
    wait_for(gate)
    if cellmesh.context().attempt > times:
        return "survived"
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(3)
    elif how == "supervisor":
        subprocess.run(DAEMON, shell=True)
        os.kill(os.getppid(), signal.SIGKILL)
    elif how == "garbage":
        for descriptor in range(3, 64):
            _scribble(descriptor)
    elif how == "memory":  # As Linux does to the process with the highest score.
        assert Path("/proc/self/oom_score_adj").read_text().strip() == "1000"
        held = b"x" * 2**27
        os.kill(os.getpid(), signal.SIGKILL if held else 0)
    return time.sleep(600)


def _scribble(descriptor):
    try:
        os.write(descriptor, b"\xff" * 8)
    except OSError:
        return


@cellmesh.skill
def hang(how="sleep", times=99):
    """A later attempt gives the processes that are left of the earlier ones."""
    if cellmesh.context().attempt > times:
        return survivors()
    subprocess.run(DAEMON, shell=True)
    note(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    Path("hanging").touch()
    if how == "lock":
        ctypes.PyDLL(None).sleep(60)
    return time.sleep(600)


@cellmesh.skill
async def block_the_loop():
    hang()


@cellmesh.skill
def shell():
    subprocess.run(f"{DAEMON}; echo $$ >> pids; touch hanging; sleep 600", shell=True, check=True)


@cellmesh.skill
async def async_shell():
    process = await asyncio.create_subprocess_shell(f"{DAEMON}; echo $$ >> pids; touch hanging; sleep 600")
    await process.wait()


@cellmesh.skill
async def on_a_thread():
    Path("hanging").touch()
    await asyncio.to_thread(wait_for, "thread")


@cellmesh.skill
def fail_and_leave():
    if cellmesh.context().attempt > 1:
        return survivors()
    os.system(DAEMON)
    for method in ("fork", "forkserver", "spawn"):
        (child := multiprocessing.get_context(method).Process(target=time.sleep, args=(600,))).start()
        note(child.pid)
    raise cellmesh.Transient("not yet")


@cellmesh.skill
def use_executor():
    child = EXECUTOR.submit(os.getpid).result()
    if cellmesh.context().attempt == 1:
        note(child)
        raise cellmesh.Transient("not yet")
    return noted() == [str(child)]


@cellmesh.skill
def beat(times):
    for _ in range(times if cellmesh.context().attempt == 1 else 0):
        cellmesh.context().heartbeat()
        time.sleep(0.05)
    Path("beaten").touch()
    return hang(times=1)


@cellmesh.skill
def fork():
    """Both processes return."""
    child = os.fork()
    return "parent" if child and os.waitpid(child, 0) else "child"


@cellmesh.skill
def leak(threads):
    threading.stack_size(256 * 1024)
    never = threading.Event()
    for _ in range(threads):
        threading.Thread(target=never.wait).start()
    threading.stack_size(0)
    return os.getpid()


@cellmesh.skill
def squares():
    with multiprocessing.Pool(2) as pool:
        return pool.map(abs, [0, -1, -4, -9])


@cellmesh.skill
def give_up_on_child():
    (child := multiprocessing.Process(target=time.sleep, args=(600,))).start()
    child.terminate()
    child.join()
    return child.exitcode


@cellmesh.skill
async def echo(value=None):
    return value
