"""python -m tests.simulation --seeds 0:1000"""

import argparse
import gc
import os
import sys
import time
from collections import Counter
from contextlib import nullcontext

from tests.simulation.planted import BUGS
from tests.simulation.world import Broken, simulate


def seeds(text):
    """`7`, `0:100` (without 100), or several of either with commas between."""
    parts = [[int(end) for end in part.split(":")] for part in text.split(",")]
    return [seed for part in parts for seed in (part if len(part) == 1 else range(*part))]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=seeds, required=True, help=seeds.__doc__)
    parser.add_argument("--trace", action="store_true", help="print every fault, entry and effect")
    parser.add_argument("--fingerprints", action="store_true", help="print a hash of each seed's writes")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    parser.add_argument("--plant", choices=BUGS, help="put a bug in first")
    options = parser.parse_args()
    gc.set_threshold(0)  # One collection a seed, of only what that seed made.
    counts, passed, failed, began = Counter(), 0, 0, time.process_time()
    with BUGS.get(options.plant, nullcontext)():
        for seed in options.seeds:
            gc.collect(0)
            try:
                outcome = simulate(seed, options.trace)
            except Broken as failure:
                failed += 1
                print(f"seed {seed} failed: {failure}", flush=True)
                if not options.keep_going:
                    break
            except Exception as error:
                error.add_note(f"in seed {seed}")
                raise
            else:
                passed += 1
                counts += outcome.counts
                if options.fingerprints:
                    print(f"seed {seed}: {outcome.fingerprint}")
    each = (time.process_time() - began) / max(passed + failed, 1)
    print("seen:", ", ".join(f"{what} {number}" for what, number in sorted(counts.items())))
    print(f"{passed} passed, {failed} failed, {each * 1000:.0f} ms of CPU a seed")
    return 1 if failed else 0


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # It decides the order of every set of strings.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.exit(main())
