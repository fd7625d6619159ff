"""DBOS. Argument: the URL of its system database."""

import asyncio
import sqlite3
import sys
from contextlib import closing
from importlib.metadata import version

from dbos import DBOS

from bench.compare.jobs import Job, Shape, database_settings, serve


def add_one(x: int) -> int:
    return x + 1


add_one_step = DBOS.step()(add_one)


@DBOS.workflow()
def chain(steps: int) -> int:
    value = 0
    for _ in range(steps):
        value = add_one_step(value)
    return value


@DBOS.workflow()
async def fan_out(width: int) -> int:
    """Only an async workflow can have steps of its own under way together. A queue would be slower."""
    return sum(await asyncio.gather(*(DBOS.run_step_async(None, add_one, n) for n in range(width))))


def main(url: str) -> None:
    sqlite = url.startswith("sqlite:")
    if sqlite:
        # DBOS leaves SQLite on its slower rollback journal, but keeps the mode that a file already has.
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
            file.execute("PRAGMA journal_mode=WAL")
    engine = DBOS(config={"name": "bench", "system_database_url": url, "log_level": "WARNING"})
    DBOS.launch()
    with engine._sys_db.engine.connect() as connection:
        settings = database_settings(sqlite, lambda query: connection.exec_driver_sql(query).scalar())
    # DBOS makes its own pool the loop's default executor, which `asyncio.run` would shut down.
    loop = asyncio.new_event_loop()

    def run(job: Job) -> int:
        return chain(job.steps) if job.shape == Shape.CHAIN else loop.run_until_complete(fan_out(job.steps))

    serve(f"DBOS {version('dbos')}, {settings}", run)


if __name__ == "__main__":
    main(*sys.argv[1:])
