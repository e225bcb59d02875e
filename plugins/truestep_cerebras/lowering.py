"""Telling a step that lowered from one that only seemed to, and saying what stopped it."""

from __future__ import annotations

import dataclasses
import os
import re
import traceback
from pathlib import Path
from typing import Any

import torch

from truestep_cerebras.sdk import cstorch

_SDK = Path(cstorch.__file__).parent
_LACKING = re.compile(r"(?:does not yet support `aten::|legalize operation 'torch\.aten\.)(\w+)")


class FalsePass(Exception):
    """The SDK raised nothing, and wrote no IR."""


def search_path() -> str:
    """The SDK's own `torch-cirh-opt` first: the launcher that pip installs drops its status."""
    return os.pathsep.join([str(_SDK / "lib"), os.environ.get("PATH", os.defpath)])


def evidence(backend: Any) -> dict[str, Any]:
    """The size of the IR, and the settings as the SDK holds them after the run."""
    artifacts = Path(backend.artifact_dir) / "executors" / "latest"
    file = artifacts / "cirh.mlir"
    text = file.read_text(encoding="utf-8") if file.exists() else ""
    if "cirh." not in text:
        causes = [path.read_text(encoding="utf-8") for path in artifacts.glob("traceback_*.json")]
        raise FalsePass(f"the SDK reported success, but wrote no IR. {' '.join(causes)[:600]}")
    flags, cluster = cstorch.backends.csx, backend.cluster_config
    fields = {field.name: getattr(cluster, field.name) for field in dataclasses.fields(cluster)}
    fields["mount_dirs"] = [str(mount.path) for mount in fields["mount_dirs"]]
    fields["notifications"] = [dataclasses.asdict(target) for target in fields["notifications"]]
    return {
        "operations": text.count("cirh."),
        "sparse": "sparsity" in text,
        "precision_level": flags.precision.optimization_level,
        "micro_batch_size": flags.performance.micro_batch_size,
        "cluster": fields,
    }


def explain(error: BaseException) -> str:
    """The SDK's message, and the last line of the model's own code that led to it."""
    libraries = (str(_SDK.parent), str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries) and frame.line]
    words = str(error).partition("Check graph dump")[0].split()  # a native stack trace follows
    # The check of compiled operators lists every call that was refused, and needs them all.
    most = None if type(error).__name__ == "CallsRefused" else 800
    message = f"{type(error).__name__}: {' '.join(words)[:most]}"
    if not own:
        return message
    return f"{message} (at {Path(own[-1].filename).name}:{own[-1].lineno}: {own[-1].line})"


def lacking(message: str) -> str | None:
    """The operator for which the SDK has no lowering, if that is why it rejected a step."""
    found = _LACKING.search(message)
    return f"aten::{found[1]}" if found else None
