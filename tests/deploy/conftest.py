import sys
from contextlib import closing

import pytest

from tests.support.stage import Stage


@pytest.fixture
def stage(tmp_path):
    if sys.platform != "linux":
        pytest.skip("only Linux has all of 127.0.0.0/8 on loopback")
    with closing(Stage(tmp_path)) as made:
        yield made
