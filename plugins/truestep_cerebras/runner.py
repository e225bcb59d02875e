"""The worker's half of the checks of lowering and of scenario E.

Each function takes `(context, spec)`, and says what it saw. The checks say what is right.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from truestep import Batch, Context, Progress, RunSpec
from truestep_cerebras import feed, sdk
from truestep_cerebras.job import JobFailed
from truestep_cerebras.trainer import CerebrasTrainer

# What an input worker does with the function that the SDK sends it.
_INPUT_WORKER = """
import sys, dill
function, arguments = dill.loads(sys.stdin.buffer.read())
loader = function(*arguments)
loader.load_state_dict({"position": 1})
for _, batch in zip(range(2), loader):
    print("rows", sum(tensor.double().sum().item() for tensor in batch.values()))
"""


def new_trainer(context: Context, spec: RunSpec, **options: str) -> CerebrasTrainer:
    context = dataclasses.replace(context, options={**context.options, **options})
    return CerebrasTrainer(context.workload.build(spec), spec, context)


def batches(context: Context, spec: RunSpec, count: int) -> list[Batch]:
    return [context.workload.batch(spec, index) for index in range(count)]


def differing(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> list[str]:
    shared = [name for name in one if name in other]
    return sorted({*one} ^ {*other} | {n for n in shared if not torch.equal(one[n], other[n])})


def without_a_step(
    context: Context, spec: RunSpec, evaluate: bool = False, **options: str
) -> dict[str, Any]:
    """Submit the job that the appliance would get, in the mode that the spec names."""
    trainer = new_trainer(context, spec, **options)
    if spec.sparsity is not None:
        trainer.prune(context.workload.masks(trainer.model, spec.sparsity))
    job = trainer.new_job(batches(context, spec, 1 if evaluate else 2), evaluate)
    try:
        outcome = trainer.submit(job)
    except JobFailed as failure:
        return {"rejected": str(failure)}
    written = sorted(set(job.checkpoint(0).parent.iterdir()) - {job.checkpoint(0)})
    return {
        **outcome,
        "steps": sum(loss is not None for loss in outcome["losses"]),
        "checkpoints": [path.name for path in written],
        "folder": str(job.folder),
        "code": str(sdk.CODE),
    }


def formats(context: Context, spec: RunSpec) -> dict[str, Any]:
    source = new_trainer(context, spec)
    saved, plain = source.save(context.scratch, Progress()), context.scratch / "plain.pt"
    torch.save({"model": source.weights()}, plain)
    other = new_trainer(context, spec.with_other_weights())
    differed = bool(differing(other.weights(), source.weights()))
    other.load(plain, weights_only=True)
    return {
        "signature": saved.read_bytes()[1:4].decode("latin-1"),
        "differed before the load": differed,
        "differ after the load": differing(other.weights(), source.weights()),
    }


class _Interruption(Tensor):
    """A tensor that ends the save when its turn comes."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise KeyboardInterrupt


def interrupted_save(context: Context, spec: RunSpec) -> dict[str, Any]:
    trainer, root = new_trainer(context, spec), context.scratch / "checkpoints"
    root.mkdir()
    whole = trainer.save(root, Progress(1))
    trainer.program.loader_state = {"position": torch.zeros(1).as_subclass(_Interruption)}  # type: ignore[dict-item]
    with contextlib.suppress(KeyboardInterrupt):
        trainer.save(root, Progress(2))
    remains = sorted(set(root.iterdir()) - {whole})
    return {
        "left a part": bool(remains),
        "listed": [path.name for path in trainer.checkpoints(root)],
        "parts that load": [path.name for path in remains if _loads(context, spec, path)],
    }


def _loads(context: Context, spec: RunSpec, path: Path) -> bool:
    try:
        new_trainer(context, spec).load(path, weights_only=True)
    except (RuntimeError, OSError):
        return False
    return True


def short_run(context: Context, spec: RunSpec, steps: int, **options: str) -> dict[str, Any]:
    trainer = new_trainer(dataclasses.replace(context, observed=False), spec, **options)
    losses: list[float | None] = []
    trainer.run(batches(context, spec, steps), losses.append)
    saved = trainer.save(context.scratch, Progress(steps, steps))
    return {
        "fetched": [step for step, loss in enumerate(losses, 1) if loss is not None],
        "left": [p.name for p in context.scratch.rglob("*") if p.is_file() and p != saved],
    }


def input_elsewhere(context: Context, spec: RunSpec) -> dict[str, Any]:
    """Run the input function in a bare process that has only the cluster's Python paths."""
    import dill

    trainer, given = new_trainer(context, spec), batches(context, spec, 3)
    job = trainer.new_job(given)
    loader = feed.loader(job.folder, job.batches)
    cluster = sdk.cluster_config(trainer.settings, job.folder)
    done = subprocess.run(
        [sys.executable, "-c", _INPUT_WORKER],
        input=dill.dumps((loader.input_fn, loader.input_fn_params[0]), recurse=True),
        cwd=os.sep,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(cluster.python_paths)},
        capture_output=True,
    )
    lines = done.stdout.decode().splitlines()
    return {
        "error": done.stderr.decode().splitlines()[-1:] if done.returncode else [],
        "read": [float(line.split()[1]) for line in lines if line.startswith("rows ")],
        "written": [sum(t.double().sum().item() for t in b.inputs.values()) for b in given[1:]],
    }
