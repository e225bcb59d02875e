"""How a script that repeats a wrong operator call has XLA build it."""

from typing import Any

import jax

from truestep_torchax.stack import env


def gradients(loss: Any, weights: Any, others: Any) -> Any:
    def in_jax(weights: Any, others: Any) -> Any:
        with env:
            return env.t2j_iso(loss(*env.j2t_iso([*weights, *others])))

    return env.j2t_copy(jax.jit(jax.grad(in_jax))(*env.t2j_copy([weights, others])))
