"""Each step of a skill records the code that its process had loaded, and a node can require one."""

import hashlib
import importlib
import os
import subprocess
import sys

import pytest

import cellmesh
from cellmesh.dsl.code import Code
from cellmesh.executors.functions.loading import load
from tests.support.cli import Cli
from tests.support.runs import opened, until, write

STEPS = """
import cellmesh
from rates import RATE
@cellmesh.skill
def pay():
    return RATE
@cellmesh.skill
def late():
    import fees
    return fees.FEE
@cellmesh.skill
def refuse():
    raise cellmesh.Rejected("no")
"""


def listed(folder, *names):
    """As the manual says that anyone can work it out."""
    listing = subprocess.run(["sha256sum", *names], cwd=folder, capture_output=True, check=True).stdout
    return hashlib.sha256(listing).hexdigest()


@pytest.fixture
def digest(here):
    for name, text in {"steps": STEPS, "rates": "RATE = 1", "fees": "FEE = 1", "other": "X = 1"}.items():
        (here / f"{name}.py").write_text(text)
    return lambda: listed(here, "fees.py", "rates.py", "steps.py")


async def test_a_step_records_what_its_own_worker_loaded(here, digest):
    first = digest()
    async with opened(here, ["steps.py"], release="2027.1") as bench:
        # With the same size and time, Python would take its cached bytecode for the new file's.
        before = (here / "rates.py").stat()
        (here / "rates.py").write_text("RATE = 2")
        os.utime(here / "rates.py", ns=(before.st_atime_ns, before.st_mtime_ns))
        (here / "fees.py").write_text("FEE = 2")
        run = await bench.run(f"""
            nodes:
              a: {{type: skill, skill: pay, code: {first.upper()}}}
              b: {{type: skill, skill: late, code: [old, "2027.1"]}}
        """)
        assert run.output == {"a": 1, "b": 1}
        recorded = {(entry.kind, entry.code) for entry in await bench.entries(run.id) if entry.code}
        assert recorded == {("completed", Code(first, release="2027.1"))}

        run = await bench.run("nodes: {a: {type: skill, skill: refuse}}")
        assert [entry.code.digest for entry in await bench.entries(run.id, "failed")] == [first]

        run = await bench.run("nodes: {a: {type: skill, skill: pay, timeout: 1m}}")
        assert run.output == {"a": 2}
        assert [entry.code.digest for entry in await bench.entries(run.id, "completed")] == [digest()]

        run = await bench.start(f"nodes: {{a: {{type: skill, skill: pay, timeout: 1m, code: {first}}}}}")
        [refused, *_] = await until(lambda: bench.entries(run, "failed"))
        assert refused.code is None
        (here / "rates.py").write_text("RATE = 1")
        (here / "fees.py").write_text("FEE = 1")
        assert (await bench.finish(run)).output == {"a": 1}


def test_the_command_line_prints_records_and_requires_it(here, digest):
    cli = Cli(here)
    [pay, *_] = cli.json("code", "steps.py")
    assert (pay["skill"], pay["digest"]) == ("pay", digest())
    assert list(pay["files"]) == ["fees.py", "rates.py", "steps.py"]
    flow = write(here, "nodes: {a: {type: skill, skill: pay, code: v2}}")
    refusal = cli("run", flow, "--skills", "steps.py", "--release", "v1", status=2).stderr
    assert f"no live cell has the skill 'pay' with the code v2. They have {digest()} (v1)" in refusal
    run = cli.json("run", flow, "--skills", "steps.py", "--release", "v2")["run"]
    codes = [line["code"] for line in cli.lines("journal", run) if line["code"]]
    assert codes == [{"digest": digest(), "release": "v2"}]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(text):
        (tmp_path / "till").mkdir(exist_ok=True)
        (tmp_path / "till/__init__.py").write_text(text)
        sys.modules.pop("till", None)
        importlib.invalidate_caches()
        return importlib.import_module("till")

    yield make
    sys.modules.pop("till", None)


def code_of(function):
    return load(function)["pay"].description.code


@pytest.mark.parametrize("mark", ["@cellmesh.skill", ""])
def test_a_file_that_changed_after_its_import_lends_nobody_its_digest(tmp_path, imported, mark):
    text = f"import cellmesh\n__version__ = '1.2'\nLIMIT = %d\n{mark}\ndef pay(): return LIMIT\n"
    digests = set()
    for limit in (100, 200):
        module = imported(text % limit)
        (tmp_path / "till/__init__.py").write_text(text % 500)
        digests.add(code_of(module.pay).digest)
    approved = listed(tmp_path, "till/__init__.py")
    assert len(digests - {approved}) == 2
    if mark:
        assert code_of(imported(text % 500).pay) == Code(approved, "1.2")


def test_a_function_with_no_file_is_known_by_its_bytecode():
    def made(body):
        return code_of(cellmesh.skill(eval(f"lambda: {body}", {"__name__": "cell_1"}), name="pay"))  # noqa: S307

    assert made("1") == made("1") != made("2")


def test_an_installed_package_gives_the_version_of_its_distribution(tmp_path, imported):
    (tmp_path / "till-3.1.dist-info").mkdir()
    (tmp_path / "till-3.1.dist-info/METADATA").write_text("Name: till\nVersion: 3.1\n")
    assert code_of(imported("def pay(): pass").pay).version == "3.1"


def test_no_release_stands_in_for_a_digest():
    assert not Code("a" * 64, "b" * 64, "b" * 64).meets(["b" * 64])
