"""Which layers and stages a shrunk config keeps, and the settings that go by their numbers."""

from __future__ import annotations

import re
from typing import Any

from truestep.workloads.pretrained.stated import Stated

_FEWEST, _MOST = 2, 4
_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_NUMBERS = re.compile(r"(_layers|_ids|_idxs|_indexes|layers_indices)$")
_STAGE_COUNTS = ("num_stages", "num_encoder_blocks", "num_feat_extract_layers")
_DEPTHS = re.compile(r"^(depths?|block_sizes|num_block_repeats|stage_num\w+|n_attn_blocks)$")


def with_few_layers(before: Stated, repeats: int) -> Stated:
    """The first layer of each kind, so that a hybrid keeps its attention, experts and scans."""
    lists = before.lists()
    count = next(filter(None, map(before.integer, _COUNTS)), len(lists.get("layer_types", ())))
    if count <= _FEWEST or "depths" in before:
        return Stated()
    numbers = {n: v for n, v in lists.items() if _NUMBERS.search(n) and _are_numbers(v, count)}
    each = {n: v for n, v in lists.items() if len(v) == count and n not in numbers}
    each = {n: v for n, v in each.items() if not n.startswith(("conv_", "tdnn_"))}
    by_kind: dict[object, list[int]] = {}
    for layer in range(count):
        kinds = [v[layer] for v in each.values() if isinstance(v[layer], (str, bool))]
        by_kind.setdefault((*kinds, *(layer in v for v in numbers.values())), []).append(layer)
    kept = [layer for alike in list(by_kind.values())[:_MOST] for layer in alike[:repeats]]
    kept = sorted([*kept, *(n for n in range(count) if n not in kept)][: max(_FEWEST, len(kept))])
    after = Stated()
    if before.get("num_kv_shared_layers"):  # each needs an earlier layer of its kind
        after["num_kv_shared_layers"], kept = len(kept), kept * 2
    after.update({name: [v[layer] for layer in kept] for name, v in each.items()})
    for name in (n for n in each if n.endswith("source_layers")):  # each names another layer
        sources = [each[name][layer] for layer in kept]
        after[name] = [kept.index(v) if v in kept else n for n, v in enumerate(sources)]
    for name, listed in numbers.items():
        after[name] = [new for new, old in enumerate(kept) if old in listed]
    after.update({n: len(kept) for n, v in before.integers("layers?$").items() if v == count})
    for name, value in lists.items():
        if _is_a_repeated_pattern(value, count):
            pattern = [kind for kinds, times in value for kind in kinds * times]
            after[name] = [[[pattern[layer] for layer in kept], 1]]
    if own := before.by_layer():
        after["per_layer_config"] = {new: own[old] for new, old in enumerate(kept) if old in own}
    return after


def _are_numbers(values: list[Any], count: int) -> bool:
    return all(type(v) is int and 0 <= v < count for v in values) and values == sorted(set(values))


def _is_a_repeated_pattern(value: Any, count: int) -> bool:
    """Such as `[[["global", "local"], 12]]`."""
    try:
        return bool(sum(len(kinds) * n for kinds, n in value) == count)
    except (TypeError, ValueError):
        return False


def with_few_stages(before: Stated, most: int | None, repeats: int) -> Stated:
    """For a network whose settings are lists with an entry to each stage."""
    lists = before.lists()
    depths = [name for name in lists if _DEPTHS.search(name)]
    if not depths:
        return Stated()
    count, after = len(lists[depths[0]]), Stated()
    if most and most < count:
        after.update({name: v[:most] for name, v in lists.items() if len(v) == count})
        after.update({name: most for name in _STAGE_COUNTS if before.get(name) == count})
    deepest = 2 if "window_size" in before else repeats  # every other block shifts its windows
    for name in depths:
        after[name] = [min(depth, deepest) for depth in after.lists().get(name, lists[name])]
    return after
