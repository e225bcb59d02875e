"""A script that draws from one wrong random operator again, with nothing but torch."""

from __future__ import annotations

import inspect
import re

from truestep.engine.measure import chance, laws
from truestep.engine.readers.draws import draws_in
from truestep.findings import Finding
from truestep.trace import Trace
from truestep.workloads.kernels import drawing
from truestep.workloads.kernels.random_calls import DRAWINGS

_START = '''\
"""Draws from {operator}, and exits with 1 while its numbers are wrong."""
from __future__ import annotations
import importlib, sys, torch
sys.path.insert(1, "")
for module in sys.argv[1:]:  # name those that register the device or its kernels
    importlib.import_module(module)

def main():
    call = {drawing!r}
    device = torch.device({device!r})
    draws = take_draws(call, device, {seed}, controls(device))
    for tested in try_draws(draws, call.law, call.dtype):
        if not tested.excess <= 1:
            sys.exit(f"wrong: {{tested.words}}")
    print("right")
'''
_NOT_NEEDED = re.compile(r'\A""".*?"""\n|^from (__future__|truestep)\b[^\n]*\n', re.M | re.S)


def draws_script(trace: Trace, finding: Finding) -> str:
    """The call comes first, and then the very code that drew and judged."""
    log = draws_in(trace)[0]
    drawn = log.drawn[int(finding.call.rpartition("#")[2])]
    call = DRAWINGS[drawn.key]
    start = _START.format(operator=call.operator, drawing=call, device=log.device, seed=drawn.seed)
    parts = [_NOT_NEEDED.sub("", inspect.getsource(own)) for own in (drawing, laws, chance)]
    return "".join([start, *parts, "\n\nmain()\n"])
