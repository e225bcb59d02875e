"""Whether the ranks of a run saved one checkpoint."""

from __future__ import annotations

import re

from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.trace import Trace


def judge_paths(trace: Trace) -> Verdict:
    """Judge the paths to which the ranks saved.

    A load hands rank 0's path to every rank, so the others' must follow from it.
    """
    verdict = Verdict()
    for saved in trace.checkpoints if "path_per_rank" not in trace.features else ():
        first = str(saved.path.relative_to(trace.folder))
        for rank, path in enumerate(saved.other_paths, 1):
            own = str(path.relative_to(trace.folder))
            if not _is_numbered(own, first, rank):
                where = ("save", saved.before.step, "checkpoint")
                finding = Finding.of("other_path", where, rank=rank, found=own, right=first)
                verdict.findings.append(finding.because(cause("ranks_name_apart")))
    return verdict


def _is_numbered(own: str, first: str, rank: int) -> bool:
    """Whether `own` is the path `first`, but for the rank's number where rank 0 has 0."""
    ours, theirs = (re.split(r"([0-9]+)", path) for path in (own, first))
    return len(ours) == len(theirs) and all(
        one == other or (index % 2 and (int(one), int(other)) == (rank, 0))
        for index, (one, other) in enumerate(zip(ours, theirs))
    )
