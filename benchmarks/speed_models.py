"""The models of `speed.py`, and the plain scripts that truestep is held against there.

python benchmarks/speed_models.py step FUNCTION
python benchmarks/speed_models.py arithmetic MODEL
"""

import copy
import sys

import torch
from torch import nn

ACCUMULATION, ROWS, LENGTH = 2, 2, 32  # those of the suite `large`


def perceptron():
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
    batches = [(torch.randn(64, 16), torch.randint(4, (64,)))]
    return model, batches, lambda model, rows: nn.functional.cross_entropy(model(rows[0]), rows[1])


def _llama(width, layers, words):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
        num_key_value_heads=width // 64,
    )
    ids = torch.randint(words, (64, LENGTH))
    model, batches = transformers.LlamaForCausalLM(config), [{"input_ids": ids, "labels": ids}]
    return model, batches, lambda model, rows: model(**rows).loss


def _with_lora(model, *rest):
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), *rest


def small_llama():
    return _llama(64, 2, 256)


def lora_1b():
    return _with_lora(*_llama(2048, 19, 32000))


def step(function):
    model, batches, loss = globals()[function]()
    optimizer = torch.optim.AdamW(model.parameters())
    loss(model, batches[0]).backward()
    optimizer.step()


def arithmetic(name):
    """Two steps, and for each a float64 replay, a twin, a float64 optimizer and the comparison."""
    import transformers

    model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    exact, twin, updated = (copy.deepcopy(model) for _ in range(3))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (model, updated.double())]
    exact.double()
    for batch in torch.randint(1000, 20000, (2, ACCUMULATION, ROWS, LENGTH)):
        for other in (exact, twin, updated):
            other.load_state_dict(model.state_dict())
        for each in (model, exact, twin):
            each.zero_grad()
            for ids in batch:
                each(input_ids=ids, labels=ids).loss.backward()
        tensors = [*zip(*(each.parameters() for each in (model, exact, twin, updated)))]
        for own, right, alike, moved in tensors:
            moved.grad = own.grad.double()
            torch.dist(moved.grad, right.grad)
            torch.dist(alike.grad.double(), right.grad)
        for optimizer in optimizers:
            optimizer.step()
        for own, _, _, moved in tensors:
            torch.dist(own.detach().double(), moved.detach())


if __name__ == "__main__":
    {"step": step, "arithmetic": arithmetic}[sys.argv[1]](*sys.argv[2:])
