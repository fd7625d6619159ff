"""A caller of a serving cell, with the same HTTP client as Restate's. Arguments: the home and the URL."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import aiohttp
import uvloop

from bench import shapes
from bench.compare.jobs import Job, Shape, serve_async
from bench.rig import CELLMESH


async def main(home: str, url: str) -> None:
    def command(*words: object) -> str:
        return subprocess.check_output([CELLMESH, *map(str, words), "--home", home], text=True)

    def publish(name: str, job: Job) -> None:
        data = shapes.chain(job.steps) if job.shape == Shape.CHAIN else shapes.fan_out_over()
        data["metadata"]["name"] = name
        command("publish", shapes.saved(data, Path(f"{name}.json")))

    async def run(job: Job) -> object:
        given = {"items": list(range(job.steps))} if job.shape == Shape.FAN_OUT else None
        async with http.post("/v1/runs", json={"workflow": name_of(job), "input": given}) as reply:
            started = await reply.json()
        async with http.get(f"/v1/runs/{started['id']}/wait") as reply:
            return (await reply.json())["output"]

    added = command("admin", "callers", "add", "bench", "--scope", "read", "--scope", "drive")
    secret = added.partition("CELLMESH_CLIENT_SECRET=")[2].split()[0]
    grant = {"grant_type": "client_credentials", "client_id": "bench", "client_secret": secret}
    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        async with http.post("/oauth/token", data=grant) as reply:
            http.headers["Authorization"] = f"Bearer {(await reply.json())['access_token']}"
        await serve_async(f"cellmesh {version('cellmesh')}", run, lambda job: publish(name_of(job), job))


def name_of(job: Job) -> str:
    return f"{job.shape}-{job.steps}"


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
