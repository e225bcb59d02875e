"""Changes to a model that keep two of PopTorch's faults from hiding everything else.

The traps suite shows each fault without them.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from torch import Tensor, nn

_COUNTER = "num_batches_tracked"


class Workarounds:
    def __init__(self, model: nn.Module) -> None:
        """Call this once the model has its final type, which would narrow the counters."""
        weights = dict([*model.named_parameters(), *model.named_buffers()])
        # PopTorch copies a weight by its address, whatever its strides. It makes integers constant.
        self._strided = [
            name for name, t in weights.items() if t.is_floating_point() and not t.is_contiguous()
        ]
        for name in self._strided:
            weights[name].data = weights[name].data.contiguous()
        self._has_counters = False
        for module in model.modules():
            counter = module._buffers.get(_COUNTER)
            if counter is not None and not counter.is_floating_point():
                setattr(module, _COUNTER, counter.float())
                self._has_counters = True

    def plain(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The state with its counters as integers again."""
        counters = [n for n in state if self._has_counters and n.endswith(f".{_COUNTER}")]
        return {**state, **{name: state[name].long() for name in counters}}

    def notes(self) -> Sequence[str]:
        notes = []
        if self._strided:
            more = f" and {len(self._strided) - 1} more" if self._strided[1:] else ""
            which = self._strided[0] + more
            notes.append(f"the plugin made {which} contiguous, or PopTorch would scramble it")
        if self._has_counters:
            notes.append(f"the plugin keeps {_COUNTER} in float32, or PopTorch would leave it at 0")
        return notes
