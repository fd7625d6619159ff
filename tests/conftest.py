import pytest
from hypothesis import HealthCheck, settings

from tests.support.runs import opened
from tests.support.skills import COMMON

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
async def bench(tmp_path):
    """An embedded cell with the common skills."""
    async with opened(tmp_path, COMMON) as bench:
        yield bench
