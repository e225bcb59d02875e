"""Memory, threads and descriptors of warm workers over many cases.

    python benchmarks/leaks.py [PYTEST OPTIONS]      (default: deepspeed's full loss-match suite)

The figures are sums over all worker processes, taken after each case. The benchmark fails if a
figure's median in the last third of the cases is over a quarter above its peak in the first third.
"""

import contextlib
import statistics
import sys
import tempfile

import psutil
import pytest

FIGURES = ("processes", "MiB", "threads", "descriptors")
MOST_GROWTH = 1.25
FEWEST_CASES = 12


class Gauge:
    def __init__(self):
        self.rows = []

    def pytest_runtest_logreport(self, report):
        if report.when != "call":
            return
        workers = []
        for each in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                workers.append(
                    (1, each.memory_info().rss >> 20, each.num_threads(), each.num_fds())
                )
        if workers:
            self.rows.append(tuple(map(sum, zip(*workers))))

    def pytest_terminal_summary(self, terminalreporter):
        every = min(100, len(self.rows) // 10 or 1)
        shown = [(case, *row) for case, row in enumerate(self.rows, 1) if case % every == 0]
        for row in [("cases", *FIGURES), *shown]:
            terminalreporter.write_line("".join(f"{cell:>12}" for cell in row))

    def complaints(self):
        if len(self.rows) < FEWEST_CASES:
            yield f"{len(self.rows)} cases ran, and it takes {FEWEST_CASES} to see a leak"
            return
        third = len(self.rows) // 3
        for name, values in zip(FIGURES, zip(*self.rows)):
            early, late = max(values[:third]), statistics.median(values[-third:])
            if late > MOST_GROWTH * early:
                yield f"a leak: {name} grew from at most {early} to {late:g}"


if __name__ == "__main__":
    options = sys.argv[1:] or ["--pyargs", "truestep_suites.test_loss_match", "--target=deepspeed"]
    gauge = Gauge()
    with tempfile.TemporaryDirectory() as folder:
        options = ["-q", "--truestep-level=full", f"--truestep-workdir={folder}", *options]
        status = pytest.main(options, plugins=[gauge])
    sys.exit("\n".join(gauge.complaints()) or status)
