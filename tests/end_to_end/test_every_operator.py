"""The sweep through every operator finds faults of size, layout, type and memory, and survives."""

import dataclasses
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from driving import run_suites
from testbed.kernels import wrong_kernels

from truestep.engine.checks.kernels.operators import judge_calls
from truestep.engine.readers.snapshots import call_logs
from truestep.protocol.requests import Leg
from truestep.worker.kernels.sweep import Sweeper
from truestep.workloads.kernels.choice import Pools
from truestep.workloads.kernels.collect import cached_file
from truestep.workloads.kernels.examples import Examples, write_examples
from truestep.workloads.kernels.variations import variations

aten = torch.ops.aten


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [9 * torch.rand(shape, generator=generator) - 4 for shape in shapes]


CALLS = {
    "tanh": (aten.tanh.default, *drawn((4, 5))),
    "clamp": (aten.clamp.default, *drawn((4, 5)), -1, 1),
    "mul.Tensor": (aten.mul.Tensor, *drawn((4, 5), (4, 5))),
    "mm": (aten.mm.default, *drawn((4, 5), (5, 6))),
    "addmv": (aten.addmv.default, *drawn((4,), (4, 5), (5,))),
    "_log_softmax": (aten._log_softmax.default, *drawn((4, 5)), 1, False),
    "fill_.Scalar": (aten.fill_.Scalar, *drawn((4, 5)), 2.0),
    "max.dim": (aten.max.dim, *drawn((4, 5)), 1),
    "linalg_qr": (aten.linalg_qr.default, *drawn((2, 5, 4))),
}


def write(file, *names):
    """Examples as OpInfo's would be varied, from one call of each of these operators."""
    pools = Pools(keeps_all=False)
    for operator, *args in map(CALLS.get, names):
        pools.notice(operator, args, {})
    calls = [own for pool in pools.by_operator.values() for own in variations(pool, False, ())]
    file.parent.mkdir(parents=True, exist_ok=True)
    write_examples(file, Examples(calls, {}))
    return file


def swept(folder, names, **kernels):
    file, logs = write(folder / "examples.json", *names), folder / "logs"
    logs.mkdir()
    with wrong_kernels(**kernels):
        Sweeper(Leg(file, logs, 0, math.inf), torch.device("cpu")).run()
    return judge_calls(call_logs(log.with_suffix("") for log in sorted(logs.glob("*.json"))), 1)


def overrun(real, x, value):
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    real(x.as_strided((min(room, x.numel() + 3),), (1,)) if x.is_contiguous() else x, value)
    return x


def in_tiles(real, a, b):
    if a.dtype != torch.bfloat16 or a.shape[1] <= 128:
        return real(a, b)
    return sum(map(real, a.split(128, 1), b.split(128)))


def other_signs(real, matrix, *rest):
    q, r = real(matrix, *rest)
    return -q, -r


FAULTS = {
    "sliced": ("tanh", lambda real, x: real(x) * (1 + (x.storage_offset() == 3) / 8), "×1.125"),
    "fp16": ("tanh", lambda real, x: real(x) * (1 + (x.dtype == torch.half) / 8), "(float16["),
    "nan": ("clamp", lambda real, *args: real(*args).nan_to_num(), "edge values and a NaN"),
    "int64": (
        "mul.Tensor",
        lambda real, *args: y.int().long() if (y := real(*args)).dtype == torch.long else y,
        "beyond 32 bits",
    ),
    "empty": ("mm", lambda real, a, b: real(a, b) + (a.shape[1] == 0), "an empty dimension"),
    "accumulator": ("mm", in_tiles, "the accumulator of aten.mm is too narrow"),
    "unread": (
        "addmv",
        lambda real, bias, *args, **kwargs: real(bias, *args, **kwargs) + 0 * bias,
        "reads what it must not: `self`",
    ),
    "long": (
        "_log_softmax",
        lambda real, x, dim, half: real(x, dim, half) + (x.shape[dim] > 65_536),
        "a long dimension",
    ),
    "overrun": ("fill_.Scalar", overrun, "writes outside its result"),
    "factors": (
        "linalg_qr",
        lambda real, *args: (real(*args)[0], -real(*args)[1]),
        "the product of its factors",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_small_plain_inputs_hide_is_named(tmp_path, fault):
    name, kernel, words = FAULTS[fault]
    (finding,) = swept(tmp_path, [name], **{name: kernel}).findings
    assert finding.tensor == "aten." + name.partition(".")[0]
    assert words in f"{finding.detail} {finding.hint}"


def test_healthy_kernels_pass_forward_and_backward_in_every_type_and_layout(tmp_path):
    verdict = swept(tmp_path, CALLS, linalg_qr=other_signs)
    assert verdict.findings == []
    rows = {(row.operator, row.dtype): row for row in verdict.tried}
    assert {dtype for name, dtype in rows if name == "aten.max"} == {
        *("float32", "bfloat16", "float16", "int64", "bool")
    }
    assert {"contiguous", "transposed", "sliced", "broadcast", "empty", "large"} <= set(
        rows["aten._log_softmax_backward_data", "float32"].layouts
    )


VENDOR = """
import os, time, torch
library, kernels = torch.library.Library("aten", "IMPL"), {}

def replace(name, before):
    real = torch.library.get_kernel(f"aten::{name}", "CPU")
    def kernel(keys, *args, **kwargs):
        before(*args)
        return real.call_boxed(keys, *args, **kwargs)
    library.impl(name, kernel, "CPU", with_keyset=True)

def refuse(x, *rest):
    if x.dtype == torch.float16:
        raise RuntimeError("no fp16 yet")

def overrun(x, value):
    if x.shape == (4, 5):
        x.as_strided((21,), (1,))[-1:].zero_() if x.untyped_storage().nbytes() > 80 else None

replace("clamp", lambda x, *rest: x.numel() or os.abort())
replace("max.dim", refuse)
replace("fill_.Scalar", overrun)
"""


@pytest.mark.slow
def test_a_crash_costs_its_operator_alone_and_each_fault_has_a_script(tmp_path):
    names = "clamp", "fill_.Scalar", "max.dim", "tanh"
    write(cached_file("quick", tmp_path / ".truestep/cache/operators"), *names)
    (tmp_path / "vendor.py").write_text(VENDOR)
    options = "--target=cpu:eager", "--target-option=import=vendor.py", "-k", "every_operator"
    run = run_suites(tmp_path, *options)
    (case,) = run.cases
    found = {finding["tensor"]: finding["kind"] for finding in case["findings"]}
    assert found == {"aten.clamp": "crashes", "aten.fill_": "overruns"}, run.output
    assert {"aten.max", "aten.tanh", "aten.tanh_backward"} <= case["operators"].keys()
    assert "no fp16 yet" in case["operators_not_judged"]["aten.max"]
    scripts = sorted(Path(tmp_path).glob(".truestep/failures/*/*/repeat_*.py"))
    assert [script.name for script in scripts] == ["repeat_clamp.py", "repeat_fill_.py"]
    for script in scripts:
        runs = (
            subprocess.run([sys.executable, script, *modules], cwd=tmp_path, capture_output=True)
            for modules in (["vendor"], [])
        )
        assert [bool(done.returncode) for done in runs] == [True, False]


@pytest.mark.parametrize(("most", "kept"), [(1, 2), (2, 4)])
def test_each_example_logs_only_so_many_calls_of_one_operator(tmp_path, monkeypatch, most, kept):
    """cumprod's backward pass calls cumprod again, and in torch 2.4 once for each element."""
    monkeypatch.setattr("truestep.worker.kernels.sweep._MOST_CALLS", most)
    (x,) = drawn((2, 10))
    pools = Pools(keeps_all=False)
    pools.notice(aten.cumprod.default, [x], {"dim": 1})
    (pool,) = pools.by_operator.values()
    plain = next(iter(variations(pool, False, ())))
    operands = (dataclasses.replace(plain.operands[0], is_differentiable=True),)
    example = plain.replace(operands=operands, backward=True)
    write_examples(file := tmp_path / "examples.json", Examples([example] * 2, {}))
    leg = Leg(file, tmp_path, 0, math.inf, every_backward=True)
    sweeper = Sweeper(leg, torch.device("cpu"))
    for number in (0, 1):
        sweeper.take(number)
    sweeper.log.write(tmp_path / "log")
    log = call_logs([tmp_path / "log"])["log"].samples
    assert [own.name for own in log.calls].count("aten.cumprod") == kept
