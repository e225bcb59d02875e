"""DeepSpeed's own checkpoints and converters, and the random state that they leave out."""

from __future__ import annotations

import importlib
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from truestep import Progress

CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
"""What DeepSpeed pickles beside tensors."""


def save(engine: Any, root: Path, progress: Progress) -> Path:
    engine.save_checkpoint(
        str(root), client_state={"position": progress.position, "ranks": dist.get_world_size()}
    )
    dist.barrier()
    folder = latest(root)
    on_device = None if engine.device.type == "cpu" else _accelerator().get_rng_state()
    torch.save([torch.get_rng_state(), on_device], folder / f"random{dist.get_rank()}.state")
    dist.barrier()
    return folder


def _accelerator() -> Any:
    return importlib.import_module("deepspeed").get_accelerator()


def latest(root: Path) -> Path:
    return root / (root / "latest").read_text().strip()


def load(engine: Any, path: Path, weights_only: bool) -> Progress:
    random_states = list(path.glob("random*.state"))
    if not (random_states or weights_only):
        raise FileNotFoundError(f"{path} has no random state")
    tag = path.name
    if engine.zero_optimization() and len(random_states) not in (0, dist.get_world_size()):
        tag = _make_universal(path)
        engine._config.load_universal_checkpoint = True
    whole = not weights_only
    found, client = engine.load_checkpoint(
        str(path.parent), tag, load_optimizer_states=whole, load_lr_scheduler_states=whole
    )
    if found is None:
        raise RuntimeError(f"DeepSpeed found no checkpoint in {path}")
    if weights_only:
        return Progress()
    if len(random_states) != client.get("ranks", len(random_states)):
        raise FileNotFoundError(f"{path} lacks the random state of a rank")
    if (own := path / f"random{dist.get_rank()}.state") in random_states:
        on_host, on_device = torch.load(own)
        torch.set_rng_state(on_host)
        if on_device is not None and engine.device.type != "cpu":
            _accelerator().set_rng_state(on_device)
    return Progress(engine.global_steps, client["position"])


def _make_universal(path: Path) -> str:
    """ZeRO's shards fit only the number of ranks that wrote them."""
    output = path.with_name(f"{path.name}_universal")
    if dist.get_rank() == 0 and not output.exists():
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
        command += [f"--input_folder={path}", f"--output_folder={output}"]
        command += ["--num_extract_workers=1", "--num_merge_workers=1", "--inject_missing_state"]
        subprocess.run(command, check=True)
    dist.barrier()
    return output.name


def join_shards(path: Path) -> Any:
    zero_to_fp32 = importlib.import_module("deepspeed.utils.zero_to_fp32")
    return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(path.parent), path.name)


def export(engine: Any, model: Any, folder: Path) -> None:
    """With ZeRO, as its users do: save a checkpoint, and join its shards with `zero_to_fp32`."""
    state = None
    if engine.zero_optimization():
        shards = folder.with_name("export_shards")
        engine.save_checkpoint(str(shards))
        dist.barrier()
        if dist.get_rank() == 0:
            state = join_shards(latest(shards))
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=state)
