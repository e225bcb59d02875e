"""Wrong CPU kernels, registered with `torch.library` as a device's own would be."""

import contextlib
import functools
import warnings

import torch


def _as_if_contiguous(x):
    return x.as_strided(x.shape, x.contiguous().stride())


def _cut_to_bf16(real, x, **options):
    if not torch.is_tensor(x):
        return torch.tensor(x, dtype=options["dtype"])
    if (x.dtype, options.get("dtype")) == (torch.float32, torch.bfloat16):
        x = (x.view(torch.int32) & ~0xFFFF).view(torch.float32)
    return real(x, **options)


def softmax_without_a_mask(real, x, *rest):
    """As a kernel that bounds its input, so that a masked score keeps some weight."""
    return real(x.clamp(min=-8), *rest)


# Each gets the real kernel and the operator's arguments.
KERNELS = {
    "silu_backward": lambda real, gradient, x: gradient * x.sigmoid(),
    "expm1": lambda real, x: x.exp() - 1,
    "_log_softmax": lambda real, x, dim, _: x - x.exp().sum(dim, keepdim=True).log(),
    "native_layer_norm": lambda real, *arguments: real(*arguments[:-1], 0.0),
    "cumsum": lambda real, x, dim, **kind: torch.cat(
        [real(part, dim, **kind) for part in x.split(1024, dim)], dim
    ),
    "embedding_dense_backward": lambda real, gradient, ids, *rest: real(
        gradient, ids % 65536, *rest
    ),
    "upsample_bilinear2d": lambda real, x, size, _, *rest: real(x, size, False, *rest),
    "erf": lambda real, x: real(_as_if_contiguous(x)),
    "remainder.Tensor": lambda real, x, y: torch.fmod(x, y),
    "_scaled_dot_product_flash_attention_for_cpu": lambda real, *arguments, scale=None, **rest: (
        real(*arguments, **rest)
    ),
    "_to_copy": _cut_to_bf16,
}


def _call(wrong, real, keys, *args, **kwargs):
    return wrong(functools.partial(real.call_boxed, keys), *args, **kwargs)


@contextlib.contextmanager
def wrong_kernels(*names, **others):
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            for name, wrong in {**{name: KERNELS[name] for name in names}, **others}.items():
                real = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, functools.partial(_call, wrong, real), "CPU", with_keyset=True)
        yield
