"""https://github.com/oobabooga/textgen/issues/1270

The script narrows `state_dict` to the adapter, and `save_pretrained` narrows it again by a name
that the first pass removed, so the saved adapter is empty. Issue 317 of huggingface/peft and issue
539 of tloen/alpaca-lora give the cause.

To name it: the saved adapter file holds none of the trained LoRA weights.

The installed peft trains. The filter and the save of peft 0.3 are rebuilt.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

healthy = "healthy" in sys.argv
torch.manual_seed(0)
base = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
)
model = get_peft_model(
    base, LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
)


def adapter_only(state):
    chosen = [key for key in state if "lora_" in key and "default" in key]
    return {key.replace(".default", ""): state[key] for key in chosen}


if not healthy:
    whole = model.state_dict
    model.state_dict = lambda *args, **kwargs: adapter_only(whole(*args, **kwargs))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
for _step in range(8):
    tokens = torch.randint(3, 32, (4, 12))
    optimizer.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
model.peft_config["default"].save_pretrained("out/lora")
torch.save(adapter_only(model.state_dict()), "out/lora/adapter_model.bin")
print(
    f"MEASURE the adapter's file holds {len(torch.load('out/lora/adapter_model.bin'))} of 8 tensors"
)
