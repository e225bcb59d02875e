"""What `truestep watch` costs, against the script's own three steps, side by side.

    python benchmarks/watch_cost.py [full] [lora] [long] [vision] [depth] [probe]

Every process counts. `full` trains a Llama of 135 million weights, and `lora` adapters on one of
1.1 billion. `long` is the latter with 4 layers and 2,048 tokens, and `vision` is ResNet-50. `depth`
compares the memory that truestep adds to a Llama of 4 layers and to one of 40. `probe` holds what
`objective` does after the last update against one step of the bare script. The exit status is 1 if
a goal is missed, or a link is not judged.
"""

from __future__ import annotations

import atexit
import os
import sys
import tempfile
import time
from pathlib import Path

from cost import Cost, cost_of

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMALL.update(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32000}
LARGE.update(num_attention_heads=32, num_key_value_heads=4)
# The sizes, the layers and the shape of a batch.
LLAMAS = {
    "full": (SMALL, 30, (2, 128)),
    "lora": (LARGE, 22, (2, 128)),
    "long": (LARGE, 4, (1, 2048)),
    "adapters": (SMALL, 4, (2, 128)),
    "shallow": (SMALL, 4, (2, 128)),
    "deep": (SMALL, 40, (2, 128)),
}
# The most CPU time and memory, as ratios.
GOALS = {"full": (2, 1.3), "lora": (1.5, 1.2), "long": (2, 1.3), "vision": (2, 1.3)}
MOST_DISK, MOST_GROWTH = 1e9, 1.2


def train(job: str) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    if job == "vision":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=100))
        batches = [(torch.randn(16, 3, 224, 224), torch.randint(100, (16,))) for _ in range(3)]
    else:
        sizes, layers, shape = LLAMAS[job]
        config = transformers.LlamaConfig(use_cache=False, num_hidden_layers=layers, **sizes)
        model = transformers.LlamaForCausalLM(config)
        batches = [(ids, ids) for ids in torch.randint(32000, (3, *shape))]
        if sizes is LARGE or job == "adapters":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=8, init_lora_weights=False))
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 1e-4)
    clock = []
    if file := os.environ.get("TIMES"):  # this runs after truestep's own handler
        atexit.register(
            lambda: Path(file).write_text(
                f"{clock[-1] - clock[-2]} {time.process_time() - clock[-1]}"
            )
        )
    for inputs, labels in batches:
        model(inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.append(time.process_time())


def costs(job: str) -> tuple[Cost, Cost]:
    script = sys.executable, os.path.abspath(__file__), "--train", job
    # Threads that spin while Python works would count as work.
    fair = {"OMP_WAIT_POLICY": "passive"}
    if job not in GOALS:  # what malloc keeps for reuse varies by more than truestep adds
        fair["MALLOC_MMAP_THRESHOLD_"] = str(1 << 17)
    watch = sys.executable, "-m", "truestep", "watch", "--"
    bare, watched = cost_of(*script, **fair), cost_of(*watch, *script, **fair)
    print(f"{job}: alone {bare}\n{job}: watched {watched}")
    print(*(line for line in watched.output.splitlines() if line.startswith("  ")), sep="\n")
    return bare, watched


def steps_of_probing(job: str) -> float:
    script = sys.executable, os.path.abspath(__file__), "--train", job
    times = []
    for watch in ((), (sys.executable, "-m", "truestep", "watch", "--allow-writes", "--")):
        with tempfile.NamedTemporaryFile("r") as file:
            said = cost_of(*watch, *script, TIMES=file.name, OMP_WAIT_POLICY="passive").output
            times.append([float(word) for word in file.read().split()])
    (step, idle), (_, probing) = times
    assert "probed with later tokens" in said
    print(f"{job}: a step takes {step:.2f} CPU s, and the probe ×{(probing - idle) / step:.2f}")
    return (probing - idle) / step


def is_met(job: str) -> bool:
    if job == "probe":
        return max(map(steps_of_probing, ("adapters", "shallow"))) <= 1
    if job == "depth":
        pairs = map(costs, ("shallow", "deep"))
        shallow, deep = (watched.memory - bare.memory for bare, watched in pairs)
        print(f"depth: truestep adds {shallow / 1e6:.0f} MB to 4 layers, {deep / 1e6:.0f} to 40")
        return deep <= MOST_GROWTH * shallow
    bare, watched = costs(job)
    time, memory = watched.cpu_seconds / bare.cpu_seconds, watched.memory / bare.memory
    print(f"{job}: ×{time:.2f} of the CPU time, ×{memory:.2f} of the memory")
    return time <= GOALS[job][0] and memory <= GOALS[job][1] and watched.disk < MOST_DISK


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2])
    else:
        sys.exit(int(not all(list(map(is_met, sys.argv[1:] or [*GOALS, "depth", "probe"])))))
