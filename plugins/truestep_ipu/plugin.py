"""What the `ipu` target offers."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Mapping

from truestep import Config, Devices, Option, RunSpec, SetupError, Target, hookimpl, known_devices
from truestep_ipu import own_cases

FROM_POPTORCH = (
    *("fp16", "static_loss_scale", "lamb", "schedule", "groups", "clipping", "accumulation"),
    *("device_iterations", "dropout", "gradients", "optimizer_state", "evaluation"),
)
FROM_PLUGIN = ("serialization", "sparsity", "export", "checkpoint_listing", "never_overwrites")
VARIANTS = {"rounding": ("nearest", "stochastic")}
MOST_IPUS = 64
_IPUS_FOR_LARGE_MODELS = 4  # BERT-base and GPT-2 with AdamW in fp32 fit on no fewer
# Each theme is built once, on the configuration that can run the most of it: see docs/coverage.md.
_TAKES = {
    "single": (
        *("build_awkward", "build_fp16", "damage_given"),
        *("converge_plain", "converge_unit_16", "large_benchmarks"),
    ),
    "pipelined": (
        *("build_everything", "build_bf16", "build_dropout", "build_sparse", "build_momentum_mask"),
        *("bert_pretraining", "new_process", "damage", "converge_unit"),
    ),
    "replicated": ("build_plain", "converge_plain", "converge_plain_16"),
}
# Shares that go elsewhere when the run removes what set their taker apart.
_WITH_ONE_RANK = {
    "build_plain": "single",
    "build_awkward": "replicated",
    "damage_given": "pipelined",
}
_WITH_PINNED_ACCUMULATION = {"build_sparse": "replicated", "build_momentum_mask": "single"}


def refuse(spec: RunSpec) -> str | None:
    if spec.clip is not None and spec.optimizer != "adamw":
        return "of PopTorch's optimizers only AdamW clips the averaged, unscaled gradient"
    if spec.device_iterations > 1 and spec.schedule != "constant":
        return "the rate cannot change between device iterations"
    if spec.variant("rounding") == "stochastic" and spec.precision != "fp16":
        return "stochastic rounding applies to fp16"
    if spec.serialization > 1 and spec.optimizer == "lamb":
        return "LAMB scales each part of a split embedding by that part's own norm"
    return None


_SINGLE = Config("single", "one IPU", FROM_POPTORCH, FROM_PLUGIN, variants=VARIANTS, refuse=refuse)
IPU = Target(
    name="ipu",
    summary="Graphcore IPUs through PopTorch",
    trainer="truestep_ipu.trainer:IpuTrainer",
    compiles=True,
    configs=(
        dataclasses.replace(_SINGLE, takes=_TAKES["single"], own_cases_full=own_cases.FULL),
        dataclasses.replace(
            _SINGLE,
            name="pipelined",
            summary="embedding and head on IPU 0, the blocks on the others",
            # PopTorch recomputes only in a pipeline.
            from_stack=(*FROM_POPTORCH, "recompute"),
            workload_traits=("blocks",),
            takes=_TAKES["pipelined"],
        ),
        dataclasses.replace(
            _SINGLE,
            name="replicated",
            summary="one IPU to each replica",
            replicated=True,
            takes=_TAKES["replicated"],
        ),
    ),
    options=(
        Option(
            "backend",
            "auto takes hardware, else the vendor's IPU Model, else the bundled emulator",
            "auto",
            ("auto", "hardware", "ipu_model", "emulator"),
        ),
        Option("ipus", "IPUs in the pipeline", "2", ("2", "4", "8", "16")),
        Option("wait", "how long to wait for free IPUs (default: 10m)", count=True, seconds=True),
    ),
)


@hookimpl
def truestep_targets() -> list[Target]:
    return [IPU]


@hookimpl
def truestep_checks() -> list[Path]:
    return [Path(__file__).parent / "checks" / "test_traps.py"]


@hookimpl
def truestep_known_failures() -> list[Path]:
    return [Path(__file__).with_name("known_failures.toml")]


@hookimpl
def truestep_adapt_config(config: Config, options: Mapping[str, str], ranks: int) -> Config | None:
    if config.replicated and (ranks & (ranks - 1) or ranks > MOST_IPUS):
        raise SetupError(
            f"ipu:replicated cannot have {ranks} replicas, since IPUs come in powers of two; "
            "give --target-ranks 1, 2, 4, 8, 16, 32 or 64"
        )
    if ranks == 1:
        config = _with_moved_shares(config, _WITH_ONE_RANK)
    if "accumulation" in options:
        config = _with_moved_shares(config, _WITH_PINNED_ACCUMULATION)
    if config.name != "pipelined":
        return config
    ipus = int(options["ipus"])
    if ipus >= _IPUS_FOR_LARGE_MODELS and config.takes is not None:
        config = dataclasses.replace(config, takes=(*config.takes, "large_benchmarks"))
    stages = ipus + 1  # the head returns to the embedding's IPU
    return dataclasses.replace(config, devices=ipus, min_accumulation=2 * stages - 1)


def _with_moved_shares(config: Config, takers: Mapping[str, str]) -> Config:
    if config.name not in _TAKES or config.takes is None:
        return config
    kept = (share for share in config.takes if share not in takers)
    gained = (share for share, taker in takers.items() if taker == config.name)
    return dataclasses.replace(config, takes=(*kept, *gained))


@hookimpl
def truestep_devices(options: Mapping[str, str]) -> Devices | None:
    # The list also has each group of IPUs that can be attached as one.
    single = r"^-\+- Id: *\[(\d+)\], \w+: *\[(?!Multi)"
    lister = ("gc-info", "--list-devices") if options["backend"] in ("auto", "hardware") else ()
    return Devices("ipu", lister, single, environment=known_devices("cpu").environment)
