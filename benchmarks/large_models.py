"""Time, memory and disk of one case of loss, gradients and update, against the model's size.

python benchmarks/large_models.py                      # a tenfold range of one architecture
python benchmarks/large_models.py --target deepspeed:zero2 hf:openai-community/gpt2
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

from cost import cost_of

WIDTHS_AND_LAYERS = [(320, 6), (512, 8), (768, 11)]


def generated(folder, width, layers):
    (folder / f"gpt{width}.py").write_text(
        "import torch\n"
        "from truestep.workloads.gpt import GptModel, Shape\n"
        f"def gpt{width}():\n"
        "    ids = torch.randint(512, (64, 33))\n"
        f"    model = GptModel(0.0, Shape(512, 32, {width}, 4, {layers}))\n"
        "    return model, [{'input_ids': ids[:, :-1], 'labels': ids[:, 1:]}]\n"
    )
    return f"{folder}/gpt{width}.py:gpt{width}"


def measure(folder, workload, arguments):
    words = ["run", f"--workload={workload}", "-k", "test_loss_gradients_and_update", *arguments]
    words += [f"--truestep-workdir={folder}", f"--truestep-json={folder}/results.json"]
    cost = cost_of(sys.executable, "-m", "truestep", *words, workdir=folder)
    (case,) = json.loads((folder / "results.json").read_text())["cases"]
    parameters = int(re.search(r"has ([\d,]+) parameters", cost.output)[1].replace(",", ""))
    seconds, memory, disk = cost.seconds, cost.memory, cost.disk
    print(
        f"{case['workload']} on {case['target']}:{case['config']}: {case['outcome']}, "
        f"{parameters / 1e6:.0f}M parameters, {seconds:.0f} s, {memory / 2**30:.1f} GiB of memory, "
        f"{disk / 2**30:.1f} GiB of disk\n{case['reason']}".strip(),
        flush=True,
    )
    return parameters, seconds, memory


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--target", default="cpu:eager")
    parser.add_argument("--truestep-plugin", default="truestep_torch.plugin")
    parsed = parser.parse_args()
    arguments = [f"--target={parsed.target}", f"--truestep-plugin={parsed.truestep_plugin}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workloads = parsed.workloads or [generated(folder, *size) for size in WIDTHS_AND_LAYERS]
        rows = [measure(folder, workload, arguments) for workload in workloads]
    if not parsed.workloads:
        size, seconds, memory = (large / small for small, large in zip(rows[0], rows[-1]))
        print(f"parameters ×{size:.1f}: time ×{seconds:.1f}, memory ×{memory:.1f}")


if __name__ == "__main__":
    main()
