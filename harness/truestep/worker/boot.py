"""A worker's entry point, run by its path: `python boot.py CHANNEL`."""

from __future__ import annotations

import dataclasses
import os
import socket
import sys
import uuid
from pathlib import Path


def start_task(folder: Path, ranks: int, nodes: int, distributed: bool) -> None:
    """Start this task's ranks. Return only if this process is itself the worker's one rank."""
    from truestep.errors import SetupError
    from truestep.protocol.channel import Channel
    from truestep.worker.host.placement import find_place, forget_mpi

    channel = Channel(folder)
    try:
        place = find_place(channel, ranks, nodes)
    except SetupError as problem:
        channel.put("refusal", str(problem))
        sys.exit(1)
    if place is None:
        sys.exit(0)
    if not distributed:
        return
    forget_mpi()
    # torchrun's reports would bury the launcher's own words.
    log = os.open(folder / f"torchrun.{uuid.uuid4().hex[:8]}.log", os.O_WRONLY | os.O_CREAT, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A file store needs no agreed port, so parallel runs cannot collide.
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes", str(place.tasks), "--nproc-per-node", str(place.ranks)),
        *("--rdzv-backend", "c10d", "--rdzv-id", folder.name),
        *("--rdzv-endpoint", str(folder / "rendezvous"), "--rdzv-conf", "store_type=file"),
        *("--max-restarts", "0", "--monitor-interval", "0.2", "--log-dir", str(folder)),
        *(("--local-addr", "127.0.0.1") if place.nodes == 1 else ()),
        *(__file__, str(folder), "--rank", str(place.first_on_node), str(place.ranks_on_node)),
    ]
    os.execv(sys.executable, command)


def threads_here(threads: int, host: str, ranks_in_task: int, ranks_on_node: int) -> int:
    """A rank's threads on this host.

    pytest's count holds only while the worker shares its cores.
    """
    from truestep.worker.host.limits import threads_for_a_rank

    is_elsewhere = host and ("SLURM_STEP_NUM_TASKS" in os.environ or host != socket.gethostname())
    return threads_for_a_rank(ranks_in_task, ranks_on_node) if is_elsewhere else threads


def main() -> None:
    folder = Path(sys.argv[1])
    # Only the staged packages are added; everything else is this interpreter's own.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    from truestep.codec import decode
    from truestep.protocol.channel import Channel
    from truestep.protocol.messages import WorkerSettings

    settings = decode(WorkerSettings, Channel(folder).get("settings"))
    os.chdir(folder)
    is_rank, ranks = "--rank" in sys.argv, (1, 1)
    if is_rank:
        from truestep.worker.host.machine import share_crowded_cores

        # torchrun reports a death by the local rank, which several tasks may share.
        print("local_rank {LOCAL_RANK} is rank {RANK}".format(**os.environ), flush=True)
        ranks = int(os.environ["LOCAL_WORLD_SIZE"]), int(sys.argv[-1])
        # Each task's torchrun believes that it has the node to itself.
        first_on_node, os.environ["LOCAL_WORLD_SIZE"] = sys.argv[-2:]
        os.environ["LOCAL_RANK"] = str(int(first_on_node) + int(os.environ["LOCAL_RANK"]))
        share_crowded_cores(int(os.environ["LOCAL_WORLD_SIZE"]))
    else:
        (folder / "launched").touch()
        os.environ.update(settings.environment)
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # Stacks call tools that sit beside the interpreter, whose environment is not activated.
        path = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
        os.environ["PATH"] = os.pathsep.join(path)
        start_task(folder, settings.ranks, settings.nodes, settings.distributed)

    from truestep.worker.serve import serve

    threads = threads_here(settings.threads, settings.host, *ranks)
    rank = int(os.environ["RANK"]) if is_rank else 0
    serve(folder, rank, dataclasses.replace(settings, threads=threads))


if __name__ == "__main__":
    main()
