"""python -m tests.simulation --seeds 0:1000"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from tests.simulation.features import FAULTS, FEATURES, SIGNS
from tests.simulation.planted import BUGS
from tests.simulation.world import Broken, simulate

TOTALS = {"runs": "start", "attempts": "intent", "crashes": "crash", "takeovers": "takeover"}
SEARCHED = 1000
"""Seeds in which `--cover` looks for one thing."""


@dataclass
class Result:
    seed: int
    seconds: float
    failure: str | None = None
    fingerprint: str | None = None
    counts: Counter = field(default_factory=Counter)


def seeds(text):
    """`7`, `0:100` (without 100), or several of either with commas between."""
    parts = [[int(end) for end in part.split(":")] for part in text.split(",")]
    return [seed for part in parts for seed in (part if len(part) == 1 else range(*part))]


def names(text):
    """Features and faults with commas between: no other feature is drawn, and these faults strike often."""
    if unknown := set(text.split(",")) - {*FEATURES, *FAULTS}:
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is none of: {', '.join(FEATURES | FAULTS)}")
    return tuple(text.split(","))


def play(seed, named=(), trace=False):
    began = time.process_time()
    # A world that outlives one collection holds its cells' lease files until a full one.
    gc.collect(2 if seed % 200 == 0 else 0)
    try:
        outcome = simulate(seed, named, trace)
    except Broken as failure:
        return Result(seed, time.process_time() - began, str(failure))
    except Exception as error:
        error.add_note(f"in seed {seed}")
        raise
    return Result(seed, time.process_time() - began, None, outcome.fingerprint, outcome.counts)


def explore(options):
    counts, failed, seconds, played = Counter(), 0, 0, 0
    with ExitStack() as stack:
        each = partial(play, named=options.named, trace=options.trace)
        results = map(each, options.seeds)
        if options.jobs > 1:
            pool = stack.enter_context(multiprocessing.get_context("fork").Pool(options.jobs))
            results = pool.imap(each, options.seeds, chunksize=10)
        for result in results:
            counts.update(result.counts)
            seconds, played = seconds + result.seconds, played + 1
            if result.failure is not None:
                failed += 1
                print(f"seed {result.seed} failed: {result.failure}", flush=True)
                if not options.keep_going:
                    break
            elif options.fingerprints:
                print(f"seed {result.seed}: {result.fingerprint}")
    print("seen:", ", ".join(f"{what} {number}" for what, number in sorted(counts.items())))
    print("totals:", ", ".join(f"{counts[kind]:,} {name}" for name, kind in TOTALS.items()))
    print(
        f"{played - failed} passed, {failed} failed, {seconds / max(played, 1) * 1000:.0f} ms of CPU a seed"
    )
    return not failed and (not options.cover or cover(counts))


def cover(counts):
    """Goes on, with the features that each needs, until all that a seed can draw has been seen."""
    for sign, named in SIGNS.items():
        for seed in range(SEARCHED):
            if counts[sign]:
                break
            if (result := play(seed, named)).failure is not None:
                print(f"seed {seed} with {','.join(named)!r} failed: {result.failure}")
                return False
            counts.update(result.counts)
        else:
            print(f"no seed shows {sign!r}")
            return False
    print(f"all {len(SIGNS)} kinds were seen")
    return True


def hunt(name, options):
    """Until a seed shows the bug, or with `--keep-going` to the last. Other failures do not count."""
    bug, caught, seconds, played = BUGS[name], 0, 0, 0
    with bug.plant():
        for seed in options.seeds:
            result = play(seed, bug.exposed_by if options.named is None else options.named, options.trace)
            seconds, played = seconds + result.seconds, played + 1
            if result.failure is not None:
                print(f"seed {seed} failed: {result.failure}")
                caught += re.search(bug.complaint, result.failure, re.DOTALL) is not None
                if caught and not options.keep_going:
                    break
    print(f"{name}: caught by {caught} of {played} seeds, in {seconds:.1f} s of CPU", flush=True)
    return caught > 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--seeds", type=seeds, required=True, help=seeds.__doc__)
    parser.add_argument("--with", dest="named", type=names, metavar="NAMES", help=names.__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="share the seeds among so many processes")
    parser.add_argument("--trace", action="store_true", help="print every fault, entry and effect")
    parser.add_argument("--fingerprints", action="store_true", help="print a hash of each seed's writes")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    parser.add_argument("--cover", action="store_true", help=cover.__doc__)
    parser.add_argument("--plant", nargs="+", choices=[*BUGS, "all"], help="put in each bug, and look for it")
    parser.add_argument("--blind", dest="named", action="store_const", const=(), help="with ordinary seeds")
    options = parser.parse_args()
    gc.set_threshold(0)  # One collection a seed, of only what that seed made.
    if options.plant:
        return False in [hunt(name, options) for name in (BUGS if "all" in options.plant else options.plant)]
    options.named = options.named or ()
    return not explore(options)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # It decides the order of every set of strings.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.exit(main())
