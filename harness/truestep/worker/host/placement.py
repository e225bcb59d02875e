"""Dividing a worker's ranks among the tasks that its launcher started."""

from __future__ import annotations

import itertools
import os
import socket
import time
from dataclasses import dataclass
from typing import Sequence

from truestep.errors import SetupError
from truestep.protocol.channel import Channel, pause

TASK_VARIABLES = {
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
}
"""The variables in which launchers say how many tasks they started, and which one this is."""
_MPI_PREFIXES = ("OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCAL", "PMI_RANK", "PMI_SIZE")
_GATHERING_SECONDS = 120


@dataclass(frozen=True)
class TaskPlace:
    """What one task is to run."""

    ranks: int
    tasks: int
    """How many tasks have ranks."""
    first_on_node: int
    ranks_on_node: int
    nodes: int


def find_place(channel: Channel, ranks: int, nodes: int) -> TaskPlace | None:
    """Meet the launcher's other tasks. None means that this one is not needed."""
    task, tasks = _this_task(channel, nodes)
    if task >= tasks:
        return None
    channel.put(f"task.{task}", os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    names, began = [f"task.{number}" for number in range(tasks)], time.monotonic()
    while missing := set(names) - channel.names():
        if time.monotonic() - began > _GATHERING_SECONDS:
            raise SetupError(
                f"only {tasks - len(missing)} of the launcher's {tasks} tasks came in "
                f"{_GATHERING_SECONDS} s; --target-launcher must start one on each of "
                "--target-nodes, and all must see the work folder"
            )
        pause(began)
    return places([channel.get(name) for name in names], ranks, nodes)[task]


def forget_mpi() -> None:
    """Drop MPI's variables. They number the tasks, and stacks would take them for rank numbers."""
    for name in [name for name in os.environ if name.startswith(_MPI_PREFIXES)]:
        del os.environ[name]


def _this_task(channel: Channel, nodes: int) -> tuple[int, int]:
    for count, number in TASK_VARIABLES.items():
        if count in os.environ and number in os.environ:
            return int(os.environ[number]), int(os.environ[count])
    # Any other launcher starts one task to a node, and they are numbered as they come.
    return next(n for n in itertools.count() if channel.claim(f"ticket.{n}")), nodes


def places(hosts: Sequence[str], ranks: int, nodes: int) -> list[TaskPlace | None]:
    """Each task's place, given each task's node."""
    if len(set(hosts)) < nodes:
        raise SetupError(
            f"--target-nodes asks for {nodes} nodes, but the launcher started tasks only on "
            f"{', '.join(dict.fromkeys(hosts))}; ask it for them too, as in 'srun --nodes={nodes}'"
        )
    # Every node's first task comes before any node's second, so that no node is left out.
    turns = sorted(range(len(hosts)), key=lambda task: hosts[:task].count(hosts[task]))
    shares = [0] * len(hosts)
    for task in itertools.islice(itertools.cycle(turns), ranks):
        shares[task] += 1
    working = [task for task, share in enumerate(shares) if share]
    found: list[TaskPlace | None] = [None] * len(hosts)
    for task in working:
        neighbours = [other for other in working if hosts[other] == hosts[task]]
        found[task] = TaskPlace(
            ranks=shares[task],
            tasks=len(working),
            first_on_node=sum(shares[other] for other in neighbours if other < task),
            ranks_on_node=sum(shares[other] for other in neighbours),
            nodes=len({hosts[other] for other in working}),
        )
    return found
