"""Skills that print, log and fail, for worker processes."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cellmesh


@cellmesh.skill
def say(text, gate=None):
    subprocess.run(["echo", text], check=True)
    while gate and not Path(gate).exists():
        time.sleep(0.01)
    print("done with", text, end="", file=sys.stderr)


@cellmesh.skill
async def say_async(text):
    for _ in range(3):
        print(text)
        await asyncio.sleep(0.01)


@cellmesh.skill
def say_forked(text):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(print, [text])
    with ThreadPoolExecutor(1) as threads:
        threads.submit(print, text, file=sys.stderr)


@cellmesh.skill
def leak():
    secrets = cellmesh.context().secrets
    for char in secrets["token"]:
        sys.stdout.write(char)
    print("", secrets["pem"], "x" * 8190 + secrets["token"] * 500, sep="\n")
    logging.getLogger("shop").warning("using %s", secrets["token"])
    try:
        raise KeyError(secrets["token"])
    except KeyError as error:
        raise cellmesh.Rejected("no luck") from error


@cellmesh.skill
def flood(count):
    for number in range(count):
        print(number, os.urandom(40).hex())


@cellmesh.skill(process=True)
def crash_once():
    context = cellmesh.context()
    if context.attempt == 1:
        subprocess.run(["echo", "from a child"], check=True)
        context.heartbeat("the very last")
        print("about to crash")
        ctypes.string_at(0)
    return context.last_heartbeat


_both = threading.Barrier(2)


@cellmesh.skill
def write_natively(together=False):
    if together:
        _both.wait(30)
    os.write(1, f"native {cellmesh.context().secrets['token']}\n".encode())
    if together:
        _both.wait(30)
