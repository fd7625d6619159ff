"""Fuzz one target: `uv run --with atheris python -m tests.fuzz.run bundle|signed|expression SECONDS`.

The corpus and whatever is found are kept under build/fuzz.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cellmesh"], enable_loader_override=False):
    from tests.fuzz.targets import TARGETS

if __name__ == "__main__":
    name, seconds = sys.argv[1:]
    target, seeds = TARGETS[name]
    corpus = Path("build/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [
        f"-max_total_time={seconds}",
        "-timeout=20",
        "-rss_limit_mb=1024",
        f"-artifact_prefix={corpus}-",
    ]
    # Honest seeds all take the same path, and would be dropped for the shortest of them.
    options += ["-keep_seed=1", "-len_control=0"]
    atheris.Setup([sys.argv[0], str(corpus), *options], target)
    atheris.Fuzz()
