"""A pytest plugin under which no test can hang the suite, or hide a failure by hanging.

pytest-timeout stops its timer when a test fails, so the teardown of a failed test has no limit. And its
exception is lost if it is raised in a callback of an event loop. So each phase also has a deadline that
prints every thread's stack and ends the process. xdist reports that test as crashed and starts another.
"""

import faulthandler
import os

import pytest

GRACE = 30
"""Seconds after the test's own timeout."""

STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[STDERR] = os.dup(2)  # Output is not captured at this point.
    if not hasattr(config, "workerinput") and config.getoption("numprocesses", None):
        config.pluginmanager.register(FailuresAtOnce(config))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    marker = item.get_closest_marker("timeout")
    seconds = marker.args[0] if marker else float(item.config.getini("timeout"))
    if not item.config.getoption("usepdb"):
        faulthandler.dump_traceback_later(seconds + GRACE, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup


class FailuresAtOnce:
    """Names a failure as it happens, since a run that is stopped prints no summary."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            last = "\n".join(report.longreprtext.splitlines()[-12:])
            self.config.get_terminal_writer().line(f"\nFAILED {report.nodeid} ({report.when})\n{last}")
