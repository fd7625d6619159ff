"""Bare etcd transactions, one after another, each as big as the commit of one step of a chain."""

import asyncio
import secrets
import statistics
import sys
from pathlib import Path

import grpc
from aetcd import rpc

import cellmesh
from bench import shapes
from bench.compare.jobs import Job, serve_async


async def step_bytes(home: str, store: str, kv: rpc.KVStub) -> int:
    """Read from a real run, so that the yardstick follows the journal's format."""
    async with cellmesh.open(home, skills=shapes.SKILLS, store=store) as mesh:
        await shapes.output(mesh, shapes.saved(shapes.chain(20), Path("chain.json")))
    journals = await kv.Range(rpc.RangeRequest(key=b"cellmesh/journal/", range_end=b"cellmesh/journal0"))
    return statistics.median_low(len(pair.value) for pair in journals.kvs)


async def main(home: str, store: str) -> None:
    async def run(job: Job) -> int:
        """Like a step's, each transaction checks an owner's key and that its own key is new."""
        prefix, landed = f"bare/{secrets.token_hex(16)}", 0
        for step in range(job.steps):
            key = f"{prefix}/{step:010}".encode()
            request = rpc.TxnRequest()
            request.compare.add(key=b"bare/owner", target=rpc.Compare.CREATE, create_revision=fence)
            request.compare.add(key=key, target=rpc.Compare.CREATE, create_revision=0)
            request.success.add(request_put=rpc.PutRequest(key=key, value=value))
            landed += (await kv.Txn(request)).succeeded
        return landed

    target = store.removeprefix("etcd://")
    async with grpc.aio.insecure_channel(target, options=[("grpc.enable_http_proxy", 0)]) as channel:
        kv = rpc.KVStub(channel)
        value = secrets.token_bytes(await step_bytes(home, store, kv))
        fence = (await kv.Put(rpc.PutRequest(key=b"bare/owner"))).header.revision
        version = (await rpc.MaintenanceStub(channel).Status(rpc.StatusRequest())).version
        await serve_async(f"etcd {version}, grpcio {grpc.__version__}, {len(value):,} bytes each", run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
