"""Trainers with the mistakes that a plugin's author makes, one to a configuration."""

import dataclasses

from truestep_torch.trainer import TorchTrainer

from .odd import Appliance


class Slip(TorchTrainer):
    def __init__(self, model, spec, context):
        self.slip = context.config
        precision = "fp32" if self.slip == "no_bf16" else spec.precision
        eager = dataclasses.replace(context, config="eager")
        super().__init__(model, spec.replace(precision=precision), eager)
        self.spec = spec

    def step(self, batch):
        loss = super().step(batch)
        if self.slip == "live_gradients":
            self.last_gradients = {name: p.grad for name, p in self.parameters.items()}
            self.optimizer.zero_grad(set_to_none=False)
        return {"no_loss": None, "many_losses": [loss, loss]}.get(self.slip, loss)

    def weights(self):
        weights = super().weights()
        if self.slip == "renamed":
            return {f"module.{name}": tensor for name, tensor in weights.items()}
        if self.slip == "arrays":
            return {name: tensor.numpy() for name, tensor in weights.items()}
        return list(weights.values()) if self.slip == "list" else weights

    def gradients(self):
        return {} if self.slip == "no_gradients" else super().gradients()

    def optimizer_state(self):
        return {} if self.slip == "no_state" else super().optimizer_state()


class LiveWeights(Appliance):
    def _copy_of_weights(self):
        return self.model.state_dict()


class NoBackend(Appliance):
    @classmethod
    def backend(cls, site):
        return "npu"


class Misspelt(Appliance):
    def gradient(self):
        return {}
