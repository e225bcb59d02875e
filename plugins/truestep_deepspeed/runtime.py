"""Finding DeepSpeed and its accelerator, and keeping one process fit for many engines."""

from __future__ import annotations

import contextlib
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

from truestep import Backend, Context, SetupError, Site, Unsupported, set_tf32, uses_tf32

CPU_SUBSTITUTIONS = (
    "on the CPU accelerator, collectives use gloo and not the shared-memory op, the test for fp16 "
    "support is overridden, activation checkpointing is given a dummy stream, tensors of unlike "
    "shapes are gathered by broadcasts, and DeepSpeed's own functions are not compiled"
)
TF32_STAYS_ON = "TF32 stays on with torch's switches off, so fp32 is judged within its limits"


class _WithDummyStream:
    """Older releases make a stream that they never use, and the CPU accelerator has none."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._accelerator, name)
        return (lambda **_: None) if name == "Stream" and value is None else value


def accelerator_for(options: Any) -> str:
    """By DeepSpeed's name for it."""
    if options["accelerator"] != "auto":
        return str(options["accelerator"])
    found = (n for n in ("cuda", "xpu") if hasattr(torch, n) and getattr(torch, n).is_available())
    return os.environ.get("DS_ACCELERATOR") or next(found, "cpu")


def describe(site: Site) -> Backend:
    if importlib.util.find_spec("deepspeed") is None:
        raise SetupError(
            f"{sys.executable} has no deepspeed; install it (pip install '.[deepspeed]' in "
            "truestep's checkout), or give --target-python an interpreter that has it"
        )
    name = accelerator_for(site.options)
    is_chosen = site.options["accelerator"] != "auto" or "DS_ACCELERATOR" in os.environ
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = not hidden and any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/kfd"))
    is_expected = name == "cuda" or (name == "cpu" and has_driver and not is_chosen)
    if is_expected and not torch.cuda.is_available():
        raise SetupError(
            f"torch {torch.__version__} cannot use a GPU here; install a CUDA build that fits "
            "the driver, or ask for the CPU with --target-option accelerator=cpu"
        )
    deepspeed = load(name)
    versions = {"deepspeed": deepspeed.__version__}
    if name == "cpu":
        description = "DeepSpeed's CPU accelerator with gloo: the real engine, but no GPU"
        return Backend("cpu_accelerator", False, description, versions)
    if not deepspeed.get_accelerator().device_count():
        raise SetupError(
            f"DeepSpeed finds no {name} device; check its driver, or ask for the CPU with "
            "--target-option accelerator=cpu"
        )
    if name == "cuda":
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
    model = getattr(getattr(torch, name, None), "get_device_name", lambda _: name)(0)
    collectives = deepspeed.get_accelerator().communication_backend_name().upper()
    return Backend(name, True, f"{model} with {collectives}", versions, machine=model)


@functools.lru_cache(maxsize=None)
def load(name: str) -> Any:
    os.environ["DS_ACCELERATOR"] = name
    # DeepSpeed's own launcher sets this, and torchrun does not.
    os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", "1"))
    try:
        deepspeed = _import_uncompiled() if name == "cpu" else importlib.import_module("deepspeed")
    except Exception as error:
        raise SetupError(f"deepspeed is installed but fails to import: {error}") from None
    deepspeed.utils.logger.setLevel("ERROR")
    if name == "cpu":
        # It takes minutes to compile, and `deepspeed.comm.torch` as an attribute is torch itself.
        vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        accelerator = _WithDummyStream(deepspeed.get_accelerator())
        deepspeed.checkpointing.get_accelerator = lambda: accelerator
        _gather_unlike_shapes()
    _reuse_process_groups(deepspeed.comm)
    return deepspeed


def _import_uncompiled() -> Any:
    """Compiling Muon would take minutes. torch.compile reads this variable when it decorates."""
    before = os.environ.get("TORCHDYNAMO_DISABLE", "0")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        deepspeed = importlib.import_module("deepspeed")
        with contextlib.suppress(ImportError):  # old releases have no Muon
            importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
        return deepspeed
    finally:
        os.environ["TORCHDYNAMO_DISABLE"] = before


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
    """Every pipeline and mesh makes new groups, with threads and sockets that are never freed."""
    new_group = comm.new_group
    cached = functools.lru_cache(maxsize=None)(lambda ranks: new_group(list(ranks)))
    comm.new_group = lambda ranks: cached(tuple(ranks))
    comm.initialize_mesh_device = functools.lru_cache(maxsize=None)(comm.initialize_mesh_device)


def start(context: Context) -> Any:
    """The `deepspeed` module, with this rank connected to the others."""
    name, here = accelerator_for(context.options), int(os.environ["LOCAL_WORLD_SIZE"])
    deepspeed = load(name)
    accelerator, collectives = deepspeed.get_accelerator(), "gloo"
    if name != "cpu":
        if (count := accelerator.device_count()) < here:
            raise Unsupported(
                f"{here} ranks need {here} devices, and there are {count}; lower --target-ranks"
            )
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
        collectives = accelerator.communication_backend_name()
    if not deepspeed.comm.is_initialized():
        deepspeed.init_distributed(collectives, auto_mpi_discovery=False)
    return deepspeed


def keeps_tf32(deepspeed: Any) -> bool:
    """Turn it off. DeepSpeed has no say in a device that goes on using it, so that is declared."""
    set_tf32(False)
    return uses_tf32(torch.device(deepspeed.get_accelerator().current_device_name()))


def _is_prebuilt(deepspeed: Any, op: Any) -> bool:
    built = importlib.import_module("deepspeed.git_version_info")
    is_for_it = built.accelerator_name == deepspeed.get_accelerator()._name
    return is_for_it and bool(built.installed_ops.get(op.name))


def _missing_tools(deepspeed: Any, builder: str) -> list[str]:
    tools = {"ninja": "ninja", "a C++ compiler": os.environ.get("CXX", "c++")}
    if deepspeed.get_accelerator()._name == "cuda" and builder != "CPUAdamBuilder":
        homes = importlib.import_module("torch.utils.cpp_extension")
        home, name = (homes.ROCM_HOME, "hipcc") if torch.version.hip else (homes.CUDA_HOME, "nvcc")
        tools[f"{name} (under $CUDA_HOME or $ROCM_HOME)"] = os.path.join(home or "/", "bin", name)
    return [words for words, program in tools.items() if not shutil.which(program)]


@functools.lru_cache(maxsize=None)
def build_op(deepspeed: Any, builder: str, cache: Path) -> None:
    """Compile an op ahead of the engine, in a folder that parallel runs can share."""
    op = deepspeed.get_accelerator().create_op_builder(builder)
    if _is_prebuilt(deepspeed, op):
        return
    if missing := _missing_tools(deepspeed, builder):
        raise Unsupported(
            f"DeepSpeed's {op.name} is not prebuilt, and to build it needs {' and '.join(missing)}"
        )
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
        op.load()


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
