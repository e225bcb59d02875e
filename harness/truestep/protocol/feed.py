"""How far a long request has come: lines that workers append to files in the work folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple


class CurvePoint(NamedTuple):
    curve: str
    """The curve's name: `train`, `validation`, or the name of a CPU run."""
    step: int
    loss: float | None


def announce(folder: Path, point: CurvePoint, rank: int = 0, ranks: int = 1) -> None:
    # A file for each rank, since appending from two nodes to one file loses lines on NFS.
    with (folder / f"{rank}.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps([*point, ranks]) + "\n")


def mean_loss(losses: list[float | None]) -> float | None:
    """The mean loss over the ranks that fetched it."""
    fetched = [loss for loss in losses if loss is not None]
    return sum(fetched) / len(fetched) if fetched else None


class Feed:
    """Reads what was announced in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[Path, int] = {}
        self._waiting: dict[tuple[str, int], list[float | None]] = {}

    def news(self) -> list[CurvePoint]:
        """The points that every rank has announced since the last call, averaged over them."""
        points = []
        for path in sorted(self.folder.iterdir()):
            with path.open("rb") as file:
                file.seek(self._read.get(path, 0))
                *lines, unfinished = file.read().split(b"\n")
                self._read[path] = file.tell() - len(unfinished)
            for curve, step, loss, ranks in map(json.loads, lines):
                self._waiting.setdefault((curve, step), []).append(loss)
                if len(self._waiting[curve, step]) == ranks:
                    points.append(
                        CurvePoint(curve, step, mean_loss(self._waiting.pop((curve, step))))
                    )
        return points
