"""What a run leaves in pytest's cache, so that `--lf` ends green only if all was judged."""

from __future__ import annotations

import copy

import pytest

from truestep.frontends.pytest_glue.outcomes import record_of
from truestep.results.report.gaps import Balance

_JUDGED = "truestep/judged"


class StoppedCases:
    """A failed preflight shows as one error, but `--lf` must run every case that it stopped."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        last_failed = self._config.pluginmanager.get_plugin("lfplugin")
        if last_failed and report.skipped and (record := record_of(report)) and record.quiet:
            as_failed = copy.copy(report)
            as_failed.outcome = "failed"
            last_failed.pytest_runtest_logreport(as_failed)


def judged_before(config: pytest.Config) -> frozenset[str]:
    names = config.cache.get(_JUDGED, []) if hasattr(config, "cache") else []
    return frozenset(map(str, names if isinstance(names, list) else ()))


def remember(config: pytest.Config, balance: Balance) -> None:
    if hasattr(config, "cache"):
        still_open = {gap.name for gap in balance.gaps if not gap.set_aside}
        config.cache.set(_JUDGED, sorted(judged_before(config) - still_open | balance.judged))
