"""The skills that the cells serve. Put your own here."""

import cellmesh


@cellmesh.skill
def greet(name: str) -> str:
    return f"Hello, {name}, from {cellmesh.context().cell}"
