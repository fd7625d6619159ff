"""LangGraph, with each checkpoint written before the next step. Argument: the URL of its database."""

import operator
import sqlite3
import sys
import uuid
from importlib.metadata import version
from typing import Annotated, TypedDict

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from bench.compare.jobs import Job, Shape, database_settings, serve


class Count(TypedDict):
    steps: int
    result: int


class Gathered(Count):
    values: Annotated[list[int], operator.add]


def chain() -> StateGraph:
    """A loop, because a checkpoint grows with the number of nodes."""
    return (
        StateGraph(Count)
        .add_node("add_one", lambda state: {"result": state["result"] + 1})
        .add_edge(START, "add_one")
        .add_conditional_edges(
            "add_one", lambda state: END if state["result"] == state["steps"] else "add_one"
        )
    )


def fan_out() -> StateGraph:
    return (
        StateGraph(Gathered)
        .add_node("add_one", lambda x: {"values": [x + 1]})
        .add_node("total", lambda state: {"result": sum(state["values"])})
        .add_conditional_edges(START, lambda state: [Send("add_one", n) for n in range(state["steps"])])
        .add_edge("add_one", "total")
    )


def checkpointer(url: str) -> tuple[BaseCheckpointSaver, str]:
    if url.startswith("sqlite:"):
        file = sqlite3.connect(url.removeprefix("sqlite:///"), check_same_thread=False)
        saver = SqliteSaver(file)
        saver.setup()
        return saver, database_settings(True, lambda query: file.execute(query).fetchone()[0])
    options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
    pool = ConnectionPool(url, kwargs=options, max_size=20, open=True)
    saver = PostgresSaver(pool)
    saver.setup()
    with pool.connection() as connection:
        return saver, database_settings(
            False, lambda query: next(iter(connection.execute(query).fetchone().values()))
        )


def main(url: str) -> None:
    saver, settings = checkpointer(url)
    graphs = {Shape.CHAIN: chain().compile(saver), Shape.FAN_OUT: fan_out().compile(saver)}

    def run(job: Job) -> int:
        config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": job.steps + 10}
        return graphs[job.shape].invoke({"steps": job.steps, "result": 0}, config, durability="sync")[
            "result"
        ]

    serve(f"LangGraph {version('langgraph')}, {settings}", run)


if __name__ == "__main__":
    main(*sys.argv[1:])
