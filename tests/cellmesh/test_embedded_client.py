import json

import pytest

import cellmesh
from tests.support.runs import until


def workflow(node, **metadata):
    return {"cellmesh": 1, "metadata": {"name": "lacking", **metadata}, "nodes": {"step": node}}


GREET = {"type": "skill", "skill": "greet"}


def greet():
    return "hello"


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (workflow(GREET), "step: .*the skill 'greet'"),
        (workflow({"type": "tool", "tool": "shop.pay"}), "the tool 'shop.pay'"),
        (workflow({"type": "agent", "model": "small", "prompt": "Hi"}), "the model 'small'"),
        (workflow({"type": "subgraph", "workflow": "inner"}), "the skill 'greet'"),
        (workflow(GREET, placement={"topology": {"region": "eu"}}), "no coordinator.*1 topology"),
    ],
)
async def test_a_wait_that_could_never_end_names_what_is_missing(tmp_path, document, named):
    async with cellmesh.open(tmp_path) as mesh:
        await mesh.publish(workflow(GREET, name="inner"))
        run = await mesh.start(document)
        with pytest.raises(cellmesh.Invalid, match=f"{named}.*skills=, config= or topology="):
            await mesh.wait(run.id)


def test_the_run_is_kept_and_goes_on_once_the_skill_is_given(tmp_path):
    with cellmesh.open(tmp_path) as mesh:
        run = mesh.start(workflow(GREET))
        with pytest.raises(cellmesh.Invalid, match="greet"):
            mesh.wait(run.id)
        assert mesh.wait(run.id, timeout=0).steps[0].state == "unplaced"
    with cellmesh.open(tmp_path, skills=[greet]) as mesh:
        assert mesh.wait(run.id).output == {"step": "hello"}


async def test_where_other_cells_come_and_go_the_step_waits_for_one(tmp_path):
    config = tmp_path / "cell.yaml"
    config.write_text("name: other\n")
    async with cellmesh.open(tmp_path / "home", config=config):
        pass
    async with cellmesh.open(tmp_path / "home") as mesh:
        run = await mesh.start(workflow(GREET, timeout="1s"))
        assert "timeout" in (await mesh.wait(run.id)).error


async def test_a_step_that_backs_off_shows_the_attempt_that_failed(tmp_path):
    def greet():
        raise cellmesh.Transient("not now")

    async with cellmesh.open(tmp_path, skills=[greet]) as mesh:
        run = await mesh.start(workflow(GREET | {"retry": {"attempts": 2, "backoff": "1h"}}))

        async def sleeping():
            return [step for step in (await mesh.get(run.id)).steps if step.state == "sleeping"]

        assert (await until(sleeping))[0].attempt == 1


async def test_an_input_that_defaults_would_blow_up_is_refused_by_field(tmp_path):
    inputs = {"items": {"properties": {"a": {"default": [0] * 9_999}}}}
    async with cellmesh.open(tmp_path, skills=[greet]) as mesh:
        with pytest.raises(cellmesh.Invalid, match="defaults add more") as refusal:
            await mesh.start(workflow(GREET, inputs=inputs), [{}] * 101)
    assert refusal.value.field == "input"


async def test_each_start_takes_its_file_as_it_is_then(tmp_path):
    file = tmp_path / "flow.json"
    async with cellmesh.open(tmp_path / "home", skills=[greet]) as mesh:
        for name in ("one", "one", "two"):
            file.write_text(text := json.dumps(workflow(GREET, name=name)))
            assert (await mesh.start(file)).workflow == name
        for spoilt in (text + "]", text[:-1]):
            file.write_text(spoilt)
            with pytest.raises(cellmesh.DocumentError):
                await mesh.start(file)
        file.unlink()
        with pytest.raises(cellmesh.DocumentError):
            await mesh.start(file)
