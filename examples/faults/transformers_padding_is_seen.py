"""In these models, tokens that `attention_mask` hides change the predictions at the others.

So a row's result depends on how far its batch is padded. Llama is the healthy twin.
"""

import torch
import transformers as tf

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {**SIZES, "num_attention_heads": 2}
INDEXED = {"layer_types": ["indexed_attention"] * 2, "num_key_value_heads": 1, "index_num_heads": 2}
MODELS = {
    "LlamaForCausalLM": HEADS,
    "ConvBertForMaskedLM": {**HEADS, "embedding_size": 32},
    "FNetForMaskedLM": SIZES,
    "FunnelForMaskedLM": {"vocab_size": 64, "d_model": 32, "n_head": 2, "d_inner": 32},
    "ImageGPTForImageClassification": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2},
    "Kolibri1_1ForCausalLM": {**HEADS, **INDEXED},  # which assumes padding on the left
    "MobileBertForMaskedLM": {**HEADS, "embedding_size": 16, "intra_bottleneck_size": 16},
    "NystromformerForMaskedLM": HEADS,
    "YosoForMaskedLM": HEADS,
}

for name, sizes in MODELS.items():
    torch.manual_seed(0)
    kind = getattr(tf, name)
    model = kind(kind.config_class(**sizes)).eval()
    ids, mask = torch.randint(4, 60, (1, 12)), (torch.arange(12) < 7).long()[None]
    one, other = (model(input_ids=own, attention_mask=mask).logits for own in (ids, ids + 1 - mask))
    one, other = (own[:, :7] for own in (one, other))
    moved = ((one - other).norm() / one.norm()).item()
    print(f"{name}: moved by {moved:.2g}:", "FAULT" if moved > 1e-6 else "right")
