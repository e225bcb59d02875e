"""Finding DeepSpeed and its accelerator, and keeping one process fit for many engines."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import importlib
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

from truestep import Backend, Context, SetupError, Site, Unsupported

CPU_SUBSTITUTIONS = (
    "on the CPU accelerator, collectives use gloo and not the shared-memory op, the test for fp16 "
    "support is overridden, activation checkpointing is given a dummy stream, tensors of unlike "
    "shapes are gathered by broadcasts, and torch.compile is off"
)


class _WithDummyStream:
    """Older releases make a stream that they never use, and the CPU accelerator has none."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._accelerator, name)
        return (lambda **_: None) if name == "Stream" and value is None else value


def uses_gpus(options: Any) -> bool:
    return options["accelerator"] != "cpu" and torch.cuda.is_available()


def describe(site: Site) -> Backend:
    if importlib.util.find_spec("deepspeed") is None:
        raise SetupError(
            f"{sys.executable} has no deepspeed; install it (pip install '.[deepspeed]' in "
            "truestep's checkout), or give --target-python an interpreter that has it"
        )
    asked = site.options["accelerator"]
    if asked != "cpu" and not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if asked == "cuda" or (Path("/dev/nvidiactl").exists() and not hidden):
            raise SetupError(
                f"torch {torch.__version__} cannot use a GPU here; install a CUDA build that fits "
                "the driver, or ask for the CPU with --target-option accelerator=cpu"
            )
    on_gpus = uses_gpus(site.options)
    versions = {"deepspeed": load(on_gpus).__version__}
    if on_gpus:
        versions["cuda"] = str(torch.version.cuda)
        gpu = torch.cuda.get_device_name(0)
        return Backend("cuda", True, f"{gpu} with NCCL", versions, machine=gpu)
    description = "DeepSpeed's CPU accelerator with gloo: the real engine, but no GPU"
    return Backend("cpu_accelerator", False, description, versions)


@functools.lru_cache(maxsize=None)
def load(on_gpus: bool) -> Any:
    os.environ["DS_ACCELERATOR"] = "cuda" if on_gpus else "cpu"
    # DeepSpeed's own launcher sets this, and torchrun does not.
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    try:
        deepspeed = importlib.import_module("deepspeed")
    except Exception as error:
        raise SetupError(f"deepspeed is installed but fails to import: {error}") from None
    deepspeed.utils.logger.setLevel("ERROR")
    if not on_gpus:
        # It takes minutes to compile, and `deepspeed.comm.torch` as an attribute is torch itself.
        vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        importlib.import_module("torch._dynamo").config.disable = True  # Muon would take minutes
        accelerator = _WithDummyStream(deepspeed.get_accelerator())
        deepspeed.checkpointing.get_accelerator = lambda: accelerator
        _gather_unlike_shapes()
    _reuse_process_groups(deepspeed.comm)
    return deepspeed


def _gather_unlike_shapes() -> None:
    """NCCL broadcasts each one, and gloo refuses them. ZeRO 3's Muon relies on that in 0.19."""
    dist: Any = torch.distributed
    all_gather = dist.all_gather

    def gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False) -> Any:
        if all(each.shape == tensor.shape for each in tensor_list):
            return all_gather(tensor_list, tensor, group, async_op)
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for each, rank in zip(tensor_list, dist.get_process_group_ranks(group or dist.group.WORLD)):
            dist.broadcast(each, rank, group)
        return dist.barrier(group, async_op)

    dist.all_gather = gather


def _reuse_process_groups(comm: Any) -> None:
    """Every pipeline makes new groups, with threads and sockets that are never freed."""
    new_group = comm.new_group
    cached = functools.lru_cache(maxsize=None)(lambda ranks: new_group(list(ranks)))
    comm.new_group = lambda ranks: cached(tuple(ranks))


def start(context: Context) -> Any:
    """The `deepspeed` module, with this rank connected to the others."""
    on_gpus = uses_gpus(context.options)
    here = int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus and torch.cuda.device_count() < here:
        raise Unsupported(
            f"{here} ranks need {here} GPUs, and there are {torch.cuda.device_count()}; "
            "lower --target-ranks"
        )
    deepspeed = load(on_gpus)
    if not deepspeed.comm.is_initialized():
        if on_gpus:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        deepspeed.init_distributed("nccl" if on_gpus else "gloo", auto_mpi_discovery=False)
    return deepspeed


@functools.lru_cache(maxsize=None)
def build_op(deepspeed: Any, builder: str, cache: Path) -> None:
    """Compile an op ahead of the engine, in a folder that parallel runs can share."""
    if not (shutil.which("ninja") and shutil.which(os.environ.get("CXX", "c++"))):
        raise Unsupported("DeepSpeed's own optimizers need ninja and a C++ compiler")
    # Ops are built with -march=native.
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line for line in cpuinfo if line.startswith(("flags", "Features"))), "")
    parts = (flags, deepspeed.__file__, deepspeed.__version__, torch.__version__, sys.version)
    folder = cache / f"{platform.machine()}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"
    folder.mkdir(exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    with (folder / "building").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # A killed build leaves torch's lock file behind, and later builds would wait for ever.
        for stale in folder.glob("*/lock"):
            stale.unlink()
        deepspeed.get_accelerator().create_op_builder(builder).load()


def forget_groups(deepspeed: Any) -> None:
    """Those of a pipeline or of AutoTP would break the next engine."""
    groups = deepspeed.utils.groups
    for name in (
        "mpu",
        "_DATA_PARALLEL_GROUP",
        "_MODEL_PARALLEL_GROUP",
        "_TENSOR_MODEL_PARALLEL_GROUP",
    ):
        setattr(groups, name, None)
    if layers := sys.modules.get("deepspeed.module_inject.layers"):
        getattr(layers, "set_autotp_mode", lambda training: None)(training=False)
