"""How long a year's report takes to build and to open: 365 nights, 2,000 cases, 200 series.

    python benchmarks/report_size.py [--keep DIR]

It needs Chromium. The exit status is 1 if the build takes 10 s of CPU time or more.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import browser
import nights

from truestep.results.units import size


def measure(history: Path) -> int:
    if not history.exists():
        for night in nights.year():
            nights.store(history, night)
    stored = sum(file.stat().st_size for file in history.glob("nights/*"))
    began = time.perf_counter()
    command = [sys.executable, "-m", "truestep", "report", str(history)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu, report = used.ru_utime + used.ru_stime, history / "report.html"
    print(f"history: {size(stored)}; report: {size(report.stat().st_size)}")
    print(f"build: {cpu:.1f} s of CPU, {wall:.1f} s in all, {size(used.ru_maxrss << 10)} of memory")
    with browser.chromium() as driver:
        driver.execute_cdp_cmd("Performance.enable", {"timeDomain": "threadTicks"})
        browser.show(driver, report)
        wall = driver.execute_script("return performance.now()") / 1000
        metrics = driver.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    (busy,) = (metric["value"] for metric in metrics if metric["name"] == "TaskDuration")
    print(f"open, to the first screen's charts: {busy:.2f} s of CPU, {wall:.2f} s in all")
    return int(cpu >= 10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep or reuse the history here")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(measure(keep.resolve() if keep else Path(scratch) / "history"))
