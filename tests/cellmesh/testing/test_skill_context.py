import pytest

import cellmesh
from cellmesh import testing


@cellmesh.lifespan
def database():
    yield "real"


@cellmesh.skill
def export():
    step = cellmesh.context()
    for row in range(step.last_heartbeat or 0, 3):
        step.heartbeat(row + 1)
    (file := step.folder / "rows").write_text(f"{database.value} {step.secrets['token']} {step.effect_key}")
    return file


def test_a_skill_is_called_alone():
    with testing.context(secrets={"token": "t"}, last_heartbeat=1, lifespans={database: "fake"}) as step:
        file = export()
        assert (file.read_text(), step.heartbeats) == (f"fake t {step.effect_key}", [2, 3])
    assert not file.exists()
    with pytest.raises(RuntimeError, match="only inside a skill"):
        cellmesh.context()


async def test_an_async_skill_sees_it_too():
    async def attempt():
        return cellmesh.context().attempt, cellmesh.context().cancelled.is_set()

    with testing.context(attempt=3) as step:
        step.cancelled.set()
        assert await attempt() == (3, True)
