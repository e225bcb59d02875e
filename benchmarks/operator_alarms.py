"""Does the operator check cry wolf, and does it see a kernel that is 0.5% too large in bf16?

    python benchmarks/operator_alarms.py [--first-seed 0] [--calls 100000]

Other processes call every operator, train the built-in models and take the tour, on healthy kernels
that are not the reference's, and this one judges their logs. The exit status is 1 for any alarm
or miss.

    scalar       torch's kernels without vector instructions and without oneDNN
    decomposed   torch's decompositions into simple operators, with every sum in another order
    narrow       the same, with each simple operator rounded to bf16 or fp16, as a plain port does
    tf32         products of operands that are cut to TF32, and declared so
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from truestep import Numerics, RunSpec
from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.calls import CallLog
from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.readers.snapshots import call_logs
from truestep.findings import Verdict
from truestep.imports import resolve
from truestep.protocol.requests import Leg
from truestep.toolkit import DTYPES
from truestep.worker.kernels.sweep import Sweeper
from truestep.workloads.catalog import BUILT_IN
from truestep.workloads.kernels.collect import examples_file
from truestep.workloads.kernels.tour import take_tour

FAMILIES = ("scalar", "decomposed", "narrow", "tf32")
MODELS = ("kernel_decoder", "kernel_experts", "kernel_vision", "gpt", "awkward", "tour")
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
FACTOR, LEAST_ELEMENTS, LEAST_VALUES = 1.005, 4096, 100


class Logged(TorchDispatchMode):
    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.log.call(func, args, kwargs)


def in_another_order(func, args, kwargs):
    """Sums run one term after another, and products in two halves that are each rounded."""
    name = func.overloadpacket.__name__
    if name in ("mm", "bmm") and len(args) == 2 and not kwargs and args[0].shape[-1] > 1:
        left, right = args[0].tensor_split(2, -1), args[1].tensor_split(2, -2)
        return func(left[1], right[1]) + func(left[0], right[0])
    if str(func) == "aten.sum.dim_IntList" and args[1] and args[0].is_floating_point():
        shape, dims = func(*args, **kwargs), list(args[1])
        rows = args[0].movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        total = rows.float().numpy(force=True).cumsum(0, dtype="float32")[-1:]
        return torch.from_numpy(total).to(shape.dtype).reshape(shape.shape).clone()
    return None


class Decomposed(TorchDispatchMode):
    def __init__(self, keeps_narrow):
        super().__init__()
        self.keeps_narrow, self.depth = keeps_narrow, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if (result := in_another_order(func, args, kwargs)) is not None:
            return result
        parts = decomposition_table.get(func)
        is_plain = func.is_view or func._schema.is_mutable or "batch_norm" in name or self.depth
        is_plain |= name.startswith("cum") and args[0].numel() > 5000  # its parts grow as n²
        if is_plain or parts is None or not is_arithmetic(name):
            return func(*args, **kwargs)
        real = func(*args, **kwargs)
        if self.keeps_narrow and name in ROUNDED_AT_EACH_STEP:
            parts = ROUNDED_AT_EACH_STEP[name]
        self.depth += 1
        try:
            with self:
                own = parts(*args, **kwargs)
        finally:
            self.depth -= 1
        for laid_out, values in zip(tensors_in(real), tensors_in(own)):
            laid_out.copy_(values.view_as(laid_out))
        return real


def is_arithmetic(name):
    return not any(part in name for part in ("empty", "dropout", "attention", "_like", "new_"))


def _gelu(x, approximate="none"):
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))


def _softmax(x, dim, half_to_float):
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _scalar(value, like):
    return torch.tensor(value, dtype=like.dtype) if isinstance(value, float) else value


ROUNDED_AT_EACH_STEP = {
    "gelu": _gelu,
    "_softmax": _softmax,
    "silu": lambda x: x * x.sigmoid(),
    "silu_backward": lambda g, x: g * x.sigmoid() * (1 + x * (1 - x.sigmoid())),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "mul": lambda x, y: x * _scalar(y, x),
    "_softmax_backward_data": lambda g, y, dim, _: y * (g - (g * y).sum(dim, keepdim=True)),
    "_log_softmax_backward_data": lambda g, y, dim, _: g - y.exp() * g.sum(dim, keepdim=True),
    "addmm": lambda b, x, y, beta=1, alpha=1: (beta * b if beta else 0) + alpha * (x @ y),
}


class CutToTf32(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def cut(value):
            if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
                return value
            return (value.view(torch.int32) & ~0x1FFF).view(torch.float32)

        is_product = func.overloadpacket.__name__ in PRODUCTS
        return func(*(tree_map(cut, args) if is_product else args), **(kwargs or {}))


def train(name, precision, seed, modes):
    """Two steps in weights of that type, or under autocast for every second seed."""
    dtype = DTYPES[precision]
    torch.manual_seed(seed)
    if name == "tour":
        with modes():
            return list(take_tour(torch.device("cpu"), dtype, lambda part, error: None))
    spec = RunSpec(name, seed=seed, dropout=0.1 * (name == "gpt"))
    workload = resolve(next(info for info in BUILT_IN if info.name == name).factory)()
    autocasts = precision == "fp16" or (precision == "bf16" and seed % 2 == 1)
    model = workload.build(spec).to(torch.float32 if autocasts else dtype)
    form = [{}, {"foreach": True}, {"fused": True}][seed % 3]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, **form)
    for step in range(2):
        inputs = workload.batch(spec, step).micro_batches()[0]
        with modes() if step else contextlib.nullcontext():
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype if autocasts else torch.bfloat16, autocasts):
                loss = model(inputs)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return None


@contextlib.contextmanager
def under(kernels, log):
    with kernels, Logged(log):
        yield


def record(family, first_seed, folder):
    """Write one log for each line that it is asked for."""
    torch.backends.mkldnn.enabled = family != "scalar"
    kernels = {"scalar": contextlib.nullcontext(), "tf32": CutToTf32()}
    kernels = kernels.get(family) or Decomposed(family == "narrow")
    precisions = {"tf32": ["fp32"], "narrow": ["bf16", "fp16"]}.get(family, list(DTYPES))
    if sys.stdin.readline():
        swept(kernels, folder, first_seed)
        print(f"every operator, seed {first_seed}", flush=True)
    for seed in itertools.count(first_seed):
        for name, precision in itertools.product(MODELS, precisions):
            if not sys.stdin.readline():
                return
            log = CallLog()
            train(name, precision, seed, lambda log=log: under(kernels, log))
            log.write(folder / "calls")
            print(f"{name} in {precision}, seed {seed}", flush=True)


def swept(kernels, folder, seed):
    """Call the quick level's examples of every operator on these kernels, and give the logs."""
    torch.manual_seed(seed)
    cache = Path(tempfile.gettempdir(), "truestep-benchmarks")
    cache.mkdir(exist_ok=True)
    examples, start, done = examples_file("quick", cache), 0, folder / "done"
    while start >= 0:
        with kernels:
            Sweeper(Leg(examples, folder, start, math.inf), torch.device("cpu")).run()
        start = int(done.read_text())


def verdict_on_parts(folder, numerics):
    verdict = Verdict()
    for file in sorted(folder.glob("*.json")):
        verdict.absorb(judge_calls(call_logs([file.with_suffix("")]), 1, numerics))
        for part in folder.glob(f"{file.stem}.*"):
            part.unlink()
    return verdict


def alarms_in(family, first_seed, calls, folder):
    environment = {
        **os.environ,
        **({"ATEN_CPU_CAPABILITY": "default"} if family == "scalar" else {}),
    }
    words = [sys.executable, __file__, f"--first-seed={first_seed}", "--record", family, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    judged, alarms, twins = collections.Counter(), 0, 0
    with subprocess.Popen(words, env=environment, **pipes) as recorder:
        while judged.total() < calls:
            print(file=recorder.stdin)
            if not (run := recorder.stdout.readline().strip()):
                raise SystemExit(f"the process that records {family} has died")
            verdict = verdict_on_parts(folder, Numerics(tf32=family == "tf32"))
            judged.update(verdict.operators)
            alarms, twins = alarms + len(verdict.findings), twins + verdict.twins
            for finding in verdict.findings:
                print(f"ALARM on {family} kernels, {run}: {finding.tensor} {finding.detail}")
    print(f"{family}: {judged.total():,} calls of {len(judged)} operators, {twins:,} twins")
    return judged.total(), alarms


class TooLarge(TorchDispatchMode):
    """The first large bf16 result of each operator is `FACTOR` times the right one.

    Equal elements round alike, so a result of only a few different values is passed over.
    """

    def __init__(self):
        super().__init__()
        self.planted = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def widened(value):
            is_narrow = isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16
            return (
                value.float() if is_narrow else torch.float32 if value is torch.bfloat16 else value
            )

        name, kwargs = str(func.overloadpacket), kwargs or {}
        is_skipped = func.is_view or name in self.planted or not is_arithmetic(name)
        if (is_skipped and "attention" not in name) or name == "aten._unsafe_view":
            return func(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(widened, (args, kwargs))
        result = func(*args, **kwargs)
        first = next(
            iter(tensors_in(result or args) if result is None else tensors_in(result)), None
        )
        if first is None or first.dtype != torch.bfloat16 or first.numel() < LEAST_ELEMENTS:
            return result
        if len(first.unique()) < LEAST_VALUES:
            return result
        right = func(*wide_args, **wide_kwargs)
        scaled = (tensors_in(wide_args if right is None else right)[0] * FACTOR).bfloat16()
        if not torch.equal(scaled, first):
            self.planted.add(name)
        first.copy_(scaled)
        return result


def misses(seed, folder):
    tried, missed = 0, []
    for name in ("kernel_decoder", "tour"):
        log, kernels = CallLog(), TooLarge()
        train(name, "bf16", 2 * seed, lambda log=log, kernels=kernels: under(kernels, log))
        log.write(folder / "calls")
        named = {finding.operator for finding in verdict_on_parts(folder, None).findings}
        tried, missed = tried + len(kernels.planted), missed + sorted(named ^ kernels.planted)
    print(f"×{FACTOR} in bf16: {tried - len(missed)} of {tried} kernels were named", *missed)
    return len(missed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--family", choices=FAMILIES, action="append")
    parser.add_argument("--record", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        return record(arguments.record[0], arguments.first_seed, Path(arguments.record[1]))
    families = arguments.family or FAMILIES
    share = arguments.calls / len(families)
    with tempfile.TemporaryDirectory() as folder:
        missed = misses(arguments.first_seed, Path(folder))
        counts = [alarms_in(own, arguments.first_seed, share, Path(folder)) for own in families]
    calls, alarms = map(sum, zip(*counts))
    print(f"{alarms} alarms in {calls:,} calls")
    return int(alarms + missed > 0)


if __name__ == "__main__":
    sys.exit(main())
