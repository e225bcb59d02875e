"""transformers' Trainer gives some models a loss of the wrong size under gradient accumulation.

BERT's is never divided by the number of micro-batches. GPT-2's is divided by the number of labels
before the shift, which is one too many for each row.
"""

import copy
import tempfile

import torch
import transformers as tf

torch.manual_seed(0)
ids = torch.randint(3, 37, (8, 6))
bert = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
models = [
    tf.BertForMaskedLM(tf.BertConfig(vocab_size=37, **bert)),
    tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=37, n_embd=16, n_layer=1, n_head=2)),
]
ratios = []
for model in models:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    right = copy.deepcopy(model).eval()(input_ids=ids, labels=ids).loss.item()
    with tempfile.TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
            max_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in ids]
        found = tf.Trainer(model, arguments, train_dataset=rows).train().training_loss
    ratios.append(found / right)
    print(f"{type(model).__name__}: Trainer's loss is {ratios[-1]:.2f} times the whole batch's")
print("FAULT: the loss has another size" if any(abs(r - 1) > 0.02 for r in ratios) else "fixed")
