"""What `truestep watch` costs on real models, against the bare arithmetic, side by side.

    python benchmarks/watch_cost.py [lora] [full]

`lora` fine-tunes SmolLM2-135M with adapters, and `full` all of GPT-2; both are downloaded. The bare
arithmetic is the script's own three steps, and for each a float64 replay and a float32 twin, in one
process. The exit status is 1 above twice its CPU time, above 12 GB, or if a link is not judged.
"""

from __future__ import annotations

import copy
import os
import sys

from cost import cost_of

MODELS = {"lora": "HuggingFaceTB/SmolLM2-135M-Instruct", "full": "openai-community/gpt2"}
STEPS, ROWS, LENGTH = 3, 4, 128
MOST_RATIO, MOST_BYTES = 2.0, 12e9


def train(kind: str, is_bare: bool) -> None:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[kind], dtype=torch.float32)
    if kind == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 1e-4)
    for ids in torch.randint(1000, 20000, (STEPS if is_bare else 100, ROWS, LENGTH)):
        for dtype in (torch.float64, torch.float32) if is_bare else ():
            copy.deepcopy(model).to(dtype)(input_ids=ids, labels=ids).loss.backward()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main(kinds: list[str]) -> int:
    is_met = True
    for kind in kinds or MODELS:
        script = sys.executable, os.path.abspath(__file__), "--train", kind
        bare = cost_of(*script, "--bare").cpu_seconds
        watched = cost_of(sys.executable, "-m", "truestep", "watch", "--", *script)
        seconds, peak, said = watched.cpu_seconds, watched.memory, watched.output
        print(said[said.find("SOUND") :])
        print(
            f"{kind}: {seconds:.0f} CPU s, ×{seconds / bare:.2f} of {bare:.0f}; {peak / 1e9:.1f} GB"
        )
        is_met &= seconds <= MOST_RATIO * bare and peak <= MOST_BYTES and ", 0 not judged" in said
    return int(not is_met)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], "--bare" in sys.argv)
    else:
        sys.exit(main(sys.argv[1:]))
