"""The entry point of the `cellmesh` command."""

import gc
from typing import NoReturn

THRESHOLDS = (10_000, 2, 2)
"""At Python's 700 young objects the collector takes a good part of a short command. The older generations
are collected about as often as by default, so that a serving cell's garbage does not pile up."""


def main() -> NoReturn:
    gc.set_threshold(*THRESHOLDS)
    from cellmesh import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares a last collection of everything that was imported.


if __name__ == "__main__":
    main()
