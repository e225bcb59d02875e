"""The input function. A cluster imports it on its own nodes, where only the work folder is ours."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from truestep import Batch
from truestep_cerebras.sdk import cstorch


def write_batches(folder: Path, batches: Sequence[Batch]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for batch in batches:
        arrays: dict[str, Any] = {name: t.numpy() for name, t in batch.inputs.items()}
        np.savez(folder / f"{batch.index}.npz", **arrays)


def loader(folder: Path, indices: range) -> Any:
    """The SDK's loader, set to go on from the first of these batches."""
    made = cstorch.utils.data.DataLoader(input_function, str(folder), indices.stop)
    made.load_state_dict({"position": indices.start})
    return made


def input_function(folder: str, end: int) -> Feed:
    return Feed(Path(folder), end)


class Feed:
    """The batches before index `end`, under the SDK's protocol for a restartable loader."""

    def __init__(self, folder: Path, end: int) -> None:
        self.folder, self.end, self.start = folder, end, 0

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        turn, workers, rows = _share()
        for index in itertools.count(self.start + turn, workers):
            # A cluster's workers read ahead of the last step, and an empty loader is an error.
            with np.load(self.folder / f"{min(index, self.end - 1)}.npz") as arrays:
                yield {name: torch.from_numpy(arrays[name])[rows] for name in arrays.files}

    def state_dict(self) -> dict[str, int]:
        # Steps taken, not batches read.
        return {"position": self.start + cstorch.distributed.get_worker_state().appliance_step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.start = state["position"]

    def aggregate_state_dict(self, workers: Sequence[Mapping[str, int]]) -> Mapping[str, int]:
        return workers[0]

    def deaggregate_state_dict(self, state: Mapping[str, int]) -> Mapping[str, int]:
        return state


def _share() -> tuple[int, int, slice]:
    """This worker's turn among its system's workers, their number, and that system's rows."""
    distributed = cstorch.distributed
    if not distributed.is_streamer():
        return 0, 1, slice(None)
    resolver = distributed.service_resolver()
    cluster, own = resolver.cluster_spec, resolver.cluster_spec.task()
    # An input worker is told each system's rows, whatever size it asks about.
    sizes = {
        cluster.task(rank).wse_id: distributed.get_streaming_batch_size(1, rank)
        for rank in resolver.streamer_ordinals()
    }
    first = sum(size for system, size in sizes.items() if system < own.wse_id)
    return own.local_rank, cluster.num_workers_per_csx, slice(first, first + sizes[own.wse_id])
