import enum
import gc
import math
import os
import sys
import threading

import pytest

import cellmesh
from cellmesh.executors.functions.loading import SkillError
from tests.support.journals import unpacked
from tests.support.runs import opened, run

ONE = "nodes: {a: {type: skill, skill: give}}"


def giving(value):
    return [cellmesh.skill(name="give")(lambda: value)]


class Colour(enum.StrEnum):
    RED = "red"


async def test_a_value_has_the_same_type_live_and_stored(tmp_path):
    value = [2**80, 1.0, (1, 2), -0.0, Colour.RED, {"b": 1, "a": True}, "\0é😀"]
    expected = [2**80, 1.0, [1, 2], -0.0, "red", {"b": 1, "a": True}, "\0é😀"]
    live = await run(tmp_path, ONE, giving(value))
    async with opened(tmp_path) as bench:
        stored = await bench.client.get(live.id)
    assert repr(live.output) == repr(stored.output) == repr({"a": expected})


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"x": [math.nan]}, "NaN at ['x'][0]"),
        (math.inf, "infinity"),
        (object(), "object"),
        ("\ud800", "lone surrogate"),
        (looped(), "contains itself"),
        ("x" * (16 * 2**20 + 1), "limit of 16,777,216"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_result_that_is_not_json_fails_its_step_by_name(tmp_path, value, cause):
    ended = await run(tmp_path, ONE, giving(value))
    assert ended.status == "failed"
    assert ended.error.startswith("a: the skill 'give'") and cause in ended.error


async def test_a_five_megabyte_result_goes_to_the_blob_store(tmp_path, no_upkeep):
    text = """
        nodes:
          a: {type: skill, skill: give}
          b: {type: skill, skill: size, input: {text: "${{ nodes.a }}"}}
        edges: [{from: a, to: b}]
    """
    skills = [*giving(os.urandom(2_500_000).hex()), cellmesh.skill(name="size")(lambda text: len(text))]
    assert (await run(tmp_path, text, skills)).output == {"b": 5_000_000}
    stored = sum(file.stat().st_size for file in (tmp_path / "home/blobs").rglob("*"))
    assert 2_500_000 < stored < 3_500_000
    assert (tmp_path / "home/store.db").stat().st_size < 1_000_000


async def test_a_skill_that_changes_its_arguments_changes_nothing_else(tmp_path):
    def spoil(items):
        items.clear()

    text = """
        metadata: {name: flow, output: "${{ input }}"}
        nodes: {a: {type: skill, skill: spoil, input: {items: "${{ input }}"}}}
    """
    assert (await run(tmp_path, text, [spoil], [1, 2])).output == [1, 2]


async def test_sync_and_async_skills_see_their_context(tmp_path):
    def plain():
        step = cellmesh.context()
        return [step.run, step.node, step.attempt, step.cell, step.cancelled.is_set()]

    async def waiting():
        return plain()

    text = "nodes: {a: {type: skill, skill: plain}, b: {type: skill, skill: waiting}}"
    ended = await run(tmp_path, text, [plain, waiting])
    assert ended.output == {name: [ended.id, name, 1, "local", False] for name in "ab"}
    with pytest.raises(RuntimeError, match="only inside a skill"):
        cellmesh.context()


def leave():
    sys.exit(3)


async def leave_async():
    sys.exit(3)


def exhausted():
    return next(iter(()))


@pytest.mark.parametrize("function", [leave, leave_async, exhausted])
async def test_no_exception_of_a_skill_ends_more_than_its_step(tmp_path, function):
    text = f"nodes: {{a: {{type: skill, skill: {function.__name__}}}}}"
    assert (await run(tmp_path, text, [function])).status == "failed"


async def test_two_skills_cannot_share_a_name(tmp_path):
    with pytest.raises(SkillError, match="two skills are named 'give'"):
        await run(tmp_path, ONE, [*giving(1), *giving(2)])


async def test_a_secret_fails_a_result_and_is_masked_in_an_error(tmp_path, monkeypatch):
    def leak():
        return {"token": cellmesh.context().secrets["token"]}

    def shout():
        raise OSError(f"GET /?token={cellmesh.context().secrets['token']}")

    monkeypatch.setenv("TOKEN", "s3cret-value")
    (tmp_path / "cell.yaml").write_text("secrets: {token: {env: TOKEN}}")
    async with opened(tmp_path, [leak, shout], config=tmp_path / "cell.yaml") as bench:
        ended = await bench.run("""
            nodes: {a: {type: skill, skill: leak}, b: {type: skill, skill: shout}}
            edges: [{from: a, to: b, case: error}]
        """)
        assert "token=***" in ended.error
        assert b"s3cret" not in unpacked(await bench.client.export(ended.id))


async def test_sync_skills_that_block_never_hold_up_each_other(tmp_path):
    barrier = threading.Barrier(40)
    text = "nodes: {each: {type: parallel, over: input, body: {nodes: {a: {type: skill, skill: meet}}}}}"
    meet = cellmesh.skill(name="meet")(lambda: barrier.wait(60))
    async with opened(tmp_path, [meet]) as bench:
        for _ in range(3):
            assert (await bench.run(text, [0] * 40)).status == "completed"


async def test_an_async_skill_behind_a_plain_wrapper_is_awaited(tmp_path):
    async def inner():
        return cellmesh.context().node

    assert (await run(tmp_path, ONE, [cellmesh.skill(name="give")(lambda: inner())])).output == {"a": "a"}


async def test_what_a_run_held_is_freed_without_the_garbage_collector(tmp_path):
    def plain():
        return 1

    async def waiting():
        return 2

    text = "nodes: {a: {type: skill, skill: plain}, b: {type: skill, skill: waiting}}"
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        assert (await run(tmp_path, text, [plain, waiting])).output == {"a": 1, "b": 2}
        gc.collect()
        assert not {"Attempt", "Driver"} & {type(each).__name__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
