"""Wall time and peak memory of the quick level, over all its processes.

    python benchmarks/footprint.py cpu ipu

Memory is the sum of resident sets, which counts shared libraries once for each process.
"""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil


def resident_bytes(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.memory_info().rss
    return total


def measure(target):
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "truestep", "run", "--target", target]
        run = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            peak = max(peak, resident_bytes(run))
            time.sleep(0.25)
        print(
            f"{target}: {time.monotonic() - began:.0f} s, {peak / 2**30:.1f} GiB, exit {run.wait()}"
        )
        return run.wait()


if __name__ == "__main__":
    sys.exit(max([measure(target) for target in sys.argv[1:]]))
