"""A pytest plugin: it explains a timeout, reports a test that comes near one, and allows no skip in CI."""

import asyncio
import os
import traceback
from collections import Counter

import pytest

NEAR_SHARE = 0.5  # of a test's time limit, with its fixtures
_spent = Counter()
_limits = {}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    marker = item.get_closest_marker("timeout")
    report.time_limit = float(marker.args[0] if marker else item.config.getini("timeout"))
    if report.failed and (loop := _interrupted_loop(call.excinfo)):
        report.sections.append(("What each task was waiting for", _describe_tasks(loop)))
    _refuse_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _refuse_skip_in_ci(report)
    return report


def pytest_runtest_logreport(report):
    if hasattr(report, "time_limit"):  # the report of a test process that crashed has none
        _spent[report.nodeid] += report.duration
        _limits[report.nodeid] = report.time_limit


def pytest_terminal_summary(terminalreporter):
    if near := [test for test, seconds in _spent.most_common() if seconds > NEAR_SHARE * _limits[test]]:
        terminalreporter.section("tests close to their time limit", yellow=True)
        for test in near:
            terminalreporter.line(f"{test} took {_spent[test]:.0f} s of {_limits[test]:.0f} s")
        terminalreporter.line("Shorten each, or give it more time with @pytest.mark.timeout(seconds).")


def _refuse_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"No test may be skipped in CI. {report.longrepr[-1]}"


def _interrupted_loop(excinfo):
    """The event loop that pytest-timeout broke into. Its traceback alone shows only the loop's `select`."""
    if excinfo and "pytest-timeout" in str(excinfo.value):
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(excinfo.tb))
        return next((each for each in owners if isinstance(each, asyncio.AbstractEventLoop)), None)
    return None


def _describe_tasks(loop):
    """Tasks that wait at the same place are shown once."""
    places = Counter(
        "".join(traceback.StackSummary.extract(_frames(task.get_coro())).format())
        for task in asyncio.all_tasks(loop)
    )
    return "\n".join(f"{count} task(s):\n{place}" for place, count in sorted(places.items()))


def _frames(coroutine):
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
