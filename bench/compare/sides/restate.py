"""A Restate service and its client. The server is on its usual ports, in the same network namespace."""

import asyncio
from importlib.metadata import version

import aiohttp
import restate
import uvloop
from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server

from bench.compare.jobs import Job, Shape, serve_async

INGRESS, ADMIN, PORT = "http://127.0.0.1:8080", "http://127.0.0.1:9070", 9080
steps = restate.Service("steps")


def add_one(x: int) -> int:
    return x + 1


@steps.handler()
async def chain(context: restate.Context, length: int) -> int:
    value = 0
    for _ in range(length):
        value = await context.run_typed("add_one", add_one, x=value)
    return value


@steps.handler()
async def fan_out(context: restate.Context, width: int) -> int:
    branches = [context.run_typed("add_one", add_one, x=n) for n in range(width)]
    return sum([await branch for branch in branches])


async def main() -> None:
    async def post(url: str, body: object) -> object:
        async with http.post(url, json=body) as reply:
            return await reply.json()

    async def when_up(url: str, body: object) -> object:
        while True:
            try:
                return await post(url, body)
            except aiohttp.ClientError:
                await asyncio.sleep(0.2)

    async def run(job: Job) -> object:
        return await post(f"{INGRESS}/steps/{'chain' if job.shape == Shape.CHAIN else 'fan_out'}", job.steps)

    server = Server(
        restate.app([steps]), port=PORT, http=HTTPModes.http2, interface=Interfaces.ASGINL, log_enabled=False
    )
    serving = asyncio.create_task(server.serve())
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await when_up(f"{ADMIN}/deployments", {"uri": f"http://127.0.0.1:{PORT}"})
        await when_up(f"{INGRESS}/steps/chain", 1)
        await serve_async(f"Restate SDK {version('restate-sdk')}, Granian {version('granian')}", run)
    serving.cancel()


if __name__ == "__main__":
    uvloop.run(main())
