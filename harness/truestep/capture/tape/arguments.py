"""An operator and its arguments as JSON. What comes back can touch no file and no device."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import torch
from torch import Tensor

from truestep.errors import Unsupported

_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_OPERATOR = re.compile(r"aten\.(\w+)\.(\w+)", re.ASCII)
_PLAIN_TEXT = re.compile(r"[\w ,>.-]{0,100}", re.ASCII)
_KINK = re.compile(r"relu|threshold|abs|clamp|(?<!soft)m(ax|in)|hard|sign|l1|margin|topk")
_PRODUCT = re.compile(r"mm|mv\b|dot\b|conv(?!ert)|attention|(?<![bt]i)linear|addr|rnn")


@functools.lru_cache(maxsize=None)
def operator_named(name: str) -> Any:
    """The operator that `str` calls `name`, such as `aten.add.Tensor`. Anyone may have sent it."""
    parts = _OPERATOR.fullmatch(name)
    operator = parts and getattr(getattr(torch.ops.aten, parts[1], None), parts[2], None)
    if not isinstance(operator, torch._ops.OpOverload):
        raise Unsupported(f"the CPU's torch has no operator {name!r}")
    takes_a_path = any(re.search("file|path", a.name) for a in operator._schema.arguments)
    # The rest are TorchScript's built-ins, which compute on no tensor.
    is_kernel = torch._C._dispatch_has_kernel(operator.name())
    if takes_a_path or not is_kernel or "print" in name:
        raise Unsupported(f"{name} is no arithmetic, and is never run from a record")
    return operator


def encode_argument(value: Any, number_of: Callable[[Tensor], int]) -> Any:
    """An argument as JSON, with tensors by `number_of`. An opaque object raises `TypeError`."""
    if isinstance(value, Tensor):
        return {"tensor": number_of(value)}
    if isinstance(value, (list, tuple)):
        return [encode_argument(item, number_of) for item in value]
    if isinstance(value, _NAMED):
        return {"torch": str(value).rpartition(".")[2]}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.Generator):
        return None
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be recorded")


def decode_argument(data: Any, tensor_at: Callable[[int], Any], widen: bool = False) -> Any:
    """An argument from JSON. Every device is the CPU. `widen` makes floating types the widest."""
    if isinstance(data, list):
        return [decode_argument(item, tensor_at, widen) for item in data]
    if isinstance(data, str) and not _PLAIN_TEXT.fullmatch(data):
        raise Unsupported(f"{data!r:.40} is no argument of an operator")
    if not isinstance(data, dict):
        return data
    if "tensor" in data:
        return tensor_at(data["tensor"])
    if "complex" in data:
        return complex(*data["complex"])
    if "device" in data:
        return torch.device("cpu")
    value = getattr(torch, data["torch"], None)
    if not isinstance(value, _NAMED):
        raise Unsupported(f"{data['torch']!r} is no type or layout of the CPU's torch")
    return wide_type(value) if widen and isinstance(value, torch.dtype) else value


def numbers_in(data: Any) -> list[int]:
    """The numbers of the tensors among encoded arguments."""
    if isinstance(data, list):
        return [number for item in data for number in numbers_in(item)]
    return [data["tensor"]] if isinstance(data, dict) and "tensor" in data else []


def wide_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value:
        if isinstance(item, (list, tuple)):
            found += tensors_in(item)
        elif type(item) not in (int, float, bool) and isinstance(item, Tensor):  # which is slow
            found.append(item)
    return found


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that a call changes in place."""
    if not operator._schema.is_mutable:
        return []
    given = {**{a.name: value for a, value in zip(operator._schema.arguments, args)}, **kwargs}
    names = (a.name for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write)
    return tensors_in([given.get(name) for name in names])


def named_argument(operator: Any, args: Any, kwargs: Any, name: str, default: Any = None) -> Any:
    for place, argument in enumerate(operator._schema.arguments):
        if argument.name == name:
            return args[place] if place < len(args) else kwargs.get(name, argument.default_value)
    return default


def draws(operator: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call draws random numbers. Fused attention and RNNs do only with dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    rate = named_argument(operator, args, kwargs, "dropout", 1)
    return bool(named_argument(operator, args, kwargs, "dropout_p", rate))


def by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call, with the defaults."""
    return {
        name: args[place] if place < len(args) else kwargs.get(name, default)
        for place, (name, default) in enumerate(_defaults(operator))
    }


@functools.lru_cache(maxsize=None)
def _defaults(operator: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments]


def results_in(result: Any) -> list[Any]:
    """A call's results, flat. Unlike `tensors_in`, this keeps the place of one that is None."""
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in results_in(item)]
    return [result]


def tensor_results(result: Any) -> list[Any]:
    """As `results_in`. If the call gives just a number, as `item` does, that becomes a tensor."""
    if isinstance(result, (int, float)):
        dtype = torch.float64 if isinstance(result, float) else torch.int64
        return [torch.tensor(result, dtype=dtype, device="cpu")]
    return results_in(result)


def is_product(name: str) -> bool:
    """Whether this operator multiplies matrices, as those do that TF32 narrows."""
    return _PRODUCT.search(name) is not None


def has_a_kink(name: str) -> bool:
    """Whether rounding may tip this operator's gradient from one side to the other."""
    return _KINK.search(name) is not None
