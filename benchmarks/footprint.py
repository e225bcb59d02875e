"""Wall time and peak memory of the quick level, over all its processes.

    python benchmarks/footprint.py cpu ipu

Memory is the sum of resident sets, which counts shared libraries once for each process.
"""

import sys

from cost import cost_of

if __name__ == "__main__":
    for target in sys.argv[1:]:
        cost = cost_of(sys.executable, "-m", "truestep", "run", "--target", target)
        print(f"{target}: {cost.seconds:.0f} s, {cost.memory / 2**30:.1f} GiB", flush=True)
