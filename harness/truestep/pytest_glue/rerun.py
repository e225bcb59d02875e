"""The command that runs one case again."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

import pytest

from truestep.planning.scope import Case
from truestep.pytest_glue.options import given_flags
from truestep.running.run import Run

_REPEATED_FLAGS = (
    "--target-python",
    "--target-launcher",
    "--target-ranks",
    "--target-nodes",
    "--workload",
    "--known-failures",
    "--truestep-level",
    "--truestep-seed",
    "--truestep-plugin",
    "--truestep-save-to",
    "--truestep-resume-from",
)


def rerun_command(run: Run, item: pytest.Item, case: Case, case_id: str) -> str:
    path = Path(os.path.relpath(item.path, item.config.invocation_params.dir))
    test = case_id.partition("::")[2]
    words = ["pytest", f"{item.path if '..' in path.parts else path}::{test}"]
    words += ["--target", case.scope.name, *given_flags(item.config, _REPEATED_FLAGS)]
    selection = case.scope.selection
    defaults = {option.name: option.default for option in selection.target.options}
    for key, value in selection.options.items():
        if value != defaults.get(key):
            words.append(f"--target-option={key}={value}")
    return shlex.join(words)
