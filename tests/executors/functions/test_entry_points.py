"""Skills as users run them: through `run`, a serving cell and `open`."""

import textwrap

import pytest

import cellmesh
from tests.support.cli import Cli
from tests.support.runs import opened, write

STEPS = """
    import asyncio, dataclasses, datetime, pathlib
    import cellmesh
    from .rates import VAT

    @dataclasses.dataclass
    class Order:
        sku: str
        count: int

    @cellmesh.lifespan
    async def ledger():
        lines = [VAT]
        yield lines
        with pathlib.Path(__file__).with_name("closed").open("a") as file:
            file.write(repr(lines))

    @cellmesh.skill
    def make() -> Order:
        return Order("pen", 2)

    @cellmesh.skill
    def price(order: Order) -> int:
        return order.count * ledger.value[0]

    @cellmesh.skill
    def fetch(form):
        if cellmesh.context().attempt == 1:
            waits = [0.01, "0.01", None, datetime.timedelta(milliseconds=10)]
            raise cellmesh.Transient("slow down", retry_after=waits[form])
        return "fetched"

    @cellmesh.skill
    def noted():
        error = PermissionError("the ledger is read-only")
        error.add_note("in row 7")
        raise error

    async def pay(kind):
        ledger.value.append(kind)
        raise getattr(cellmesh, kind)("the bank did not confirm")

    @cellmesh.skill
    async def pay_all(kind):
        async with asyncio.TaskGroup() as group:
            group.create_task(pay(kind))
"""
ORDER = """
    metadata: {name: flow, output: "${{ [nodes.make, nodes.price] }}"}
    nodes:
      make: {type: skill, skill: make}
      price: {type: skill, skill: price, input: {order: "${{ nodes.make }}"}}
    edges: [{from: make, to: price}]
"""
MISSPELT = "nodes: {a: {type: skill, skill: make}, b: {type: skill, skill: price, input: {ordre: 1}}}"
REFUSAL = "b: the skill 'price' has no argument 'ordre' (did you mean 'order'?)"
PROCESS = "import cellmesh\n@cellmesh.skill\ndef process(): ..."


@pytest.fixture
def shop(tmp_path):
    (folder := tmp_path / "shop").mkdir()
    for name, text in {"__init__": "", "rates": "VAT = 19", "steps": STEPS}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return folder


def test_run_gives_typed_skills_in_a_package_their_lifespan(tmp_path, shop):
    ended = Cli(tmp_path).json("run", write(tmp_path, ORDER), "--skills", "shop/steps.py")
    assert ended["output"] == [{"sku": "pen", "count": 2}, 38]
    assert (shop / "closed").read_text() == "[19]"


def test_a_serving_cell_does_the_same_and_lets_start_refuse_a_wrong_argument(tmp_path, shop):
    cli = Cli(tmp_path)
    cli("init")
    with cli.spawn("cell", "--listen", "127.0.0.1:0", "--skills", "shop.steps") as cell:
        cell.wait_for("127.0.0.1")
        run = cli("start", write(tmp_path, ORDER)).stdout.strip()
        assert cli.json("wait", run)["output"] == [{"sku": "pen", "count": 2}, 38]
        assert REFUSAL in cli("start", write(tmp_path, MISSPELT), status=2).stderr
        assert cell.signal(15) == 0
    assert (shop / "closed").read_text() == "[19]"


async def test_exceptions_keep_their_meaning_and_end_their_steps(tmp_path, shop):
    def node(skill, more=""):
        return f"nodes: {{a: {{type: skill, skill: {skill}, input: '${{{{ input }}}}', {more}}}}}"

    retried = "on_crash: hold, retry: {attempts: 3, backoff: 1ms}"
    async with opened(tmp_path, shop / "steps.py") as bench:
        for form in range(4):
            assert (await bench.run(node("fetch", retried), {"form": form})).output == {"a": "fetched"}
        noted = await bench.run(node("noted"))
        assert "PermissionError: the ledger is read-only (steps.py, line 37); in row 7" in noted.error
        mismatched = await bench.run(node("price", retried), {"order": {"sku": "pen", "count": "2"}})
        assert "order.count: expected int" in mismatched.error
        assert await bench.nodes(mismatched.id, "intent") == ["a"]
        assert (await bench.run(node("pay_all", retried), {"kind": "Rejected"})).status == "failed"
        await bench.step(await bench.start(node("pay_all", retried), {"kind": "Uncertain"}), "held")
    assert "[19, 'Rejected', 'Uncertain']" in (shop / "closed").read_text()


async def test_a_skill_name_from_two_places_is_refused_however_they_arrive(tmp_path):
    for name in ("billing", "shipping"):
        (tmp_path / f"{name}.py").write_text(PROCESS)
    (config := tmp_path / "cell.yaml").write_text(f"skills: [{tmp_path / 'billing.py'}]")
    flow = write(tmp_path, "nodes: {a: {type: skill, skill: process}}")
    said = Cli(tmp_path)("run", flow, "--config", config, "--skills", "shipping.py", status=2).stderr
    assert "two skills are named 'process'" in said
    for other in (tmp_path / "shipping.py", cellmesh.skill(lambda: 1, name="process")):
        with pytest.raises(cellmesh.SkillError, match="two skills are named 'process'"):
            async with opened(tmp_path, [other], config=config):
                pytest.fail("it opened")


def make():
    return 1


def price(order):
    raise cellmesh.Rejected("no")


async def test_no_run_rerun_or_schedule_starts_with_a_wrong_argument(tmp_path):
    forwarded = """
        nodes: {a: {type: skill, skill: make}, b: {type: skill, skill: price, input: "${{ input }}"}}
        edges: [{from: a, to: b}]
    """
    undone = "nodes: {a: {type: skill, skill: make, compensate: {type: skill, skill: price}}}"
    async with opened(tmp_path, [make, price]) as bench:
        failed = await bench.run(forwarded, {"order": 1})
        await bench.client.publish(misspelt := write(tmp_path, MISSPELT, "misspelt"))
        for attempt, problem in [
            (lambda: bench.start(MISSPELT), REFUSAL),
            (lambda: bench.start(forwarded, {"ordre": 1}), "correct the run's `input`"),
            (lambda: bench.start(undone), "a.compensate: the skill 'price' needs the argument 'order'"),
            (lambda: bench.client.rerun(failed.id, workflow=misspelt), REFUSAL),
            (lambda: bench.client.save_schedule("nightly", "misspelt", "0 0 * * *"), REFUSAL),
        ]:
            with pytest.raises(cellmesh.Invalid) as refusal:
                await attempt()
            assert problem in str(refusal.value)
        assert [each.id for each in (await bench.client.runs()).runs] == [failed.id]


async def test_what_may_never_be_called_is_not_refused(tmp_path):
    branch = """
        nodes: {a: {type: skill, skill: make}, b: {type: skill, skill: price, input: "${{ input }}"}}
        edges: [{from: a, to: b, when: "has(input.order)"}]
    """
    first = "nodes: {a: {type: skill, skill: make}}"
    async with opened(tmp_path, [make, price]) as bench:
        assert (await bench.run(branch, {})).status == "completed"
        earlier = await bench.run(first, key="once")
    async with opened(tmp_path, [cellmesh.skill(lambda changed: 1, name="make")]) as bench:
        assert await bench.start(first, key="once") == earlier.id
