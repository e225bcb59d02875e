"""How the cost of known failures grows with their number.

    python benchmarks/known_failures.py

Each entry is matched against 100 cases, and reported as stale. The exit status is 1 if five times
the entries take ten times as long.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from truestep.frontends.live.stale import stale_known_failures
from truestep.results.storage.known import CaseIndex, read_known_failures
from truestep.results.storage.records import LiveCase
from truestep.target import Backend

ENTRY = """[[failure]]
target = "cpu"
cases = "loss_match::test_gradients[*-model{number}-*"
stage = "gradient"
factor = 3
versions = {{ torch = ">=2" }}
reason = "fault {number}"
"""
BACKENDS = {"cpu": Backend("cpu", True, "the CPU", {"torch": "2.4"})}
IDS = [f"loss_match::test_gradients[cpu:eager-model{number}-fp32]" for number in range(100)]
RECORDS = [LiveCase(id=case, target="cpu", config="eager", outcome="passed") for case in IDS]


def seconds(count, file):
    file.write_text("".join(ENTRY.format(number=number) for number in range(count)))
    marks = [time.process_time()]
    known = read_known_failures(file)
    marks.append(time.process_time())
    index = CaseIndex(known)
    assert sum(len(index.covering(case)) for case in IDS) == len(IDS)
    marks.append(time.process_time())
    run = SimpleNamespace(known=known, users_known=known, scopes=())
    assert len(list(stale_known_failures(run, RECORDS, BACKENDS, True))) == count
    marks.append(time.process_time())
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


with tempfile.TemporaryDirectory() as folder:
    few, many = (seconds(count, Path(folder) / "known.toml") for count in (1000, 5000))
for what, one, other in zip(("reading", "matching", "stale entries"), few, many):
    print(f"{what}: {one:.2f} s for 1,000 entries, {other:.2f} s for 5,000, ×{other / one:.1f}")
sys.exit(sum(many) >= 10 * sum(few))
