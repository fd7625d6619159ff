import pytest

from tests.support.cli import environment
from tests.support.runs import opened
from tests.support.workers import UNRULY


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Workers start in the test's folder, with bytecode cached."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", environment()["PYTHONPYCACHEPREFIX"])
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return tmp_path


@pytest.fixture
async def unruly(here):
    async with opened(here, [UNRULY]) as bench:
        yield bench
