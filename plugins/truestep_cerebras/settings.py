"""The target's options, from text to the values that the SDK takes. No torch is imported here."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from typing import Any, Callable, Mapping

from truestep import Option, SetupError

_SWITCH = ("true", "false")


def _text(text: str) -> str:
    if not text:
        raise ValueError("give a value, or leave the option out")
    return text


def _address(text: str) -> str:
    # The SDK puts the host into a shell command.
    match = re.fullmatch(r"\w[\w.-]*:(\d{1,5})", text, re.ASCII)
    if not (match and 0 < int(match[1]) < 2**16):
        raise ValueError("write HOST:PORT, such as cluster.example.com:9000")
    return text


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("give a whole number")
    return int(text)


def _path(text: str) -> str:
    # A worker has another working folder.
    return os.path.abspath(os.path.expanduser(_text(text)))


def _each(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(part.strip()) for part in text.split(",") if part.strip()]


def _notifications(text: str) -> list[dict[str, Any]]:
    try:
        targets = json.loads(text)
    except (ValueError, RecursionError):
        targets = None
    if not (isinstance(targets, list) and all(isinstance(target, dict) for target in targets)):
        raise ValueError('give a list in JSON, such as [{"mailto": ["me@example.com"]}]')
    return targets


def _micro_batch_size(text: str) -> int | str | None:
    if text.lower() in ("auto", "none"):
        return "auto" if text.lower() == "auto" else None
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError("give auto, none or a number of rows")
    return int(text)


def _switch(name: str, summary: str) -> tuple[Option, Callable[[str], Any]]:
    return Option(name, summary, choices=_SWITCH), lambda text: text == "true"


_CLUSTER_FIELDS: tuple[tuple[Option, Callable[[str], Any]], ...] = (
    (Option("mgmt_address", "HOST:PORT of a cluster; without it none is contacted"), _address),
    (Option("mgmt_namespace", "the cluster's namespace"), _text),
    (Option("credentials_path", "the cluster's certificate file", path="one"), _path),
    (Option("num_csx", "systems to run on", count=True), _whole),
    (Option("max_wgt_servers", "the most weight servers; 0 lets the cluster choose"), _whole),
    (Option("max_act_per_csx", "the most activation servers to a system; 0 likewise"), _whole),
    (Option("num_workers_per_csx", "input workers to a system", count=True), _whole),
    (Option("cbcore_image", "the appliance's container image"), _text),
    (Option("job_labels", "KEY=VALUE,... to label each job with"), _each(_text)),
    (Option("job_priority", "the jobs' place in the queue", choices=("p1", "p2", "p3")), _text),
    (
        Option("job_time_sec", "the time limit of a job, less its wait", count=True, seconds=True),
        _whole,
    ),
    (
        Option("mount_dirs", "DIR,... to mount, besides the work folder", path="several"),
        _each(_path),
    ),
    (
        Option("python_paths", "DIR,... for the input workers, besides truestep's", path="several"),
        _each(_path),
    ),
    _switch("automount", "find mounts and Python paths unasked"),
    _switch("mount_all", "with automount, mount every volume of the cluster"),
    _switch("disable_mount_check", "do not check folders against the cluster's volumes"),
    _switch("disable_version_check", "do not compare the SDK's version with the cluster's"),
    (Option("workflow_id", "a workflow for the jobs to join"), _text),
    (Option("notifications", "whom to tell of cluster events, as a list in JSON"), _notifications),
)
CLUSTER_OPTIONS = tuple(option for option, _ in _CLUSTER_FIELDS)
"""One for each field of the SDK's `ClusterConfig`, under its name."""

OPTIONS = (
    *CLUSTER_OPTIONS,
    Option("compile_only", "have the cluster compile each step, and run none", choices=_SWITCH),
    Option("precision_level", "the SDK's precision optimization level", choices=("0", "1", "2")),
    Option("micro_batch_size", "rows to a tile of the compiler's accumulation, auto or none"),
    Option("loss_interval", "fetch the loss every this many steps", count=True),
    Option(
        "image_wait", "how long to wait for the input workers' image; 0 asks for none", seconds=True
    ),
)


@dataclass(frozen=True)
class Settings:
    cluster: Mapping[str, Any]
    """The fields of `ClusterConfig` that the user gave."""
    compile_only: bool
    precision_level: int
    micro_batch_size: int | str | None
    loss_interval: int
    image_wait: int

    @property
    def address(self) -> str | None:
        return self.cluster.get("mgmt_address")

    @classmethod
    def read(cls, options: Mapping[str, str]) -> Settings:
        def value(name: str, read: Callable[[str], Any], default: str = "") -> Any:
            text = options.get(name, default)
            try:
                return read(text)
            except ValueError as cure:
                raise SetupError(f"option {name} is {text!r}; {cure}") from None

        settings = cls(
            {o.name: value(o.name, read) for o, read in _CLUSTER_FIELDS if o.name in options},
            options.get("compile_only") == "true",
            value("precision_level", _whole, "1"),
            value("micro_batch_size", _micro_batch_size, "auto"),
            value("loss_interval", _whole, "1"),
            value("image_wait", _whole, "1800"),
        )
        if settings.compile_only and not settings.address:
            raise SetupError(
                "compile_only needs a cluster; add --target-option mgmt_address=HOST:PORT. "
                "Without one, the lowering suite still lowers each workload offline"
            )
        return settings
