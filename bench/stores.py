"""Commits per second of a store alone, and how soon one SQLite process notices another.

python -m bench.stores [ADDRESS]    # a scratch SQLite file by default
"""

import asyncio
import os
import secrets
import statistics
import sys
import tempfile
import time
from contextlib import aclosing

import uvloop

from cellmesh.journal.store.addresses import StoreOptions, open_store
from cellmesh.journal.store.contract import Created, DeletePrefix, Put, Store

ENTRY = bytes(1500)


def sync_ms(folder: str) -> float:
    with open(f"{folder}/probe", "wb", buffering=0) as file:
        started = time.perf_counter()
        for _ in range(500):
            file.write(ENTRY)
            os.fsync(file.fileno())
        return (time.perf_counter() - started) * 1000 / 500


async def commits_per_second(store: Store, runs: int, steps: int) -> float:
    """Each commit has the shape of a step: fenced by an owner key, and appending one entry."""
    root = f"bench/{secrets.token_hex(4)}/"

    async def run(prefix: str) -> None:
        owner = Created(f"{prefix}/owner", await store.commit([Put(f"{prefix}/owner", b"")]) or 0)
        for step in range(steps):
            key = f"{prefix}/{step:08}"
            if not await store.commit([Put(key, ENTRY)], [owner, Created(key, 0)]):
                raise RuntimeError(f"{key} was refused")

    started = time.perf_counter()
    await asyncio.gather(*(run(root + secrets.token_hex(16)) for _ in range(runs)))
    elapsed = time.perf_counter() - started
    await store.commit([DeletePrefix(root)])
    return runs * steps / elapsed


async def death_noticed_ms(store: Store, address: str) -> float:
    holder = await asyncio.create_subprocess_exec(sys.executable, __file__, address, "hold")
    async with aclosing(store.watch("bench/holder")) as watch:
        while not (await anext(watch)).items:
            pass
        await asyncio.sleep(secrets.randbelow(100) / 1000)
        holder.kill()
        started = time.perf_counter()
        await anext(watch)
        elapsed = time.perf_counter() - started
    await holder.wait()
    return elapsed * 1000


async def main(address: str | None = None, role: str | None = None) -> None:
    if address and role == "hold":
        store = await open_store(address)
        await store.commit([Put("bench/holder", b"", (await store.grant(60)).id)])
        await asyncio.sleep(60)
        return
    with tempfile.TemporaryDirectory() as folder:
        scratch = f"{folder}/store.db"
        store = await open_store(address or scratch, StoreOptions.from_environment())
        print(f"a bare write and sync: {sync_ms(folder):.2f} ms")
        print(f"one run: {1000 / await commits_per_second(store, 1, 2000):.2f} ms a commit")
        print(f"50 runs: {await commits_per_second(store, 50, 200):,.0f} commits/s")
        if not address:
            delays = [await death_noticed_ms(store, scratch) for _ in range(10)]
            print(
                f"kill -9 to watcher: median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms"
            )
        await store.close()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
