"""Another process on a store, for tests to kill or freeze: `python -m ... ROLE ADDRESS NAME`."""

import asyncio
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys

from cellmesh.journal.store.addresses import open_store
from cellmesh.journal.store.contract import Created, Modified, Put, StoreError


def say(*words):
    print(*words, flush=True)


async def append(store, name):
    """Ten runs commit pairs of keys without end, and print each pair that is acknowledged."""

    async def run(number):
        for step in itertools.count():
            key = f"{name}/{number}/{step}"
            if await store.commit([Put(f"{key}/a", bytes(1500)), Put(f"{key}/b", b"")]):
                say(key)

    await asyncio.gather(*map(run, range(10)))


async def count(store, name):
    for _ in range(25):
        while True:
            item = await store.get(name)
            value, modified = (int(item.value), item.modified) if item else (0, 0)
            if await store.commit([Put(name, b"%d" % (value + 1))], [Modified(name, modified)]):
                break


async def hold(store, name):
    """Own a key. On a line of input, try a write that is fenced by it."""
    lease = await store.grant(2)
    epoch = await store.commit([Put(name, b"", lease.id)])
    say("holding")
    await asyncio.to_thread(sys.stdin.readline)
    say(await store.commit([Put("late", b"")], [Created(name, epoch)]), lease.renew(name, b"", epoch))


async def hold_long_and_fork(store, name):
    lease = await store.grant(3600)
    await store.commit([Put(name, b"", lease.id)])
    if os.fork() == 0:
        os.read(0, 1)
        os._exit(0)
    say("holding")
    await asyncio.to_thread(sys.stdin.readline)


async def fork(store, name):
    """Start children in each of the usual ways, while commits are in flight."""

    def start_children():
        for _ in range(10):
            subprocess.run(["true"], check=True)
            subprocess.run(["true"], check=True, preexec_fn=os.getpid)
            child = multiprocessing.get_context("fork").Process(target=os._exit, args=(0,))
            child.start()
            child.join()

    lease = await store.grant(30)
    revision = await store.commit([Put(name, b"", lease.id)])
    children = asyncio.ensure_future(asyncio.to_thread(start_children))
    while not children.done():
        revision = lease.renew(name, b"", await store.commit([Put(name, b"")], [Modified(name, revision)]))
    await children
    say((await store.get(name)).modified == revision)


async def outgrow(store, name):
    """Write until the system refuses to grow a file, then go on without that limit."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        for step in itertools.count():
            await store.commit([Put(f"{name}/{step}", bytes(100_000))])
    except StoreError as error:
        say(step, type(error).__name__, error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    await store.commit([Put("after", b"")])


async def main(role, address, name):
    store = await open_store(address)
    await globals()[role](store, name)
    await store.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
