"""Choosing between IPU hardware, Graphcore's IPU Model and the bundled emulator."""

from __future__ import annotations

import functools
import glob
import importlib
import importlib.util
import os
import shutil
import sys
from typing import Any

from truestep import Backend, SetupError, Site

_DESCRIPTIONS = {
    "hardware": "IPU hardware",
    "ipu_model": "Graphcore's IPU Model, a simulator: no IPU ran",
    "emulator": "truestep's CPU emulator, which proves the plugin and the suites, not an IPU",
}
_VARIABLES = (
    *("POPLAR_SDK_ENABLED", "POPLAR_SDK_PATH", "POPLAR_SDK", "POPTORCH_IPU_MODEL"),
    *("POPTORCH_SMALL_IPU_MODEL", "IPUOF_CONFIG_PATH", "IPUOF_VIPU_API_HOST"),
    "IPUOF_VIPU_API_PARTITION_ID",
)
_PROGRAMS = ("popc", "gc-info", "gc-monitor", "vipu")
_PATHS = ("/dev/ipu*", "/opt/poplar*", "/opt/gc/poplar*", "/etc/ipuof.conf.d", "~/.ipuof.conf.d")
_CURE = (
    "enable the Poplar SDK and give --target-python the interpreter that has poptorch, "
    "or ask for the emulator with --target-option backend=emulator"
)


def signs_of_the_sdk() -> list[str]:
    return [
        *(f"${name} is set" for name in _VARIABLES if os.environ.get(name)),
        *(f"{name} is on PATH" for name in _PROGRAMS if shutil.which(name)),
        *(
            f"{path} exists"
            for pattern in _PATHS
            for path in glob.glob(os.path.expanduser(pattern))
        ),
    ]


def describe(site: Site) -> Backend:
    """The emulator runs by itself only where nothing points to the real thing."""
    asked = site.options["backend"]
    if asked != "emulator" and importlib.util.find_spec("poptorch") is None:
        signs = signs_of_the_sdk()
        signs += ["--target-python was given"] if site.python_given else []
        signs += [f"backend={asked} was asked for"] if asked != "auto" else []
        if signs:
            raise SetupError(f"{sys.executable} has no poptorch, but {signs[0]}; {_CURE}")
    name, poptorch = load(asked)
    versions = {"poptorch": str(poptorch.__version__)}
    machine = f"IPU version {poptorch.ipuHardwareVersion()}" if name == "hardware" else ""
    return Backend(name, name == "hardware", _DESCRIPTIONS[name], versions, machine)


@functools.lru_cache(maxsize=None)
def load(asked: str) -> tuple[str, Any]:
    """The backend's name, and the module to use as `poptorch`."""
    if asked == "emulator" or importlib.util.find_spec("poptorch") is None:
        return "emulator", importlib.import_module("truestep_ipu.emulator")
    try:
        poptorch = importlib.import_module("poptorch")
    except Exception as error:  # a missing SDK library, or the wrong torch, which it asserts
        raise SetupError(f"poptorch is installed but fails to import ({error}); {_CURE}") from None
    if asked != "ipu_model" and poptorch.ipuHardwareIsAvailable():
        return "hardware", poptorch
    if asked == "hardware":
        raise SetupError(
            "poptorch finds no IPU; check `gc-monitor`, and that POPTORCH_IPU_MODEL is not set"
        )
    return "ipu_model", poptorch
