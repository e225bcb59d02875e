"""https://github.com/QwenLM/Qwen/issues/834

With label smoothing, `Trainer` shifts the labels only for the class names that it knows. For
another causal model, each token's label is the token itself.

To name it: the labels are not shifted, so each position is trained to predict its own input.

The installed transformers has the fault. A subclass stands for Qwen's remote code.
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

healthy = "healthy" in sys.argv
torch.manual_seed(0)


class QWenLMHeadModel(LlamaForCausalLM):
    pass


config = LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
model = (LlamaForCausalLM if healthy else QWenLMHeadModel)(config)
tokens = torch.randint(3, 32, (64, 12))
data = [{"input_ids": row, "labels": row} for row in tokens]
args = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    learning_rate=1e-2,
    label_smoothing_factor=0.1,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(model, args, train_dataset=data).train()
with torch.no_grad():
    echoed = (model.eval()(input_ids=tokens).logits.argmax(-1) == tokens).float().mean()
print(f"MEASURE {echoed:.0%} of the predictions repeat their own input")
