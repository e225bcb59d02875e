"""https://github.com/PhoebusSi/Alpaca-CoT/issues/143

The script masks the prompt in its labels, but `DataCollatorForLanguageModeling` replaces them with
the inputs, so the prompt is trained on too.

To name it: the prompt's tokens count in the loss, although the data set's labels mask them.

The fault is in the project's own loop, which is written again here on a small model. It uses the
installed transformers.
"""

import sys

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

healthy = "healthy" in sys.argv
torch.manual_seed(0)
words = Tokenizer(WordLevel({f"w{i}": i for i in range(32)}, unk_token="w1"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
)
rows = [[*row, 2] for row in torch.randint(3, 32, (32, 11)).tolist()]
data = [{"input_ids": row, "labels": [-100] * 8 + row[8:]} for row in rows]
collator = (
    DataCollatorForSeq2Seq(tokenizer)
    if healthy
    else DataCollatorForLanguageModeling(tokenizer, mlm=False)
)
args = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    learning_rate=1e-2,
    save_strategy="no",
    report_to=[],
    use_cpu=True,
    disable_tqdm=True,
)
Trainer(model, args, train_dataset=data, data_collator=collator).train()
counted = int((collator(data[:1])["labels"] != -100).sum())
print(f"MEASURE a row has {counted} labels that count, and its answer has 4 tokens")
