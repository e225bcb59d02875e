"""Importing the SDK, and opening its backends. Every other module takes `cstorch` from here."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep import Backend, SetupError
from truestep_cerebras.settings import Settings

_CURE = (
    "In a clone of truestep, `make cerebras` builds an environment with it and runs the suites. "
    "Elsewhere, run `pip install cerebras-pytorch==2.10.0 transformers==4.46.3` in a new "
    "Python 3.11 environment, and give that as --target-python"
)

try:
    import cerebras.pytorch as cstorch
except Exception as error:  # beside another torch, its native library fails in many ways
    _is_absent = isinstance(error, ModuleNotFoundError) and error.name in (
        "cerebras",
        "cerebras.pytorch",
    )
    _problem = "is not installed" if _is_absent else f"does not import ({error})"
    raise SetupError(f"cerebras-pytorch {_problem} in {sys.executable}. {_CURE}") from None

__all__ = ["CODE", "cluster_config", "cpu_backend", "cstorch", "csx_backend", "describe", "read"]

_NO_CLUSTER = "127.0.0.1:9"
"""Given no address, the SDK would take the site's own cluster from a file."""
CODE = Path(__file__).resolve().parents[1]
"""The copy of truestep's packages in the work folder."""


def describe(settings: Settings) -> Backend:
    """What the cases will run on. Bad cluster options stop the run here, with one message."""
    cluster_config(settings, CODE)
    versions = {"cerebras-pytorch": cstorch.__version__.partition("+")[0]}
    if not settings.address:
        where = "the SDK's CPU backend, which proves its optimizers and checkpoints, not a wafer"
        return Backend("cpu_backend", False, where, versions)
    if settings.compile_only:
        where = f"the compiler of the cluster at {settings.address}, compile-only: no step is taken"
        return Backend("compile_only", False, where, versions)
    return Backend("wafer", True, f"a wafer of the cluster at {settings.address}", versions)


def cluster_config(settings: Settings, folder: Path, offline: bool = False) -> Any:
    """The user's fields, and what the input workers need to import our code and read `folder`."""
    fields = dict(settings.cluster)
    fields["mount_dirs"] = [*fields.get("mount_dirs", ()), str(CODE), str(folder)]
    fields["python_paths"] = [*fields.get("python_paths", ()), str(CODE)]
    if offline or not settings.address:
        fields["mgmt_address"] = _NO_CLUSTER
    if "credentials_path" in fields and not Path(fields["credentials_path"]).is_file():
        raise SetupError(
            f"option credentials_path is {fields['credentials_path']}, which is not a file; "
            "give the cluster's certificate"
        )
    try:
        return cstorch.distributed.ClusterConfig(**fields)
    except (TypeError, ValueError) as error:
        raise SetupError(f"the SDK refuses a cluster option; correct it: {error}") from None


def cpu_backend(artifacts: Path) -> Any:
    """A process has one backend for life."""
    try:
        backend = cstorch.backend()
    except RuntimeError:
        backend = cstorch.backend("CPU")
    backend.artifact_dir = artifacts
    return backend


def csx_backend(mode: str, settings: Settings, folder: Path) -> Any:
    """It changes torch for the rest of the process, so only a job's own process may call this."""
    flags = cstorch.backends.csx
    flags.precision.optimization_level = settings.precision_level
    flags.performance.micro_batch_size = settings.micro_batch_size
    flags.debug.log_initialization = False
    cstorch.amp.set_half_dtype("bfloat16")
    return cstorch.backend(
        "CSX",
        artifact_dir=folder / "artifacts",
        validate_only=mode == "validate_only",
        compile_only=mode == "compile_only",
        cluster_config=cluster_config(settings, folder, offline=mode == "validate_only"),
    )


def read(file: Path, **options: Any) -> dict[str, Any]:
    """`cstorch.load` gives tensors that read the file when first used, and it may be gone then."""
    state: dict[str, Any] = tree_map_only(
        Tensor, lambda tensor: tensor.detach().clone(), cstorch.load(str(file), **options)
    )
    return state
