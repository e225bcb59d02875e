"""Results in place of those that a device refuses on the tour, so that the next calls are made.

Each call is judged on its own inputs, so where those came from does not matter.
"""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map

from truestep.capture.tape.arguments import written_by

REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError)
"""A device may lack a kernel, and an older torch a function or an argument."""


def substitute(operator: Any, args: Any, kwargs: Any) -> Any:
    """The CPU's result, or where the CPU refuses too, a `filler`."""
    with contextlib.suppress(*REFUSALS):
        return _elsewhere("cpu", operator, (args, kwargs), written_by(operator, args, kwargs))
    return filler(operator, args, kwargs)


def filler(operator: Any, args: Any, kwargs: Any) -> Any:
    """Tensors of the right shapes and types, for which no kernel of this operator runs."""
    return _elsewhere("meta", operator, (args, kwargs), ())


def _elsewhere(place: str, operator: Any, arguments: Any, written: Sequence[Tensor]) -> Any:
    leaves = tree_flatten(arguments)[0]
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    devices += [tensor.device for tensor in tensors.values()]
    device = next((own for own in devices if own.type != "cpu"), torch.device("cpu"))
    copies = {key: tensor.detach().to(place, copy=True) for key, tensor in tensors.items()}
    originals = {id(copy): tensors[key] for key, copy in copies.items()}

    def there(leaf: Any) -> Any:
        return torch.device(place) if isinstance(leaf, torch.device) else copies.get(id(leaf), leaf)

    def back(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) in originals:
            return originals.get(id(leaf), leaf)
        # Ones are valid as indices, as divisors and under a logarithm.
        return (torch.ones_like(leaf, device="cpu") if leaf.is_meta else leaf).to(device)

    args, kwargs = tree_map(there, arguments)
    result = operator(*args, **kwargs)
    for tensor in written:
        tensor.copy_(copies[id(tensor)])
    return tree_map(back, result)
