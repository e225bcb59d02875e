"""What RMSprop should do. This runs on the CPU, as the reference."""

from torch import Tensor

from truestep import Hyperparameters, UpdateRule


class Rmsprop(UpdateRule):
    def update(self, weight: Tensor, gradient: Tensor, group: Hyperparameters) -> Tensor:
        keep = group.betas[1]
        gradient = gradient + group.weight_decay * weight
        square = self.average("square_avg", keep, (1 - keep) * gradient * gradient)
        return weight - group.rate * gradient / (square.sqrt() + group.eps)
