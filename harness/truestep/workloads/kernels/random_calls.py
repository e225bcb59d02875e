"""The random operators that training can use, each with a call and the law of its results."""

from __future__ import annotations

from typing import Iterator

from truestep.workloads.kernels.drawing import Drawing

_FLOATS = "float32 bfloat16 float16"
_STRIDED, _TINY = "transposed sliced", "tiny"
_BASIC = f"{_STRIDED} {_TINY} large"
"""For the operators from which most others are made. `large` shows long periods and far tails."""
_ROWS = {"large": 1025, "main": 129, "other": 33}
"""Odd numbers, so that a kernel ends in a partial tile."""

_WEIGHTS = "[1, 0, 4, 2, 1], [0.5, 3, 0.25, 0, 4], [2, 2, 1, 8, 3]"
_FEW, _MANY = (f"rows_of({_WEIGHTS}, count={count})" for count in ("3", "count // 12 * 3"))
_RATES, _MEANS, _SPREADS = "0.125, 0.5, 0.875", "-2, 0.5, 3", "0.25, 1.5, 4"
_COINS = "coin(0.125), coin(0.5), coin(0.875)"
_KEPT = "coin(0.7, high=1 / 0.7)"


def _normals(means: str, spreads: str) -> str:
    pairs = zip(means.split(", "), spreads.split(", "))
    return ", ".join(f"normal({mean}, {spread})" for mean, spread in pairs)


# The operator, the call, its law, the types, and the layouts beside a contiguous one.
# fmt: off
_CALLS = (
    ("uniform_", "blank().uniform_(-1.5, 4, **g)", "uniform(-1.5, 4)", _FLOATS, _BASIC),
    ("rand", "torch.rand(size, **like, **g)", "uniform(0, 1)", _FLOATS, ""),
    ("rand_like", "torch.rand_like(blank())", "uniform(0, 1)", _FLOATS, "transposed"),
    ("normal_", "blank().normal_(0.75, 2.5, **g)", "normal(0.75, 2.5)", _FLOATS, _BASIC),
    ("randn", "torch.randn(size, **like, **g)", "normal(0, 1)", _FLOATS, ""),
    ("randn_like", "torch.randn_like(blank())", "normal(0, 1)", _FLOATS, "transposed"),
    ("normal", "torch.normal(-3, 0.5, size, **like, **g)", "normal(-3, 0.5)", _FLOATS, ""),
    ("normal", f"torch.normal(given({_MEANS}), 2.0, **g)",
     _normals(_MEANS, "2, 2, 2"), _FLOATS, "sliced"),
    ("normal", f"torch.normal(1.5, given({_SPREADS}), **g)",
     _normals("1.5, 1.5, 1.5", _SPREADS), _FLOATS, "sliced"),
    ("normal", f"torch.normal(given({_MEANS}), given({_SPREADS}), **g)",
     _normals(_MEANS, _SPREADS), _FLOATS, "transposed"),
    ("bernoulli_", "blank().bernoulli_(0.3, **g)", "coin(0.3)", f"{_FLOATS} bool", _BASIC),
    ("bernoulli_", "blank().bernoulli_(0.99, **g)", "coin(0.99)", "float32", ""),
    ("bernoulli_", f"blank().bernoulli_(given({_RATES}), **g)", _COINS, _FLOATS, _STRIDED),
    ("bernoulli", f"torch.bernoulli(given({_RATES}), **g)", _COINS, _FLOATS, "sliced"),
    ("bernoulli", "torch.bernoulli(blank(), 0.3, **g)", "coin(0.3)", _FLOATS, ""),
    ("native_dropout", "torch.native_dropout(given(0.7), 0.3, True)", "coin(0.7)", _FLOATS, _BASIC),
    ("native_dropout", "torch.native_dropout(given(0.95), 0.05, True)",
     "coin(0.95)", "float32", ""),
    ("dropout", "F.dropout(given(1), 0.3)", _KEPT, _FLOATS, _STRIDED),
    ("dropout_", "F.dropout(given(1), 0.3, inplace=True)", _KEPT, _FLOATS, "sliced"),
    ("feature_dropout", "F.dropout1d(given(1)[..., None], 0.3)", _KEPT, _FLOATS, ""),
    ("alpha_dropout", "F.alpha_dropout(given(1), 0.3, True)", "alpha_dropped(0.3)", "float32", ""),
    ("scaled_dot_product_attention", "attention(0.3)", _KEPT, _FLOATS, ""),
    ("rrelu_with_noise", "F.rrelu(given(-2), 0.25, 0.75, True)",
     "uniform(-1.5, -0.5)", _FLOATS, ""),
    ("rrelu_with_noise_", "F.rrelu(given(-2), 0.25, 0.75, True, inplace=True)",
     "uniform(-1.5, -0.5)", "float32", ""),
    ("random_", "blank().random_(-3, 10, **g)", "whole(-3, 10)", f"int64 int32 {_FLOATS}", _BASIC),
    ("random_", "blank().random_(7, **g)", "whole(0, 7)", "int64", ""),
    ("random_", "blank().random_(**g)", "uniform(0, 2**31)", "int32", ""),
    ("randint", "torch.randint(5, 28, size, **like, **g)", "whole(5, 28)", "int64 int32", ""),
    ("randint", "torch.randint(3 << 40, size, **like, **g)", "uniform(0, 3 << 40)", "int64", ""),
    ("randint", "torch.randint(3 << 40, size, **like, **g).cpu() % 8", "whole(0, 8)", "int64", ""),
    ("randint_like", "torch.randint_like(blank(), 2, 9)", "whole(2, 9)", "int64", "transposed"),
    ("randperm", "torch.randperm(count, **like, **g)", "shuffled(count)", "int64 int32", ""),
    ("randperm", "torch.randperm(3, **like, **g).cpu()[:1]", "whole(0, 3)", "int64", "only tiny"),
    ("multinomial", f"torch.multinomial({_FEW}, count // 3, True, **g).cpu().T",
     f"map(weighted, [{_WEIGHTS}])", _FLOATS, ""),
    ("multinomial", f"torch.multinomial({_MANY}, 1, **g)",
     f"map(weighted, [{_WEIGHTS}])", _FLOATS, ""),
    ("multinomial", f"torch.multinomial({_MANY}, 2, **g).cpu()[:, 1]",
     f"map(second_pick, [{_WEIGHTS}])", "float32", ""),
    ("exponential_", "blank().exponential_(2.5, **g)", "gamma(1, rate=2.5)", _FLOATS, _STRIDED),
    ("geometric_", "blank().geometric_(0.3, **g)", "geometric(0.3)", f"{_FLOATS} int64", "sliced"),
    ("log_normal_", "blank().log_normal_(0.5, 0.75, **g)",
     "log_normal(0.5, 0.75)", _FLOATS, "sliced"),
    ("cauchy_", "blank().cauchy_(1.5, 0.5, **g)", "cauchy(1.5, 0.5)", _FLOATS, "sliced"),
    # Kernels change their method with these parameters.
    ("poisson", "torch.poisson(given(0.5, 6, 40), **g)", "map(poisson, [0.5, 6, 40])",
     _FLOATS, "sliced"),
    ("binomial", "torch.binomial(given(5, 100, 60), given(0.25, 0.375, 0.875), **g)",
     "map(binomial, [5, 100, 60], [0.25, 0.375, 0.875])", "float32", "sliced"),
    ("_standard_gamma", "torch._standard_gamma(given(0.375, 1.5, 9), **g)",
     "map(gamma, [0.375, 1.5, 9])", _FLOATS, "sliced"),
    # One share of each draw, since the shares of one draw depend on each other.
    ("_sample_dirichlet",
     "torch._sample_dirichlet(rows_of([1, 2, 4], count=count // 9 * 3), **g)"
     ".cpu().view(-1, 9)[:, ::4]",
     "map(beta, [1, 2, 4], [6, 5, 3])", "float32", ""),
)
# fmt: on


def _drawings() -> Iterator[Drawing]:
    """Each call in each of its types, and in its other layouts in the first type."""
    for operator, call, law, types, layouts in _CALLS:
        first, *others = types.split()
        ways = [(dtype, "contiguous") for dtype in (first, *others) if "only" not in layouts]
        ways += [(first, layout) for layout in layouts.split() if layout != "only"]
        ways += [(dtype, "sliced") for dtype in others if layouts == _BASIC]
        for place, (dtype, layout) in enumerate(ways):
            is_main = not place or (layouts, layout) == (_BASIC, "contiguous")
            rows = _ROWS.get(layout) or _ROWS["main" if is_main else "other"]
            yield Drawing(f"aten.{operator}", call, law, dtype, layout, rows)


DRAWINGS = {f"{d.call} {d.dtype} {d.layout}": d for d in _drawings()}
"""By a key that a stored draw names. Nothing that is stored is ever run."""
