"""How the first release shrank a config. Its bundles and kept checkpoints have these shapes."""

from __future__ import annotations

from typing import Any

_SIZES = {
    32: ("hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim", "image_size"),
    48: (
        *("intermediate_size", "n_inner", "d_ff", "ffn_dim", "hidden_dim"),
        *("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"),
    ),
    2: (
        *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"),
        *("encoder_layers", "decoder_layers", "num_experts_per_tok"),
    ),
    4: (
        *("num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"),
        *("encoder_attention_heads", "decoder_attention_heads", "num_experts", "num_local_experts"),
    ),
    8: ("head_dim", "d_kv", "patch_size", "embedding_size", "rotary_dim"),
    64: ("max_position_embeddings", "n_positions", "n_ctx"),
    96: ("vocab_size",),
}
_STAGES, _LABELS = 2, 10
# Derived from the others, so the config works them out again.
_DERIVED = ("stage_names", "out_features", "out_indices", "_out_features", "_out_indices")


def shrunk_as_at_first(config: Any) -> Any:
    before = config.to_dict()
    after = {name: value for name, value in before.items() if name not in _DERIVED}
    for size, names in _SIZES.items():
        after.update({n: min(before[n], size) for n in names if isinstance(before.get(n), int)})
    if 2 < (before.get("num_key_value_heads") or 0) < before.get("num_attention_heads", 0):
        after["num_key_value_heads"] = 2  # still grouped
    for name, value in before.items():
        if name.endswith("_token_id") and value is not None:
            after[name] = value if isinstance(value, int) and value < 96 else 2
    if isinstance(before.get("hidden_sizes"), (list, tuple)):
        after.update(hidden_sizes=[16, 32], depths=[1] * _STAGES)
        after.update({"num_stages": _STAGES} if "num_stages" in before else {})
    if before.get("layer_types"):
        after["layer_types"] = before["layer_types"][:2]
    if len(before.get("id2label") or ()) > _LABELS:
        after.update(id2label={n: str(n) for n in range(_LABELS)}, label2id=None)
    return type(config).from_dict(after)
