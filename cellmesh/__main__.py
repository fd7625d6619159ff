"""The entry point of the `cellmesh` command."""

import gc
from typing import NoReturn

YOUNG_OBJECTS = 50_000
"""Between collections. At Python's default of 700 the collector takes a good part of a short command."""


def main() -> NoReturn:
    gc.set_threshold(YOUNG_OBJECTS)
    from cellmesh import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares a last collection of everything that was imported.


if __name__ == "__main__":
    main()
