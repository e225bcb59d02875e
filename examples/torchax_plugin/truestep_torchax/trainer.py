"""Trains a PyTorch model on XLA: torchax traces it, JAX differentiates it, optax updates it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import optax
import torch

import truestep
from truestep import Backend, Batch, Context, Numerics, Progress, RunSpec, Site, Trainer
from truestep_torchax.stack import env, torchax

# Compiled functions outlive a trainer, since the worker stays warm.
COMPILED: dict[RunSpec, Any] = {}


def loss_and_buffers(model: Any, dtype: str, masters: Any, buffers: Any, inputs: Any) -> Any:
    weights = jax.tree.map(lambda master: master.astype(dtype), masters)
    weights, buffers, inputs = env.j2t_iso((weights, buffers, inputs))
    with env:
        loss = torch.func.functional_call(model, {**weights, **buffers}, (inputs,))
    return env.t2j_iso((loss, buffers))


def optimizer_for(spec: RunSpec, dimensions: int, factor: Any) -> Any:
    rate, decay = spec.hyperparameters(dimensions)
    rate, with_decay = rate * factor, optax.add_decayed_weights(decay)
    builders = {
        "sgd": lambda: optax.chain(with_decay, optax.sgd(rate)),
        "momentum": lambda: optax.chain(with_decay, optax.sgd(rate, spec.momentum)),
        "adamw": lambda: optax.adamw(rate, *spec.betas, spec.eps, weight_decay=decay),
    }
    return spec.algorithm.pick(builders)()


def optimizer(spec: RunSpec, factor: Any = 1.0) -> Any:
    groups = {kind: optimizer_for(spec, kind, factor) for kind in (1, 2)}
    by_group = optax.partition(groups, lambda tree: {n: 1 + (t.ndim > 1) for n, t in tree.items()})
    clipping = optax.clip_by_global_norm(spec.clip) if spec.clip else optax.identity()
    return optax.chain(clipping, by_group)


def train_step(spec: RunSpec, forward: Any, state: Any, stacked: Any, factor: Any) -> Any:
    def one(buffers: Any, inputs: Any) -> Any:
        differentiated = jax.value_and_grad(forward, has_aux=True)
        (loss, buffers), gradients = differentiated(state["masters"], buffers, inputs)
        return buffers, (loss, gradients)

    buffers, each = jax.lax.scan(one, state["buffers"], stacked)
    loss, gradients = jax.tree.map(lambda values: values.mean(0), each)
    updates, slots = optimizer(spec, factor).update(gradients, state["slots"], state["masters"])
    masters = optax.apply_updates(state["masters"], updates)
    return {"masters": masters, "buffers": buffers, "slots": slots}, loss, gradients


class TorchaxTrainer(Trainer):
    repeat_with = "truestep_torchax.repeat"

    @classmethod
    def backend(cls, site: Site) -> Backend:
        device = jax.devices()[0]
        versions = {package.__name__: package.__version__ for package in (jax, torchax, optax)}
        is_accelerator = device.platform != "cpu"
        return Backend(
            f"xla_{device.platform}", is_accelerator, f"XLA on {device.device_kind}", versions
        )

    def __init__(self, model: torch.nn.Module, spec: RunSpec, context: Context) -> None:
        super().__init__(model, spec, context)
        self.numerics = Numerics(
            storage=spec.precision, compute=spec.precision, clip_eps=0.0, unused_get_zeros=True
        )
        tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        masters = env.t2j_copy({n: t.detach() for n, t in tensors.items() if t.requires_grad})
        buffers = env.t2j_copy({n: t.detach() for n, t in tensors.items() if n not in masters})
        slots = optimizer(spec).init(masters)
        self.state = {"masters": masters, "buffers": buffers, "slots": slots}
        self.updates, self.last_gradients = 0, {}
        dtype = "bfloat16" if spec.precision == "bf16" else "float32"
        forward = functools.partial(loss_and_buffers, model, dtype)
        step = functools.partial(train_step, spec, forward)
        self.compiled = COMPILED.setdefault(
            dataclasses.replace(spec.graph(), lr=spec.lr), jax.jit(step)
        )

    def step(self, batch: Batch) -> float:
        shape = (self.spec.accumulation, self.spec.micro_batch)
        stacked = env.t2j_copy({name: t.unflatten(0, shape) for name, t in batch.inputs.items()})
        factor = self.spec.rate_factor(self.updates)
        self.state, loss, self.last_gradients = self.compiled(self.state, stacked, factor)
        self.updates += 1
        return float(loss)

    def master_weights(self) -> Any:
        return env.j2t_copy(self.state["masters"])

    def weights(self) -> Any:
        dtype = truestep.DTYPES[self.spec.precision]
        rounded = {name: master.to(dtype) for name, master in self.master_weights().items()}
        return {**rounded, **env.j2t_copy(self.state["buffers"])}

    def gradients(self) -> Any:
        return env.j2t_copy(self.last_gradients)

    def save(self, root: Path, progress: Progress) -> Path:
        path = truestep.new_checkpoint_folder(root, progress.step)
        leaves = {str(n): leaf for n, leaf in enumerate(jax.tree.leaves(self.state))}
        state = {"leaves": leaves, **dataclasses.asdict(progress)}
        torchax.save_checkpoint(state, str(path), progress.step)
        return path

    def load(self, path: Path, weights_only: bool) -> Progress:
        saved = torchax.load_checkpoint(str(path))
        stored = saved.pop("leaves")
        leaves = [jax.numpy.asarray(stored[str(n)]) for n in range(len(stored))]
        state = jax.tree.unflatten(jax.tree.structure(self.state), leaves)
        if weights_only:
            self.state = {**state, "slots": self.state["slots"]}
            return Progress()
        self.state, self.updates = state, saved["step"]
        return Progress(**saved)
