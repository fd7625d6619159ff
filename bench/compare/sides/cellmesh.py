"""An embedded cell. Arguments: its home, its store (empty for SQLite) and the cells that get its steps.

With `--worker` in place of cells, its own worker process runs them.
"""

import asyncio
import sys
from importlib.metadata import version

import cellmesh
from bench import shapes
from bench.compare.documents import file_of, input_of
from bench.compare.jobs import Job, serve_async


async def main(home: str, store: str, *more: str) -> None:
    cells = () if (worker := more == ("--worker",)) else more
    skills = [shapes.__file__] if worker else () if cells else shapes.SKILLS

    async def run(job: Job) -> object:
        return await shapes.output(mesh, file_of(job, cells), input_of(job))

    async with cellmesh.open(home, skills=skills, store=store or None) as mesh:
        await serve_async(f"cellmesh {version('cellmesh')}", run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
