import cellmesh


@cellmesh.skill
async def earliest_finish(seconds: float, parents: list[float]) -> float:
    return max(parents, default=0) + seconds
