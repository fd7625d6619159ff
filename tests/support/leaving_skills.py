"""Skills that fail, or are cancelled, while something that they started is still about to book."""

import asyncio
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cellmesh

TASKS = []


def note(event):
    with open("events", "a") as file:
        file.write(f"{event}\n")


def book(seconds=0.3):
    Path("began").touch()
    time.sleep(seconds)
    note("booked")


async def book_later(seconds=0.3):
    await asyncio.sleep(seconds)
    note("booked")


async def fail():
    raise cellmesh.Uncertain("no answer")


@cellmesh.lifespan
def pools():
    with ThreadPoolExecutor(1) as threads, ProcessPoolExecutor(1) as processes:
        yield {"threads": threads, "processes": processes}


@cellmesh.skill
async def leave(how):
    if how == "gather":
        await asyncio.gather(book_later(600), fail())
    elif how in ("task", "endless"):
        TASKS.append(asyncio.create_task(book_later(0.3 if how == "task" else 600)))
    elif how == "thread":
        threading.Thread(target=lambda: threading.Thread(target=book).start()).start()
    elif how == "submit":
        pools.value["threads"].submit(book)
        pools.value["threads"].submit(book)
        while not Path("began").exists():
            await asyncio.sleep(0.01)
    else:
        await asyncio.get_running_loop().run_in_executor(pools.value.get(how), book, 1)
    await fail()


@cellmesh.skill
def undo():
    note("undone")


@cellmesh.skill
def pid():
    return os.getpid()
