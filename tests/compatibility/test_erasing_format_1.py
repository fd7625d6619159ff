"""The signed entries of format 1 hold labels, which no erasure can take out."""

from tests.support.released import run_released
from tests.support.runs import opened

OLD_RUN = """
import cellmesh
flow = {"cellmesh": 1, "metadata": {"name": "flow"}, "nodes": {"go": {"type": "parallel"}}}
with cellmesh.open("home") as mesh:
    print(mesh.wait(mesh.start(flow, correlation="customer-4711").id).id)
"""


async def test_an_erasure_says_what_a_run_of_format_1_keeps(tmp_path):
    (script := tmp_path / "old.py").write_text(OLD_RUN)
    run = run_released(1, tmp_path, script).strip()
    async with opened(tmp_path) as bench:
        erased = await bench.client.erase(correlation="customer-4711")
        assert erased.runs == [run] and "format 1" in erased.notes[0]
        assert (await bench.client.verify(run)).verdict == "redacted"
