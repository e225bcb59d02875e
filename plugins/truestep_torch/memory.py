"""What torch shows of any device's memory, and of its trips to the host."""

from __future__ import annotations

import collections
import contextlib
import gc
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

_PLAIN = {Tensor, nn.Parameter}
_COPIES = {"to", "_to_copy", "_to_cpu", "copy_", "_copy_from", "_copy_from_and_resize"}
# These are asked for a number on the host.
_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal"}


def of_live_tensors(device: torch.device) -> int:
    """The bytes of the tensors that Python holds, for a device whose allocator keeps no count."""
    sizes = {}
    for tensor in [thing for thing in gc.get_objects() if type(thing) in _PLAIN]:
        with contextlib.suppress(RuntimeError):  # a sparse or a traced tensor has no such storage
            if tensor.device.type == device.type:
                storage = tensor.untyped_storage()
                sizes[storage._cdata] = storage.nbytes()
    return sum(sizes.values())


def trips_during(work: Callable[[], None], device: torch.device) -> dict[str, int] | None:
    """How many calls of each operator copied a tensor from the device to the host.

    torch's fallback to the CPU does so through the dispatcher, where the profiler sees it. A copy
    that a kernel asks of its driver is not seen.
    """
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        work()
    try:
        roots = profile.kineto_results.experimental_event_tree()
        trips = {call.id: call.name for root in roots for call in _trips(root, None, device.type)}
    except AttributeError:  # this part of the profiler is private to torch
        return None
    return dict(collections.Counter(name.replace("::", ".") for name in trips.values()))


def _trips(event: Any, caller: Any, kind: str) -> Iterator[Any]:
    """For each copy to the host, the innermost operator around it that has the device's tensors."""
    space, _, name = event.name.partition("::")
    if name.isidentifier() and "c10d" not in space and hasattr(event.extra_fields, "inputs"):
        inputs = event.extra_fields.inputs
        flat = [one for own in inputs for one in (own if isinstance(own, list) else [own])]
        places = [one.device.type for one in flat if hasattr(one, "device")]
        if name in _READS:
            return
        if name == "copy_" and places[:2] == ["cpu", kind] and caller:
            yield caller
        if name not in _COPIES and kind in places:
            caller = event
    for child in event.children:
        yield from _trips(child, caller, kind)
