"""In these models, the prediction of the next token moves when that token is changed.

`BertGenerationDecoder` is not causal unless its config says `is_decoder`, which it does not by
default, nor is XLNet without a `perm_mask`. ProphetNet's decoder leaks as it is. BART
is the healthy twin.
"""

import torch
import transformers as tf

BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
PROPHET = {"hidden_size": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}
MODELS = {
    "BartForConditionalGeneration": {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
    "BertGenerationDecoder": BERT,
    "ProphetNetForConditionalGeneration": {**PROPHET, "num_decoder_layers": 2},
    "XLNetLMHeadModel": {"d_model": 32, "n_layer": 2, "n_head": 2, "d_inner": 32},
}

for name, sizes in MODELS.items():
    torch.manual_seed(0)
    kind = getattr(tf, name)
    model = kind(kind.config_class(vocab_size=64, **sizes)).eval()
    source, ids = torch.randint(4, 60, (2, 1, 12))
    key = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    changed = ids + (torch.arange(12) == 4)
    one, other = (model(**{"input_ids": source, key: own}).logits[0, 3] for own in (ids, changed))
    moved = ((one - other).norm() / one.norm()).item()
    print(f"{name}: moved by {moved:.2g}:", "FAULT" if moved > 1e-6 else "right")
