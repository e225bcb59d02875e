"""A worker's entry point, run by its path: `python boot.py CHANNEL`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, Mapping


def become_torchrun(channel: Path, settings: Mapping[str, Any]) -> None:
    nodes = settings["nodes"]
    # A file store needs no agreed port, so parallel runs cannot collide.
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes", str(nodes), "--nproc-per-node", str(settings["ranks"] // nodes)),
        *("--rdzv-backend", "c10d", "--rdzv-id", channel.name),
        *("--rdzv-endpoint", str(channel / "rendezvous"), "--rdzv-conf", "store_type=file"),
        *("--max-restarts", "0", "--monitor-interval", "0.2", "--log-dir", str(channel)),
        *(("--local-addr", "127.0.0.1") if nodes == 1 else ()),
        *(__file__, str(channel), "--rank"),
    ]
    os.execv(sys.executable, command)


def main() -> None:
    channel = Path(sys.argv[1])
    # Only the staged packages are added; everything else is this interpreter's own.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    settings = json.loads((channel / "settings").read_text(encoding="utf-8"))
    os.chdir(channel)
    is_rank = "--rank" in sys.argv
    if not is_rank:
        (channel / "launched").touch()
        os.environ.update(settings["environment"])
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # Stacks call tools that sit beside the interpreter, whose environment is not activated.
        path = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
        os.environ["PATH"] = os.pathsep.join(path)
        if settings["distributed"]:
            become_torchrun(channel, settings)

    from truestep.worker.serve import serve

    serve(channel, int(os.environ["RANK"]) if is_rank else 0, settings)


if __name__ == "__main__":
    main()
