"""A Temporal worker and its client. Arguments: the server's address, and `local` for local activities."""

import asyncio
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.metadata import version

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from bench.compare.jobs import Job, Shape, serve_async

SLOTS = 100
"""The SDK's default number of activities at once."""


@activity.defn
def add_one(x: int) -> int:
    return x + 1


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, chained: bool, steps: int, local: bool) -> int:
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        limit = timedelta(minutes=1)
        if not chained:
            branches = (execute(add_one, n, start_to_close_timeout=limit) for n in range(steps))
            return sum(await asyncio.gather(*branches))
        value = 0
        for _ in range(steps):
            value = await execute(add_one, value, start_to_close_timeout=limit)
        return value


async def main(address: str, mode: str = "") -> None:
    async def run(job: Job) -> int:
        arguments = [job.shape == Shape.CHAIN, job.steps, mode == "local"]
        return await client.execute_workflow(
            Steps.run, args=arguments, id=str(uuid.uuid4()), task_queue="bench"
        )

    client = await Client.connect(address)
    async with Worker(
        client,
        task_queue="bench",
        workflows=[Steps],
        activities=[add_one],
        activity_executor=ThreadPoolExecutor(SLOTS),
        # The sandbox imports the workflow's module again for every run, which is no cost of durability.
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        await serve_async(f"Temporal SDK {version('temporalio')}", run)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
