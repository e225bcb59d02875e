"""A transformers config with the same architecture, at the size of the built-in workloads.

The rules go by what a setting's name says that it is, and name no model type.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from typing import Any

import transformers

from truestep.workloads.pretrained.layers import with_few_layers, with_few_stages
from truestep.workloads.pretrained.stated import Stated

VOCABULARY, ROW_LENGTH, _LABELS = 96, 12, 10
_WIDTH_FACTOR = 0.25


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How far to go. Not every architecture holds together at the smallest."""

    width: int | None = 32
    """None keeps the widths and heads."""
    stages: int | None = 2
    image: int | None = 32
    repeats: int = 1
    """How many layers of each kind stay, for those that share weights or stand in a pattern."""
    fills: bool = False
    """Give a value to sizes that the config leaves unset, as some types' defaults do."""


LADDER = {
    "small": Sizes(),
    "filled": Sizes(fills=True),
    "all_stages": Sizes(stages=None, image=64),
    "deeper": Sizes(repeats=2),
    "deepest": Sizes(stages=None, image=64, repeats=3),
    "thirds": Sizes(width=48, stages=None, image=64, fills=True),
    "wider": Sizes(width=64, stages=None, image=64, fills=True),
    "whole_image": Sizes(stages=None, image=None),
    "shallow": Sizes(width=None, stages=None, image=64),
}

_HEADS = r"(^|_)n?(head|heads)$|num_query_groups"
_HEAD_WIDTH = r"head_?(dim|size)$|^d_kv$|d_head$|^dim_head$|^kv_channels$|^rotary_dim$"
_HIDDEN = ("hidden_size", "d_model", "n_embd", "dim")
# The first pattern that fits a name gives its largest value. None leaves it alone.
_COUNTS = (
    (r"token_(id|index)$|_id$|(mask|unk|pad|bos|eos|ignore)_index$|^seed$", None),
    (r"(layer|vocab)_offset$|first_k_dense|dense_layers$|topk_group", 1),
    (r"layer_start_index$|(?<!^n)(?<!_per)_layer$", 1),
    (r"layer_(period|interval|step|freq|group_size)$|sparse_step$|every_n_layers$", 2),
    (r"window_pattern$|attention_interval$|^n_groups?$|_n_?groups$|expert_groups?$", 2),
    (r"vocab|^num_hash_buckets$", VOCABULARY),
    (r"^codebook_size$", 64),
    (r"layers?$|layers_per|^depth$|^num_blocks$|per_block$|_cycles$|layer_end_index$", 2),
    (r"experts_per_tok|^moe_(k|top_?k)$|^top_k_experts$", 2),
    (r"experts$|expert_num$", 4),
    (r"^max_source_positions$", 24),
    (r"position_embeddings$|^n_(positions|ctx)$|max_(target_positions|seq_len)$", 64),
    # Shorter than a row, so that they take effect.
    (r"sliding_window(_size)?$|^attention_(window|chunk)(_size)?$|^local_attention$", 8),
    (r"^(mamba_)?chunk_size$|^index(er)?_(topk|budget)$|d_state$|state_size$", 8),
    (r"attn_chunk_length$|^local_radius$|^global_block_size$", 4),
    (r"(embedding|upsample|^num)_groups$|tokens_per_image$", 4),
    (r"^num_conv_pos_embeddings$|^num_latents$|^num_global_tokens$|^context_size$", 8),
)
_WIDE = (
    r"intermediate|ffn?_(dim|hidden)|feed_forward_size"
    r"|^(n_inner|d_inner|d_ff|dff|dim_ff|hidden_dim|mlp_dim)$"
)
_WIDTH = (
    r"(hidden|embed|embedding|emb|output|proj|projection|bottleneck|head)_(size|dim|dimension)"
    r"|(^|_)(dim|dims|rank|width|units|filters|channels?)$|^d_(model|latents|embed)$|^n_embd$"
)
_OF_THE_INPUT = r"^(num|in|input)_channels$|^input_dim$|feat\w*_(input_dim|channel)$"
_PLACEHOLDER = r"(image|img|audio|video|vision|speech|^bo[ia]|^eo[ia])\w*_token_(id|index)$"
_UNSET = {
    r"^vocab_size$": VOCABULARY,
    r"^(indexer_)?head_dim$|^indexer_budget$": 8,
    r"^layer_types$": ["full_attention"] * 2,
    r"^num_key_value_heads$|experts_per_tok$|^moe_topk$|^indexer_(n_heads|\w+_ratio)$": 2,
    r"^(num_(local_)?|n_routed_)experts$": 4,
    r"^n_shared_experts$|^pad_token_id$|^decoder_start_token_id$|^indexer_kv_heads$": 1,
}
_WORKED_OUT_AGAIN = ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices")


def shrunk(config: Any, sizes: Sizes) -> Any:
    before = _given(config)
    stages = with_few_stages(before, sizes.stages, sizes.repeats)
    layers = with_few_layers(before, sizes.repeats)
    narrowed = _narrowed_by_a_factor(before)
    sizes = dataclasses.replace(sizes, width=None) if narrowed else sizes
    after = _resized(Stated({**before, **stages, **layers, **narrowed}), sizes)
    after.update(layers.integers(""))
    if own := after.by_layer():
        after["per_layer_config"] = {n: dict(_resized(one, sizes)) for n, one in own.items()}
    for name, inner in vars(config).items():
        if isinstance(inner, transformers.PretrainedConfig) and name in after:
            after[name] = shrunk(inner, sizes).to_dict()
    if isinstance(labels := before.get("id2label"), dict) and len(labels) > _LABELS:
        after.update(id2label={n: str(n) for n in range(_LABELS)}, label2id=None)
    return type(config).from_dict(dict(after))


def _given(config: Any) -> Stated:
    """Its settings, without those that it works out from the others."""
    settings = Stated(config.to_dict())
    for name in (*_WORKED_OUT_AGAIN, "quantization_config"):
        settings.pop(name, None)
    declared = {*inspect.signature(type(config)).parameters, "per_layer_config", "model_type"}
    declared |= {stored for name, stored in config.attribute_map.items() if name in declared}
    with contextlib.suppress(Exception):
        rebuilt = type(config)(**{n: v for n, v in config.to_dict().items() if n in declared})
        again = rebuilt.to_dict()
        return Stated((n, v) for n, v in settings.items() if n in declared or again.get(n, ()) != v)
    return settings


def _narrowed_by_a_factor(before: Stated) -> Stated:
    """For a family of convolutional networks whose members differ by one factor on all widths."""
    after = Stated()
    for name in ("width_coefficient", "depth_multiplier"):
        if isinstance(factor := before.get(name), (int, float)) and factor > _WIDTH_FACTOR:
            after[name] = _WIDTH_FACTOR
            for last, width in before.integers("^hidden_dim$").items():
                after[last] = round(width * _WIDTH_FACTOR / factor)
    if after and "depth_coefficient" in before:
        after["depth_coefficient"] = 1.0
    return after


def _resized(before: Stated, sizes: Sizes) -> Stated:
    after = Stated(before)
    for name, value in before.items():
        if value is None and re.search(r"^(audio|image)_token_id$", name):
            after[name] = _token(name, VOCABULARY, before)
        elif value is None and sizes.fills:
            after[name] = next((v for p, v in _UNSET.items() if re.search(p, name)), None)
        elif re.search(r"token_(id|index)$", name) and value is not None:
            after[name] = _token(name, value, before)
        elif type(value) is int:
            after[name] = _at_most(value, _largest(name, before, sizes))
        elif isinstance(value, list) and value and all(type(item) is int for item in value):
            after[name] = _resized_list(name, value, before, sizes)
    if sizes.width:
        _keep_relations(before, after)
    return after


def _at_most(value: int, largest: int | None) -> int:
    return value if largest is None else min(value, largest)


def _largest(name: str, settings: Stated, sizes: Sizes) -> int | None:
    if name == "image_size":
        # A last map of one pixel leaves BatchNorm nothing but the rows to average over.
        return sizes.image and max(sizes.image, 2 * settings.integer("output_stride"))
    if name == "patch_size":
        return 8 if sizes.stages and "depths" not in settings else None
    if name == "window_size" and ("depths" in settings or "attention_layers" in settings):
        return 4
    for pattern, largest in _COUNTS:
        if re.search(pattern, name):
            return largest
    if not sizes.width or re.search(_OF_THE_INPUT, name):
        return None
    is_narrowed = name == "embedding_size" and settings[name] != settings.get("hidden_size")
    if is_narrowed or re.search(_HEAD_WIDTH, name):
        return sizes.width // 4
    if re.search(_HEADS, name):
        return 2 if name.startswith("index") else 4
    if name == "num_filters":  # which double at each stage
        return 2
    if re.search(_WIDE, name) and (name != "hidden_dim" or any(n in settings for n in _HIDDEN)):
        return sizes.width * 3 // 2
    return sizes.width if re.search(_WIDTH, name) else None


def _resized_list(name: str, values: list[int], settings: Stated, sizes: Sizes) -> list[int]:
    hidden = next(filter(None, map(settings.integer, _HIDDEN)), None)
    if sizes.width and len(values) > 1 and sum(values) == hidden:  # its parts
        return _shares(values, sizes.width)
    if name.endswith("pos_shape"):  # a grid that a row must fill
        return [*[1] * (len(values) - 2), ROW_LENGTH // 4, 4]
    if re.search(r"^(hidden_sizes|embed_dims?|neck_hidden_sizes)$", name) and sizes.width:
        return [min(value, sizes.width // 2 * (1 + n)) for n, value in enumerate(values)]
    if re.search(_HEADS + "|heads_per_layer", name) and sizes.width:
        return [min(1 << value.bit_length() - 1, 4) for value in values]
    largest = None if re.search("layers?$|^depth$", name) else _largest(name, settings, sizes)
    return [_at_most(value, largest) for value in values]


def _shares(parts: list[int], total: int) -> list[int]:
    rest = [part * total // sum(parts) for part in parts[1:]]
    return [total - sum(rest), *rest]


def _token(name: str, value: Any, settings: Stated) -> Any:
    if isinstance(value, int) and value < VOCABULARY:
        return value
    if re.search(_PLACEHOLDER, name):  # each must be told from the others
        return VOCABULARY - 1 - [n for n in settings if re.search(_PLACEHOLDER, n)].index(name)
    return [2] if isinstance(value, list) else 2


def _keep_relations(before: Stated, after: Stated) -> None:
    for name, shared in before.integers(r"(key_value|kv|linear_num_key)_heads$").items():
        heads = re.sub("key_value|kv", "attention", name.replace("_key_heads", "_value_heads"))
        if 2 < shared < before.integer(heads):
            after[name] = 2  # still grouped
    # What takes the hidden state in, alone or beside the embeddings, stays as wide as that.
    hidden = after.integer("hidden_size")
    for name, width in before.integers("^attention_hidden_size$|input_size$").items():
        for times in (1, 2) if hidden else ():
            if width == times * before.integer("hidden_size"):
                after[name] = times * hidden
    parts = ("qk_nope_head_dim", "qk_rope_head_dim")
    if all(before.named(f"^{part}$") for part in parts):
        for name, width in before.integers(_HEAD_WIDTH).items():
            if name not in (*parts, "v_head_dim") and width >= sum(map(before.integer, parts)):
                after[name] = sum(map(after.integer, parts))
    # The heads of a state-space layer divide its expanded width.
    inner = hidden * before.integer(before.named(r"^(mamba_)?expand$"))
    heads = before.named(r"mamba\w*_heads$") or before.named("^num_heads$")
    head = before.named(r"mamba_(d_head|head_?dim)$") or before.named("^head_dim$")
    if inner and heads and head:
        after[head] = inner // after.integer(heads)
        after.update(dict.fromkeys(before.integers("d_ssm$"), inner))
    for holder in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := before.get(holder), dict) and hidden:
            each = hidden // (after.integer("num_attention_heads") or 1)
            after[holder] = _rotary(rope, after.integer("head_dim") or each)


def _rotary(rope: dict[str, Any], head: int) -> object:
    """Lists with an entry to each pair of rotated dimensions, or that share those pairs out."""
    pairs = int(head * (rope.get("partial_rotary_factor") or 1)) // 2
    resized = dict(rope)
    for name, value in rope.items():
        if isinstance(value, dict):
            resized[name] = _rotary(value, head)
        elif isinstance(value, list):
            resized[name] = _shares(value, pairs) if "section" in name else value[:pairs]
        elif name.endswith("position_embeddings") and value:
            resized[name] = min(value, 64)
    return resized
