"""A job as cellmesh takes it, embedded or over HTTP: a document and an input."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bench import shapes
from bench.compare.jobs import Job, Shape


def name_of(job: Job) -> str:
    return f"{job.shape}-{job.steps}"


@cache
def file_of(job: Job, cells: Sequence[str] = ()) -> Path:
    """Written in the current folder. With `cells`, the steps of a chain go to them in turn."""
    data = shapes.chain(job.steps, cells) if job.shape == Shape.CHAIN else shapes.fan_out_over()
    data["metadata"]["name"] = name_of(job)
    return shapes.saved(data, Path(f"{name_of(job)}.json"))


def input_of(job: Job) -> object:
    return {"items": list(range(job.steps))} if job.shape == Shape.FAN_OUT else None
