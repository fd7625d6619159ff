"""A caller of a serving cell, with the same HTTP client as Restate's. Arguments: the home and the URL."""

import subprocess
import sys
from importlib.metadata import version

import aiohttp
import uvloop

from bench.compare.documents import file_of, input_of, name_of
from bench.compare.jobs import Job, serve_async
from bench.rig import CELLMESH


async def main(home: str, url: str) -> None:
    def command(*words: object) -> str:
        return subprocess.check_output([CELLMESH, *map(str, words), "--home", home], text=True)

    async def run(job: Job) -> object:
        asked = {"workflow": name_of(job), "input": input_of(job)}
        async with http.post("/v1/runs", json=asked) as reply:
            started = await reply.json()
        async with http.get(f"/v1/runs/{started['id']}/wait") as reply:
            return (await reply.json())["output"]

    added = command("admin", "callers", "add", "bench", "--scope", "read", "--scope", "drive")
    secret = added.partition("CELLMESH_CLIENT_SECRET=")[2].split()[0]
    grant = {"grant_type": "client_credentials", "client_id": "bench", "client_secret": secret}
    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        async with http.post("/oauth/token", data=grant) as reply:
            http.headers["Authorization"] = f"Bearer {(await reply.json())['access_token']}"
        await serve_async(
            f"cellmesh {version('cellmesh')}", run, lambda job: command("publish", file_of(job))
        )


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
