"""The fuzzer does not run with the suite, but its targets must keep working."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_survives_its_seeds_and_their_halves(name):
    target, seeds = TARGETS[name]
    assert seeds
    for seed in seeds[:: max(1, len(seeds) // 30)]:
        target(seed)
        target(seed[: len(seed) // 2])
