"""How many faults in operators drawn at random does the quick level name, and how many OpInfo?

    python benchmarks/operator_faults.py [--seed 0] [--faults 300]

The operators are drawn from those that OpInfo's own samples reach, forward or backward. Each gets
one fault of a kind drawn at random, among the kinds that it can have.

    factor   every result is too large, by 0.1% to 5%
    tail     a last, partial tile of 8 to 64 elements is not written
    layout   an input that is not contiguous is read as if it were
    size     past 256 to 65,536 elements in any tensor, the last third of the result is not written
    type     in one of bf16, fp16 and int64, results are off by a tenth

OpInfo's side runs every sample, contiguous and not, in all four types, forward and backward, and
compares with the healthy CPU at `torch.testing.assert_close`'s tolerances. It need not name the
operator. The exit status is 1 if truestep names under 95%, misses more than half as many as
OpInfo, or blames a healthy operator.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import math
import random
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from operator_alarms import swept, verdict_on_parts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from truestep import Numerics
from truestep.capture.tape.arguments import tensors_in
from truestep.workloads.kernels.opinfo import POOLS_OF_ROWS, import_opinfo

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)
READS_NO_VALUES = re.compile(r"_like|new_|fill_?\.|zero_")
NO_VALUES_OF_ITS_OWN = ("empty", "resize", "lift", "set_", "sparse", "zerotensor", "_unsafe_view")


@dataclass(frozen=True)
class Fault:
    kind: str
    amount: object

    def applies(self, inputs, result):
        if self.kind == "tail":
            return result.numel() > self.amount and result.numel() % self.amount
        if self.kind == "layout":
            return any(map(is_strided, inputs))
        if self.kind == "size":
            return max(own.numel() for own in (*inputs, result)) > self.amount
        return result.dtype == self.amount if self.kind == "type" else result.is_floating_point()

    def spoil(self, result):
        values = result.flatten().clone()
        if self.kind == "factor":
            values *= 1 + self.amount
        elif self.kind == "type":
            values += values / 10 + (values == 0) if values.is_floating_point() else 1
        else:
            lost = len(values) % self.amount if self.kind == "tail" else math.ceil(len(values) / 3)
            values[len(values) - lost :] = 3
        result.copy_(values.view(result.shape))


def is_strided(tensor):
    return tensor.is_floating_point() and not tensor.is_contiguous()


def as_if_dense(value):
    """Its elements in the order in which they lie, with zeros for the gaps."""
    if not (torch.is_tensor(value) and is_strided(value)):
        return value
    memory = value.new_zeros(
        1 + sum(n * s for n, s in zip(value.shape, value.stride())) + value.numel()
    )
    once = tuple(slice(None if stride else 1) for stride in value.stride())
    memory.as_strided(value.shape, value.stride())[once] = value[once]
    return memory[: value.numel()].view(value.shape)


def is_plain(tensors):
    return all(t.layout == torch.strided and not t._is_zerotensor() for t in tensors)


class Kernels(TorchDispatchMode):
    """Tells `notice` of each call that could be wrong, and makes it wrong by `faults`."""

    def __init__(self, faults=(), notice=None):
        super().__init__()
        self.faults, self.notice = dict(faults), notice

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, fault = kwargs or {}, self.faults.get(func)
        inputs = tensors_in(args)
        dense = (
            fault and fault.kind == "layout" and is_plain(inputs) and tree_map(as_if_dense, args)
        )
        results = func(*args, **kwargs)
        result = next(iter(tensors_in(results)), None)
        if result is None or not result.numel() or not is_plain([*inputs, result]):
            return results
        if self.notice:
            self.notice(func, inputs, result)
        if fault and fault.applies(inputs, result):
            with contextlib.suppress(RuntimeError):  # a result that repeats its elements
                if dense:
                    result.copy_(tensors_in(func(*dense, **kwargs))[0])
                else:
                    fault.spoil(result)
        return results


def samples(most=None):
    """Each as a function that runs it forward and backward, and gives all that came out."""
    for entry in import_opinfo().op_db:
        for dtype in TYPES:
            if dtype not in entry.supported_dtypes("cpu") or "jiterator" in entry.name:
                continue
            has_gradient = entry.supports_autograd and dtype in entry.supported_backward_dtypes(
                "cpu"
            )
            torch.default_generator.manual_seed(0)
            made = entry.sample_inputs_func(entry, "cpu", dtype, has_gradient)
            for sample in itertools.islice(made, most):
                forms = [sample]
                with contextlib.suppress(Exception):
                    forms += [sample.noncontiguous()] * (dtype == torch.float32)
                for form in forms:
                    yield functools.partial(run, entry, form)


def run(entry, sample):
    torch.default_generator.manual_seed(0)
    results = tree_leaves(entry(sample.input, *sample.args, **sample.kwargs))
    given = tree_leaves((sample.input, sample.args, sample.kwargs))
    leaves = [t for t in given if torch.is_tensor(t) and t.requires_grad]
    roots = [t for t in results if torch.is_tensor(t) and t.requires_grad]
    if not (leaves and roots and is_plain(roots)):
        return results
    generator = torch.Generator().manual_seed(0)
    with torch.utils._python_dispatch._disable_current_modes():
        seeds = [torch.randn(t.shape, generator=generator).to(t.dtype) for t in roots]
    return [*results, *torch.autograd.grad(roots, leaves, seeds, allow_unused=True)]


def population():
    """For each overload that OpInfo reaches, the types of its results, and if it has matrices."""
    found = collections.defaultdict(set)

    def notice(func, inputs, result):
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not (func.is_view or is_random or torch.Tag.inplace_view in func.tags):
            has_matrix = any(t.is_floating_point() and t.numel() > 1 for t in inputs)
            found[func].update(
                {result.dtype, has_matrix and "input", result.numel() > 1 and "many"}
            )

    for sample in samples(most=12):
        with contextlib.suppress(Exception), Kernels(notice=notice):
            sample()
    return {
        func: traits
        for func, traits in sorted(found.items(), key=lambda item: str(item[0]))
        if torch.float32 in traits and not any(word in str(func) for word in NO_VALUES_OF_ITS_OWN)
    }


def drawn(func, traits, dice):
    narrow = [dtype for dtype in TYPES[1:] if dtype in traits]
    faults = [
        *[Fault("factor", dice.choice((0.001, 0.01, 0.05)))] * ("zero" not in str(func)),
        *[Fault("tail", dice.choice((8, 16, 32, 64)))] * ("many" in traits),
        *[Fault("layout", None)] * ("input" in traits and not READS_NO_VALUES.search(str(func))),
        *[Fault("size", dice.choice((256, 1024, 4096, 32768, 65536)))]
        * (len(traits & {"input", "many"}) > 0),
        *([Fault("type", dice.choice(narrow))] if narrow else []),
    ]
    return dice.choice(faults)


def caught_by_opinfo(faults):
    caught, met = set(), set()

    def notice(func, inputs, result):
        if func in faults and func not in caught and faults[func].applies(inputs, result):
            met.add(func)

    for sample in samples():
        met.clear()
        with contextlib.suppress(Exception):
            with Kernels(notice=notice):
                right = sample()
            for func in met:
                try:
                    with Kernels({func: faults[func]}):
                        torch.testing.assert_close(sample(), right, equal_nan=True)
                except Exception:
                    caught.add(func)
    return caught


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--alone", action="store_true", help="leave out OpInfo's side")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dice, known = random.Random(options.seed), population()
    by_name = {str(func.overloadpacket): func for func in dice.sample(list(known), len(known))}
    chosen = dice.sample(list(by_name.values()), options.faults)
    faults = {func: drawn(func, known[func], dice) for func in chosen}
    with tempfile.TemporaryDirectory() as folder:
        swept(Kernels(faults), Path(folder), options.seed)
        verdict = verdict_on_parts(Path(folder), Numerics())
    named = {finding.operator for finding in verdict.findings}
    missed = [func for func in faults if str(func.overloadpacket) not in named]
    # The pools of rows are made of the pools of images, and are as wrong as those.
    blamed = named - {str(func.overloadpacket) for func in faults} - set(POOLS_OF_ROWS)
    for func in missed:
        print(f"missed: {func} with {faults[func]}")
    print(f"{len(faults)} faults in operators drawn from {len(by_name)}")
    print(f"truestep named {len(faults) - len(missed)}, and blamed {len(blamed)} others", *blamed)
    others_missed = math.inf
    if not options.alone:
        caught = caught_by_opinfo(faults)
        others_missed = len(faults) - len(caught)
        kinds = collections.Counter(faults[func].kind for func in faults if func not in caught)
        print(f"OpInfo caught {len(caught)}, and missed {dict(kinds)}")
    return int(len(missed) > min(0.05 * len(faults), others_missed / 2) or bool(blamed))


if __name__ == "__main__":
    sys.exit(main())
