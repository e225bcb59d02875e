"""What torch's fused operators compute, in plain operators of any floating type.

Each function takes the operator's arguments by their names in its schema, so one serves the
kernels of several vendors. Results that it leaves off are the kernel's own bookkeeping.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Optional, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_aten = torch.ops.aten
_MOST_SCORES = 1 << 20
Results = Sequence[Optional[Tensor]]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return _wide(shared).repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _scale(query: Tensor, options: Any) -> float:
    return float(query.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"])


def _scores(query: Tensor, keys: Tensor, rows: slice, options: Any) -> Tensor:
    """The scores of these rows of the queries. `keys` has one for each of their heads."""
    scores = _wide(query[..., rows, :]) @ keys.mT * _scale(query, options)
    if (bias := options.get("attn_mask", options.get("attn_bias"))) is not None:
        scores = scores + (bias[..., rows, :] if bias.shape[-2] > 1 else bias)
    if options["is_causal"]:
        shift = keys.shape[-2] - query.shape[-2] if options.get("ends_aligned") else 0
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + shift + rows.start)
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores


def _chunks(query: Tensor, key: Tensor) -> list[slice]:
    """Runs of queries whose scores are small, so that memory grows only linearly with length."""
    length = max(1, _MOST_SCORES // max(1, query.shape[:-2].numel() * key.shape[-2]))
    return [slice(start, start + length) for start in range(0, max(1, query.shape[-2]), length)]


def _odds(scores: Tensor) -> Tensor:
    """The softmax of attention scores. A query that may see no key gets zeros."""
    is_blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Results:
    keys, values = _for_each_head(key, query), _for_each_head(value, query)

    def attend(rows: slice) -> tuple[Tensor, Tensor]:
        scores = _scores(query, keys, rows, options)
        odds = _wide(_odds(scores).to(query.dtype))  # as kernels narrow them for the second product
        return (odds @ values).to(query.dtype), scores.detach().logsumexp(-1)

    chunks = _chunks(query, key)
    if len(chunks) > 1 and torch.is_grad_enabled():
        how: Any = {"use_reentrant": False, "preserve_rng_state": False}
        outputs, sums = zip(*(checkpoint(attend, rows, **how) for rows in chunks))
    else:
        outputs, sums = zip(*map(attend, chunks))
    if not options.get("shows_sums"):
        return [torch.cat(outputs, -2)]
    return torch.cat(outputs, -2), torch.cat(sums, -1).nan_to_num(torch.nan, torch.inf, torch.nan)


def _attention_backward(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Results:
    whole = _wide(options["grad_out" if "grad_out" in options else "grad_out_"])
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    scale, bias = _scale(query, options), options.get("attn_bias")
    wants_bias = bias is not None and all(options.get("grad_input_mask", ())[3:])
    to_queries, to_biases, to_key, to_value = [], [], 0 * keys, 0 * values
    for rows in _chunks(query, key):
        scores, gradient = _scores(query, keys, rows, options), whole[..., rows, :]
        if options.get("shows_sums"):
            odds = (scores - options["logsumexp"][..., rows, None]).exp()
            odds = odds.masked_fill(scores.isneginf(), 0)
        else:  # each vendor pads and scales its sums in its own way
            odds = _odds(scores)
        mean = (gradient * options["out"][..., rows, :]).sum(-1, keepdim=True)
        to_scores = odds * (gradient @ values.mT - mean)
        odds, to_scores = (_wide(tensor.to(query.dtype)) for tensor in (odds, to_scores))
        to_queries.append(to_scores @ keys * scale)
        to_key = to_key + to_scores.mT @ _wide(query[..., rows, :]) * scale
        to_value = to_value + odds.mT @ gradient
        to_biases += [to_scores] * wants_bias
    shared = (own.unflatten(-3, (key.shape[-3], -1)).sum(-3) for own in (to_key, to_value))
    to_bias = (
        torch.cat(to_biases, -2).sum_to_size(bias.shape)
        if bias is not None and wants_bias
        else None
    )
    return torch.cat(to_queries, -2), *shared, to_bias


def _batch_norm(exponential_average_factor: float, epsilon: float, **given: Any) -> Results:
    names = "input", "weight", "bias", "running_mean", "running_var", "training"
    arguments = (given[name] for name in names)
    results: Results = _aten.native_batch_norm(*arguments, exponential_average_factor, epsilon)
    return results if given["training"] else results[:1]


def _batch_norm_backward(epsilon: float, **given: Any) -> Results:
    """Batch norm's gradients. `save_var` is the deviation's inverse, as in torch's own kernel."""
    names = "grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var"
    arguments = (given[name] for name in names)
    results: Results = _aten.native_batch_norm_backward(*arguments, True, epsilon, [True] * 3)
    return results


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Results:
    dims = list(range(-len(normalized_shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    inverse = torch.rsqrt(_wide(input).square().mean(dims, keepdim=True) + eps)
    return (input * inverse * (1 if weight is None else weight)).to(input.dtype), inverse


def _rms_norm_backward(grad_out: Tensor, input: Tensor, rstd: Tensor, **given: Any) -> Results:
    weight, shape = given["weight"], given["normalized_shape"]
    normed, scaled = _wide(input) * rstd, _wide(grad_out) * (1 if weight is None else weight)
    along = (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    return (scaled - normed * along) * rstd, (grad_out * normed).sum_to_size(shape)


def _softmax(function: Any, /, self: Tensor, dim: int, half_to_float: bool, **given: Any) -> Tensor:
    result: Tensor = function(_wide(self) if half_to_float else self, dim)
    return given["out"].copy_(result) if given else result


def _gradients(given: Any) -> list[Tensor]:
    """The gradients as a fused optimizer uses them: unscaled in place; none after an overflow."""
    if given["found_inf"] is not None and given["found_inf"] == 1:
        return []
    if given["grad_scale"] is not None:
        for gradient in given["grads"]:
            gradient.div_(float(given["grad_scale"]))
    return [
        -_wide(gradient) if given["maximize"] else _wide(gradient) for gradient in given["grads"]
    ]


def _adam(is_decoupled: bool, /, beta1: float, beta2: float, **given: Any) -> None:
    rate, decay = float(given["lr"]), given["weight_decay"]
    for place, gradient in enumerate(_gradients(given)):
        weight, step = _wide(given["self"][place]), round(float(given["state_steps"][place]))
        if is_decoupled:
            weight = weight * (1 - rate * decay)
        else:
            gradient = gradient + decay * weight
        first = beta1 * _wide(given["exp_avgs"][place]) + (1 - beta1) * gradient
        second = beta2 * _wide(given["exp_avg_sqs"][place]) + (1 - beta2) * gradient.square()
        given["exp_avgs"][place].copy_(first)
        given["exp_avg_sqs"][place].copy_(second)
        if given["amsgrad"]:
            second = torch.maximum(second, given["max_exp_avg_sqs"][place])
            given["max_exp_avg_sqs"][place].copy_(second)
        root = (second / (1 - beta2**step)).sqrt() + given["eps"]
        given["self"][place].copy_(weight - rate / (1 - beta1**step) * first / root)


def _sgd(momentum: float, dampening: float, **given: Any) -> None:
    for place, gradient in enumerate(_gradients(given)):
        weight = _wide(given["self"][place])
        gradient = gradient + given["weight_decay"] * weight
        if momentum:
            kept = given["momentum_buffer_list"][place]
            later = momentum * _wide(kept) + (1 - dampening) * gradient
            velocity = gradient if given["is_first_step"] else later
            kept.copy_(velocity)
            gradient = gradient + momentum * velocity if given["nesterov"] else velocity
        given["self"][place].copy_(weight - float(given["lr"]) * gradient)


def _check_and_unscale(self: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor) -> None:
    for gradient in self:
        if not gradient.isfinite().all():
            found_inf.fill_(1)
        gradient.mul_(float(inv_scale))


def _scaled_mm(
    self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, **given: Any
) -> Tensor:
    """A product of 8-bit floats, with a scale for each operand, row or block."""
    wide = torch.float64 if self.dtype == torch.float64 else torch.float32
    left, right = self.to(wide), mat2.to(wide)
    product = (left * _spread(scale_a.to(wide), left)) @ (right * _spread(scale_b.to(wide), right))
    dtype = given["out_dtype"] or self.dtype
    if given["scale_result"] is not None:
        raise ValueError("kernels differ in how they scale the result")
    return (product if given["bias"] is None else product + given["bias"]).to(dtype)


def _spread(scale: Tensor, operand: Tensor) -> Tensor:
    if scale.numel() == 1:
        return scale.reshape(())
    # Blocks of 32 or fewer have their scales in tiles. Others span 128 elements, or a whole row.
    spans = [(size / own, size) for size, own in zip(operand.shape, scale.shape)]
    if scale.ndim != 2 or any(span not in (1, 128, size) for span, size in spans):
        raise ValueError("its scales are laid out as each kernel likes")
    for dim in (0, 1):
        scale = scale.repeat_interleave(operand.shape[dim] // scale.shape[dim], dim)
    return scale


def _both_ways(name: str, **options: Any) -> dict[str, Callable[..., Any]]:
    return {
        f"aten._scaled_dot_product_{name}": functools.partial(_attention, **options),
        f"aten._scaled_dot_product_{name}_backward": functools.partial(
            _attention_backward, **options
        ),
    }


ON_DEVICES: dict[str, Callable[..., Any]] = {
    **_both_ways("flash_attention", ends_aligned=True),
    **_both_ways("efficient_attention"),
    **_both_ways("cudnn_attention"),
    **_both_ways("fused_attention_overrideable"),
    "aten.cudnn_batch_norm": _batch_norm,
    "aten.cudnn_batch_norm_backward": _batch_norm_backward,
    "aten.miopen_batch_norm": _batch_norm,
    "aten.miopen_batch_norm_backward": _batch_norm_backward,
    "aten._fused_rms_norm": _rms_norm,
    "aten._fused_rms_norm_backward": _rms_norm_backward,
    "aten._scaled_mm": _scaled_mm,
    "aten._softmax": functools.partial(_softmax, torch.softmax),
    "aten._log_softmax": functools.partial(_softmax, torch.log_softmax),
}
"""Formulas for operators of which the CPU has no kernel, or none for all their arguments."""

ON_THE_CPU_TOO: dict[str, Callable[..., Any]] = {
    **_both_ways("flash_attention_for_cpu", shows_sums=True),
    "aten._fused_adam_": functools.partial(_adam, False),
    "aten._fused_adamw_": functools.partial(_adam, True),
    "aten._fused_sgd_": _sgd,
    "aten._amp_foreach_non_finite_check_and_unscale_": _check_and_unscale,
}
"""Formulas by which the operator check judges the CPU's kernel too. A replay uses the kernel."""
