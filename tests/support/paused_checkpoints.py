"""Pausing SQLite inside its checkpoints, so as to bring the WAL-reset race about.

The race needs three things in order: a checkpoint is about to begin, and the log has been copied in full; it
reads the log's header; another connection commits, which starts the log afresh. The checkpoint then marks
frames of the new log as copied, and later checkpoints skip them.

A third pause is in the checkpoint that the last connection makes as it closes.

The pauses are hooks on the methods of the database file. SQLite itself is not changed.
"""

import _sqlite3
import asyncio
import ctypes
import runpy
import socket
import sqlite3
from contextlib import asynccontextmanager, closing
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_int64, c_void_p

PAUSE_SECONDS = 0.3
"""The longest pause. A commit that has not got through by then is being kept out."""

FILE_POINTER = 7
METHODS, LOCK, SHM_LOCK, UNFETCH = 19, 7, 14, 18
"""The size of `sqlite3_io_methods` in pointers, and the places of three methods in it."""
TAKE_CHECKPOINT_LOCK = (1, 1, 2 | 8)
EXCLUSIVE = 4
Lock = CFUNCTYPE(c_int, c_void_p, c_int)
ShmLock = CFUNCTYPE(c_int, c_void_p, c_int, c_int, c_int)
Unfetch = CFUNCTYPE(c_int, c_void_p, c_int64, c_void_p)
Opened = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


def library():
    """The SQLite of this Python, or None if its functions are hidden."""
    found = ctypes.CDLL(getattr(_sqlite3, "__file__", None))
    return found if hasattr(found, "sqlite3_auto_extension") else None


def is_sound(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@asynccontextmanager
async def pausing(folder, script, commit):
    """Gives a script that does what `script` does, and a list of its pauses. `commit` is called in each."""
    pauses, commits = [], []

    async def paused(reader, writer):
        pauses.append((await reader.readline()).decode().strip())
        commits.append(asyncio.ensure_future(commit()))
        await asyncio.wait(commits, timeout=PAUSE_SECONDS)
        writer.close()

    async with await asyncio.start_server(paused, "127.0.0.1", 0) as server:
        port, wrapper = server.sockets[0].getsockname()[1], folder / "paused.py"
        wrapper.write_text(f"import runpy\nrunpy.run_path({__file__!r})['run']({port}, {str(script)!r})\n")
        yield wrapper, pauses
    await asyncio.gather(*commits)


def run(port, script):
    sqlite, kept, checkpointing = library(), [], set()
    sqlite.sqlite3_file_control.argtypes = (c_void_p, c_char_p, c_int, c_void_p)

    def pause(place):
        with socket.create_connection(("127.0.0.1", port)) as test:
            test.sendall(f"{place}\n".encode())
            test.recv(1)

    def opened(connection, *_):
        file = POINTER(POINTER(c_void_p * METHODS))()
        sqlite.sqlite3_file_control(connection, b"main", FILE_POINTER, byref(file))
        methods = (c_void_p * METHODS)(*file[0][0])
        lock, shm_lock, unfetch = Lock(methods[LOCK]), ShmLock(methods[SHM_LOCK]), Unfetch(methods[UNFETCH])

        def locking(handle, level):
            failure = lock(handle, level)
            if level == EXCLUSIVE and not failure:
                pause("closing")
            return failure

        def shm_locking(handle, *request):
            if request == TAKE_CHECKPOINT_LOCK:
                pause("before")
                checkpointing.add(handle)
            else:
                checkpointing.discard(handle)
            return shm_lock(handle, *request)

        def unfetching(handle, *region):
            """A checkpoint calls this just after it has read a header that is new to it."""
            if handle in checkpointing:
                pause("header read")
            return unfetch(handle, *region)

        hooks = {LOCK: Lock(locking), SHM_LOCK: ShmLock(shm_locking), UNFETCH: Unfetch(unfetching)}
        for place, hook in hooks.items():
            methods[place] = ctypes.cast(hook, c_void_p)
        kept.append((methods, hooks))
        file[0] = ctypes.pointer(methods)
        return 0

    kept.append(Opened(opened))
    sqlite.sqlite3_auto_extension(kept[0])
    runpy.run_path(script, run_name="__main__")
