"""accelerate's example of accumulation for language models divides by too many tokens.

It counts the labels as this does, but a row's first label is never predicted.
"""

import torch
import transformers as tf

size = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=37, num_hidden_layers=1, **size))
ids = torch.randint(3, 37, (4, 6))
right = model(ids, labels=ids).loss.item()
found = model(ids, labels=ids, num_items_in_batch=ids.ne(-100).sum()).loss.item()
print(
    f"{'FAULT' if found < 0.99 * right else 'fixed'}: the loss is {found / right:.2f} of the mean"
)
