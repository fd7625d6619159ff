"""The releases of etcd that are fit for production. docs/stores.md lists what is wrong with older ones."""

import re

MINIMUM = ((3, 5, 33), (3, 6, 14), (3, 7, 1))
"""The oldest of each series. Any later series will do."""
ADVICE = "upgrade to at least {}, {} or {}".format(*(".".join(map(str, each)) for each in MINIMUM))


def is_recent(version: str) -> bool:
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    return release >= MINIMUM[-1] or any(release[:2] == each[:2] and release >= each for each in MINIMUM)
