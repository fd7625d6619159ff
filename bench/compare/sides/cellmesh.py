"""An embedded cell. Arguments: its home, its store (empty for SQLite) and the cells that get its steps.

With `--worker` in place of cells, its own worker process runs them.
"""

import asyncio
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import cellmesh
from bench import shapes
from bench.compare.jobs import Job, Shape, serve_async


async def main(home: str, store: str, *more: str) -> None:
    cells = () if (worker := more == ("--worker",)) else more
    skills = [shapes.__file__] if worker else () if cells else shapes.SKILLS

    @cache
    def file(shape: Shape, steps: int) -> Path:
        data = shapes.chain(steps, cells) if shape == Shape.CHAIN else shapes.fan_out_over()
        return shapes.saved(data, Path(f"{shape}-{steps}.json"))

    async def run(job: Job) -> object:
        given = {"items": list(range(job.steps))} if job.shape == Shape.FAN_OUT else None
        return await shapes.output(mesh, file(job.shape, job.steps), given)

    async with cellmesh.open(home, skills=skills, store=store or None) as mesh:
        await serve_async(f"cellmesh {version('cellmesh')}", run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
