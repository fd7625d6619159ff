"""Three cells, etcd and S3 under steady load, while processes, links, disks and clocks fail. Needs root.

python -m bench.chaos [--minutes 30] [--rate 2] [--pace 1] [--seed 0]
python -m bench.chaos --judge FOLDER
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from pathlib import Path

import msgspec

from bench.chaos import faults
from bench.chaos.evidence import OBSERVED, Observed
from bench.chaos.judge import Finding, judge
from bench.chaos.layout import HOSTS, ZONES
from bench.chaos.namespaces import own_mounts
from bench.chaos.network import Network
from bench.chaos.reading import read
from bench.chaos.trial import Trial
from bench.rig import BUILD, BenchError, Rig, launch, machine, print_table, verdict

SHOWN_FAILURES = 10


def run(minutes: float, rate: float, pace: float, seed: int) -> Path:
    own_mounts()
    observed, kept = Observed(minutes * 60, ZONES), BUILD / "chaos" / time.strftime("%Y%m%d-%H%M%S")
    print(f"Seed {seed}, {minutes:g} minutes, {rate:g} runs a second, pace {pace:g}. {machine()}\n")
    print(f"The logs and the evidence go to {kept}", file=sys.stderr)
    kept.mkdir(parents=True)
    with Rig() as rig:
        trial = Trial(rig, Network(HOSTS), kept, observed)
        try:
            asyncio.run(trial.run(faults.plan(seed, observed.seconds, pace), rate))
        except* BenchError as errors:
            observed.mishaps.append(f"the run was cut short: {errors.exceptions[0]!r}")
        finally:
            (kept / OBSERVED).write_bytes(msgspec.json.encode(observed))
    return kept


def report(findings: list[Finding]) -> None:
    def word(finding: Finding) -> str:
        return verdict(not finding.failures) if finding.judged else "too short to judge"

    print_table(["check", "measured", "verdict"], [(f.check, f.measured, word(f)) for f in findings])
    for finding in findings:
        for failure in finding.failures[:SHOWN_FAILURES]:
            print(f"- {finding.check}: {failure}")
        if (more := len(finding.failures) - SHOWN_FAILURES) > 0:
            print(f"- {finding.check}: and {more:,} more")


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=positive, default=30, help="of faults (default: 30)")
    parser.add_argument("--rate", type=positive, default=2, help="runs started a second (default: 2)")
    parser.add_argument("--pace", type=positive, default=1, help="how many times as many faults (default: 1)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults (default: 0)")
    parser.add_argument("--judge", type=Path, metavar="FOLDER", help="only judge what a run has left there")
    given = parser.parse_args()
    evidence = read(given.judge or run(given.minutes, given.rate, given.pace, given.seed))
    dealt = Counter(fault.kind for fault in evidence.faults)
    print_table(["fault", "times"], [(kind, dealt[kind]) for kind in faults.KINDS])
    report(findings := judge(evidence))
    sys.exit(any(finding.failures for finding in findings))


if __name__ == "__main__":
    launch(main)
