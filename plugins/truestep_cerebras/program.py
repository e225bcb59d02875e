"""One model under the SDK. The CPU backend runs this step, validate-only lowers it, and a wafer
would run it, so it keeps the wafer's rules: it is traced once, and reads no tensor's value.
"""

from __future__ import annotations

import contextlib
import gc
import time
from pathlib import Path
from typing import Any, Callable, Mapping
from unittest import mock

import torch
from torch import Tensor, nn

from truestep import Batch, RunSpec
from truestep_cerebras import feed
from truestep_cerebras.optimizers import build_optimizer, build_schedules
from truestep_cerebras.sdk import cstorch

Inputs = Mapping[str, Tensor]
_MASK = "_mask"
# On the CSX backend a weight's `detach` does nothing. A trap shows that, so it need not hide
# what else these would find. A user's model gets the SDK as it is.
_DETACHING = ("gpt_unit", "gpt_unit_text")


class _Holder(nn.Module):
    """`cstorch.compile` sets `device` on its model, which transformers' models do not allow."""

    def __init__(self, model: nn.Module, mends_detach: bool) -> None:
        super().__init__()
        self.model, self.mends_detach = model, mends_detach

    def forward(self, inputs: Inputs) -> Any:
        if not self.mends_detach:
            return self.model(inputs)
        with mock.patch.object(cstorch.nn.Parameter, "detach", Tensor.detach):
            return self.model(inputs)


class Program:
    def __init__(self, model: nn.Module, spec: RunSpec, backend: Any) -> None:
        gc.collect()  # each run starts by visiting every model that the backend still knows
        self.model, self.spec = model, spec
        self.compiled = cstorch.compile(_Holder(model, spec.workload in _DETACHING), backend)
        self.optimizer = build_optimizer(model, spec)
        self.schedules = build_schedules(self.optimizer, spec)
        self.sparsity: Any = None
        self.loader_state: Mapping[str, int] = {"position": 0}
        self.losses: dict[int, float] = {}
        """Those that the latest run fetched, by the number of the step within it."""
        self.seconds: list[float] = []
        """How long it waited for each of them."""
        self.show_gradients: Callable[[Inputs], None] | None = None

    def step(self, inputs: Inputs) -> Tensor:
        total = self._mean_loss(inputs)
        if self.show_gradients:
            parameters = self.model.named_parameters()
            gradients = {name: p.grad for name, p in parameters if p.grad is not None}
            cstorch.step_closure(self.show_gradients)(gradients)
        if self.spec.clip is not None:
            nn.utils.clip_grad_norm_(list(self.model.parameters()), self.spec.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for schedule in self.schedules:
            schedule.step()
        return total

    def _mean_loss(self, inputs: Inputs) -> Tensor:
        count = self.spec.accumulation
        # A wafer gets the batch whole: its compiler does the tiling.
        parts = Batch(0, inputs, self.spec).micro_batches() if count > 1 else [inputs]
        losses = []
        for part in parts:
            is_narrow = self.spec.precision == "bf16"
            with cstorch.amp.autocast(torch.bfloat16) if is_narrow else contextlib.nullcontext():
                loss = self.compiled(part) / count if count > 1 else self.compiled(part)
            if torch.is_grad_enabled():
                loss.backward()
            losses.append(loss.detach())
        total: Tensor = sum(losses[1:], losses[0])
        return total

    def train(
        self,
        folder: Path,
        indices: range,
        at_checkpoint: Callable[[int], None],
        every_step: bool,
        loss_interval: int = 1,
    ) -> None:
        """Take a step on each of these batches of `folder`.

        `at_checkpoint` is called after the last step, or after every one, with its number.
        """
        loader = feed.loader(folder, indices)
        executor = cstorch.utils.data.DataExecutor(
            loader,
            num_steps=len(indices),
            checkpoint_steps=1 if every_step else len(indices),
            activation_steps=loss_interval,
        )

        def checkpoint() -> None:
            self.loader_state = loader.state_dict()
            at_checkpoint(executor.user_iteration)

        self.compiled.train()
        self._execute(executor, self.step, cstorch.checkpoint_closure(checkpoint))

    def evaluate(self, folder: Path, index: int) -> None:
        loader = feed.loader(folder, range(index, index + 1))
        self.compiled.eval()
        executor = cstorch.utils.data.DataExecutor(loader, num_steps=1)
        self._execute(executor, torch.no_grad()(self._mean_loss), lambda: None)

    def _execute(
        self, executor: Any, step: Callable[[Inputs], Tensor], then: Callable[[], None]
    ) -> None:
        def fetch(loss: Tensor) -> None:
            # Only the CPU backend calls closures at the other steps too.
            if executor.run_context.is_activation_step:
                self.losses[executor.user_iteration] = loss.item()
                self.seconds.append(time.perf_counter() - began - sum(self.seconds))

        self.losses, self.seconds, began = {}, [], time.perf_counter()
        traced, closure = cstorch.trace(step), cstorch.step_closure(fetch)
        for inputs in executor:
            closure(traced(inputs))
            then()

    def sparsify(self, masks: Inputs) -> None:
        """Put `cstorch.sparse` in charge of these weights. `restore` or `prune` sets the masks."""
        levels = {name: 1 - int(mask.sum()) / mask.numel() for name, mask in masks.items()}
        self.sparsity = cstorch.sparse.configure(
            [{"sparsity": level, "param_filter": name} for name, level in levels.items()]
        )
        self.sparsity.apply(self.model)
        self.sparsity.apply(self.optimizer)

    def prune(self, masks: Inputs) -> None:
        self.sparsify(masks)
        # A mask that is set in any other way is replaced when the run starts.
        self.model.load_state_dict({n + _MASK: mask for n, mask in masks.items()}, strict=False)
        for parameter in self.sparsity.get_sparse_params(self.model):
            self.sparsity.prune_weight(parameter)  # which would wait for the next forward pass

    def split(self, tensors: Inputs) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The plain model's tensors in a state of the model, and the masks by their weights."""
        names = {name + _MASK: name for name, _ in self.model.named_parameters()}
        plain = {name: tensor for name, tensor in tensors.items() if name not in names}
        return plain, {names[key]: tensor for key, tensor in tensors.items() if key in names}

    def state(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedules": [schedule.state_dict() for schedule in self.schedules],
            "dataloader": self.loader_state,
            "random": torch.get_rng_state(),
        }

    def restore_model(self, tensors: Inputs) -> None:
        masks = self.split(tensors)[1]
        if masks and self.sparsity is None:
            self.sparsify(masks)
        self.model.load_state_dict(tensors)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.restore_model(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for schedule, saved in zip(self.schedules, state["schedules"]):
            schedule.load_state_dict(saved)
        self.loader_state = state["dataloader"]
        torch.set_rng_state(state["random"])
