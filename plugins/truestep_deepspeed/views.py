"""An engine's tensors under the plain model's names."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

import truestep
from truestep_deepspeed.shards import Piece, assemble, master_pieces, zero3_partition


class Views:
    def __init__(self, model: nn.Module) -> None:
        """Built before the engine, while every tensor still has its shape."""
        self.model = model
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.parameters = dict(model.named_parameters())
        self.trainable = {n: p.shape for n, p in self.parameters.items() if p.requires_grad}
        self._given: dict[int, Tensor] = {}

    def attach(self, engine: Any, observed: bool) -> None:
        self.engine = engine
        self.assemble: Callable[..., dict[str, Tensor]] = functools.partial(
            assemble, device=engine.device
        )
        self.is_pipeline = engine.pipeline_parallelism
        self.is_here = {id(t) for t in engine.module.state_dict(keep_vars=True).values()}
        # Both ends of a pipeline hold a tied weight. The first one's copy goes by the first name.
        names = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        self.aliases = set(names) - set(self.parameters)
        self.tied = {id(self.model.get_parameter(name)) for name in self.aliases}
        if observed:
            engine.basic_optimizer.register_step_pre_hook(self._note_gradients)

    def _note_gradients(self, optimizer: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        # At ZeRO 3, DeepSpeed's CPU Adam unscales and clips as it reads.
        factor = kwargs.get("grad_scale", 1.0)
        for group in optimizer.param_groups:
            for holder in group["params"]:
                if holder.grad is not None:
                    self._given[id(holder)] = holder.grad * factor

    def forget_gradients(self) -> None:
        self._given.clear()

    def _shows(self, name: str, tensor: Tensor) -> bool:
        if id(tensor) not in self.is_here:
            return False
        if self.is_pipeline and id(tensor) in self.tied:
            return dist.get_rank() == (dist.get_world_size() - 1 if name in self.aliases else 0)
        return True

    def _pieces(self) -> list[Piece]:
        here = {name: p for name, p in self.parameters.items() if id(p) in self.is_here}
        pieces = master_pieces(self.engine, here)
        return [piece for piece in pieces if self._shows(piece.name, here[piece.name])]

    def state(self, suffix: str = "") -> dict[str, Tensor]:
        """The model's state dict, or the part of it whose names end in `suffix`."""
        state = {
            n: t for n, t in self.model.state_dict(keep_vars=True).items() if n.endswith(suffix)
        }
        if self.is_pipeline:
            spread = state
            pieces = [Piece(n, 0, t.numel(), t) for n, t in state.items() if self._shows(n, t)]
        else:
            spread = {name: t for name, t in state.items() if hasattr(t, "ds_tensor")}
            pieces = [piece for name, t in spread.items() for piece in zero3_partition(name, t)]
        if spread:
            whole = self.assemble(pieces, {name: self.shapes[name] for name in spread})
            state.update({name: whole[name].to(self._dtype(t)) for name, t in spread.items()})
        return state

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        """A pipeline casts only the layers of its own stage."""
        if id(tensor) in self.is_here or not isinstance(tensor, nn.Parameter):
            return tensor.dtype if id(tensor) in self.is_here else torch.float32
        dtype: torch.dtype = self.engine.get_data_types()[0]
        return dtype

    def masks(self) -> dict[str, Tensor]:
        if not any(name.endswith("_orig") for name in self.shapes):
            return {}
        return {name[: -len("_mask")]: mask.bool() for name, mask in self.state("_mask").items()}

    def weights(self) -> dict[str, Tensor]:
        masks = {f"{name}_mask": mask for name, mask in self.masks().items()}
        return truestep.apply_pruning({**self.state(), **masks})

    def masters(self) -> dict[str, Tensor]:
        if self.engine.optimizer is self.engine.basic_optimizer:
            return {}
        masks = {f"{name}_mask": mask for name, mask in self.masks().items()}
        return truestep.apply_pruning({**self.assemble(self._pieces(), self.trainable), **masks})

    def gradients(self) -> dict[str, Tensor]:
        """What the optimizer was given: reduced, unscaled and clipped."""
        return self._beside_masters(lambda holder: self._given.get(id(holder)))

    def optimizer_slot(self, slot: str) -> dict[str, Tensor]:
        state: Mapping[Tensor, Any] = self.engine.basic_optimizer.state
        return self._beside_masters(lambda holder: state.get(holder, {}).get(slot))

    def _beside_masters(self, read: Any) -> dict[str, Tensor]:
        whole = self.assemble(self._pieces(), self.trainable, read=read)
        return {truestep.unpruned_name(name): tensor for name, tensor in whole.items()}
