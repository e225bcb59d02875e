"""Factorisations, whose signs, pivots and order each kernel may choose. Their product is judged.

A repeat script holds these functions' source, so they use nothing but torch.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch


def _qr(q: Any, r: Any) -> Any:
    return q @ r if q.numel() else r.mT @ r


def _reflectors(packed: Any, scales: Any) -> Any:
    count = scales.shape[-1]
    q = torch.linalg.householder_product(packed[..., :count], scales)
    return q @ packed[..., :count, :].triu()


def _svd(u: Any, values: Any, vh: Any) -> Any:
    if u.ndim < 2:
        return values
    count = values.shape[-1]
    product = (u[..., :count] * values[..., None, :]) @ vh[..., :count, :]
    return torch.cat([product.flatten(-2), values], -1)


def _eigh(values: Any, vectors: Any) -> Any:
    if vectors.ndim < 2:
        return values
    product = (vectors * values[..., None, :]) @ vectors.mH
    return torch.cat([product.flatten(-2), values], -1)


def _lu(p: Any, lower: Any, upper: Any) -> Any:
    return p @ lower @ upper if p.numel() else lower @ upper


def _packed_lu(packed: Any, pivots: Any, info: Any) -> Any:
    p, lower, upper = torch.lu_unpack(packed, pivots)
    return p @ lower @ upper


PRODUCTS: Mapping[str, Callable[..., Any]] = {
    "aten.linalg_qr.default": _qr,
    "aten.geqrf.default": _reflectors,
    "aten._linalg_svd.default": _svd,
    "aten._linalg_eigh.default": _eigh,
    "aten.linalg_lu.default": _lu,
    "aten.linalg_lu_factor_ex.default": _packed_lu,
}
NOT_UNIQUE = (
    *(name.split(".")[1] for name in PRODUCTS),
    *("linalg_eig", "linalg_eigvals", "_linalg_eigvals", "linalg_ldl_factor_ex"),
)
