"""A call in a type for which torch has few kernels is judged, or else costs only itself."""

import pytest
import torch

from truestep.capture.tape.calls import CallLog
from truestep.engine.checks.kernels import operators
from truestep.engine.readers.snapshots import call_logs

pytestmark = pytest.mark.filterwarnings("ignore")
aten = torch.ops.aten


def judged(folder, *calls):
    """Each call is an operator, its arguments, and what the device gave."""
    log = CallLog()
    for operator, args, result in calls:
        log.call(operator, args, made=lambda result=result: result)
    log.write(folder / "calls")
    return operators.judge_calls(call_logs([folder / "calls"]), 1)


@pytest.mark.parametrize("dtype", ["complex32", "uint16", "uint32", "uint64", "float8_e5m2"])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_copy_in_a_rare_type_is_judged(tmp_path, dtype, is_wrong):
    values = torch.arange(1.0, 65.0)
    right, wrong = (own.to(getattr(torch, dtype)) for own in (values, values.roll(9)))
    verdict = judged(tmp_path, (aten.clone.default, [right], wrong if is_wrong else right.clone()))
    assert (verdict.judged, verdict.operators_not_judged) == (1, {})
    assert len(verdict.findings) == is_wrong


@pytest.mark.parametrize("factor", [1, 1.01])
def test_complex32_is_held_to_the_rounding_of_float16(tmp_path, factor):
    pair = torch.randn(2, 500, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    x, y = pair.to(torch.complex32)
    product = (x * y).to(torch.complex64) * (1 + 2.0**-13) * factor  # another kernel's rounding
    verdict = judged(tmp_path, (aten.mul.Tensor, [x, y], product.to(torch.complex32)))
    assert (verdict.judged, len(verdict.findings)) == (1, factor != 1)


def test_an_error_in_judging_one_call_costs_only_that_call(tmp_path, monkeypatch):
    def judge_call(call, numerics, real=operators.judge_call):
        if call.name == "exp":
            raise NotImplementedError("no kernel for this type")
        return real(call, numerics)

    monkeypatch.setattr(operators, "judge_call", judge_call)
    x = torch.linspace(-1, 1, 50)
    results = {aten.exp: x.exp(), aten.sin: x.sin(), aten.tanh: 2 * x.tanh()}
    verdict = judged(tmp_path, *((name.default, [x], own) for name, own in results.items()))
    assert verdict.operators_not_judged == {
        "aten.exp": "judging it raised NotImplementedError (no kernel for this type)"
    }
    assert {row.operator: row.status for row in verdict.tried} == {
        "aten.exp": "not_judged",
        "aten.sin": "right",
        "aten.tanh": "wrong",
    }
