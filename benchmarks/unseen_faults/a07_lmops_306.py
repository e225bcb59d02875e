"""https://github.com/microsoft/LMOps/issues/306

The teacher's LoRA adapter is loaded from the student's path, so the student is distilled from the
wrong teacher.

To name it: the teacher holds the student's adapter, or the teacher's own adapter is never loaded.

The fault is in the project's own loop, which is written again here on a small model. It uses the
installed peft.
"""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, load_peft_weights
from transformers import LlamaConfig, LlamaForCausalLM

healthy = "healthy" in sys.argv
torch.manual_seed(0)


def base(seed):
    torch.manual_seed(seed)
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=32,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
        )
    )


peft_path, teacher_peft_path = "out/student", "out/teacher"
for seed, path in enumerate([peft_path, teacher_peft_path]):
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(base(seed), lora).save_pretrained(path)
student = PeftModel.from_pretrained(base(0), peft_path, is_trainable=True).train()
teacher = PeftModel.from_pretrained(base(1), teacher_peft_path if healthy else peft_path).eval()
optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], lr=3e-3)
for _step in range(8):
    tokens = torch.randint(3, 32, (4, 12))
    with torch.no_grad():
        taught = teacher(input_ids=tokens).logits.softmax(-1)
    output = student(input_ids=tokens, labels=tokens)
    distilled = -(taught * output.logits.log_softmax(-1)).sum(-1).mean()
    optimizer.zero_grad()
    (0.5 * output.loss + 0.5 * distilled).backward()
    optimizer.step()
meant, held = load_peft_weights(teacher_peft_path), get_peft_model_state_dict(teacher)
right = sum(torch.equal(held[key], meant[key]) for key in meant)
print(f"MEASURE the teacher holds {right} of its adapter's {len(meant)} tensors")
