"""Memory, threads and descriptors of warm workers over many cases.

    python benchmarks/leaks.py [PYTEST OPTIONS]      (default: deepspeed's full loss-match suite)

The figures are sums over all worker processes, after every 100th case.
"""

import sys
import tempfile

import psutil
import pytest


class Gauge:
    def __init__(self):
        self.cases, self.rows = 0, []

    def pytest_runtest_logfinish(self):
        self.cases += 1
        if self.cases % 100 == 0:
            workers = psutil.Process().children(recursive=True)
            memory = sum(worker.memory_info().rss for worker in workers) >> 20
            threads = sum(worker.num_threads() for worker in workers)
            descriptors = sum(worker.num_fds() for worker in workers)
            self.rows.append((self.cases, len(workers), memory, threads, descriptors))

    def pytest_terminal_summary(self, terminalreporter):
        for row in [("cases", "processes", "MiB", "threads", "descriptors"), *self.rows]:
            terminalreporter.write_line("".join(f"{cell:>12}" for cell in row))


if __name__ == "__main__":
    options = sys.argv[1:] or ["--pyargs", "truestep_suites.test_loss_match", "--target=deepspeed"]
    with tempfile.TemporaryDirectory() as folder:
        options = ["-q", "--truestep-level=full", f"--truestep-workdir={folder}", *options]
        sys.exit(pytest.main(options, plugins=[Gauge()]))
