"""A PyTorch device named `standin`, written in Python alone. It needs torch 2.13.

    pytest suites/ --target torch --target-option device=standin \
        --target-option import=examples/python_device.py

Its memory is the host's and its kernels are the CPU's, so it proves nothing about any hardware. It
shows that code keeps its tensors on one device: to mix its tensors with the CPU's is an error.
"""

import contextlib

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

aten = torch.ops.aten
KERNELS = {}
"""By operator, a function to run in place of the CPU's kernel."""


class Finished:
    """A stream or an event. Every kernel has ended by the time that it returns."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args: self


class DeviceModule(backend_registration._DummyBackendModule):
    is_stand_in = True
    Stream = Event = Finished

    def get_device_name(self, index=None):
        return "a stand-in device, written in Python, that computes on the CPU"

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def current_stream(self, device=None):
        return Finished()

    def stream(self, stream):
        return contextlib.nullcontext()

    device = stream

    def set_device(self, device):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend(
    "standin", backend_module=DeviceModule()
)
DEVICE, CPU_KEYS = torch.device("standin", 0), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == DEVICE.type


def pointed_at(tensor, host):
    memory = host.untyped_storage()
    own = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    own.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, own, *layout)
    return tensor


def as_ours(value):
    if not isinstance(value, torch.Tensor):
        return value
    return pointed_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def as_the_hosts(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not is_ours(value):
        return value
    host = torch.empty(value.shape if not value.numel() else 0, dtype=value.dtype)
    layout = value.storage_offset(), value.shape, value.stride()
    return host.set_(value.untyped_storage().host, *layout) if value.numel() else host


def kernel_for(operator):
    name = operator.overloadpacket.__name__
    if name in ("as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"):
        return lambda *args, **kwargs: operator.redispatch(CPU_KEYS, *args, **kwargs)
    takes_host_tensors = name in ("copy_", "_copy_from", "index", "index_put_", "_index_put_impl_")

    def kernel(*args, **kwargs):
        given = {}

        def lowered(value):
            host = as_the_hosts(value)
            if isinstance(value, torch.Tensor):
                if value.ndim and not (is_ours(value) or takes_host_tensors):
                    raise RuntimeError(f"{operator} got tensors on {DEVICE} and on {value.device}")
                given[id(host)] = value, host
            return host

        args, kwargs = tree_map(lowered, (args, kwargs))
        result = KERNELS.get(operator, operator)(*args, **kwargs)
        for value, host in given.values():
            if value.shape != host.shape:  # an `out` that the kernel has resized
                pointed_at(value, host)
        return tree_map(lambda own: given[id(own)][0] if id(own) in given else as_ours(own), result)

    return kernel


def autocast_for(operator, is_narrowed):
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

    def cast(value):
        dtype = torch.get_autocast_dtype(DEVICE.type) if is_narrowed else torch.float32
        return value.to(dtype) if is_ours(value) and value.is_floating_point() else value

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return operator(*tree_map(cast, args), **tree_map(cast, kwargs))

    return kernel


def are_both_dense(one, other):
    return all(own.layout == torch.strided and not own.is_meta for own in (one, other))


def restored(storage, location):
    if location.startswith(DEVICE.type):
        return as_ours(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()
    return None


def collective_for(operator):
    return lambda *args: (args[0], operator(*tree_map(as_the_hosts, args))[1])


LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d", "_")}
# The CPU has these under no key of its own.
COMPOSED = ("convolution", "convolution_backward", "copy_", "native_group_norm")
WRONG_ON_THE_CPU = ("_fused_sgd_",)  # see faults/torch_fused_sgd_16_bits.py
for whole in torch._C._dispatch_get_all_op_names():
    space, _, name = whole.partition("::")
    name, _, overload = name.partition(".")
    is_leaf = not torch._C._dispatch_has_kernel_for_dispatch_key(whole, "CompositeImplicitAutograd")
    has_kernel = name in COMPOSED or torch._C._dispatch_has_kernel_for_dispatch_key(whole, "CPU")
    if space == "aten" and is_leaf and has_kernel and name not in WRONG_ON_THE_CPU:
        operator = getattr(getattr(aten, name), overload or "default")
        LIBRARIES["aten"].impl(operator, kernel_for(operator), "PrivateUse1")

# Without these, `model.to` unties tied weights, and `torch.load` crashes for lack of an allocator.
LIBRARIES["aten"].impl("_has_compatible_shallow_copy_type", are_both_dense, "AutogradPrivateUse1")
LIBRARIES["aten"].impl("_has_compatible_shallow_copy_type", are_both_dense, "PrivateUse1")
torch.serialization.register_package(0, lambda storage: None, restored)

LIBRARIES["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d")
for name in (*PRODUCTS, "scaled_dot_product_attention", "cross_entropy_loss", "mse_loss"):
    operator = getattr(aten, name).default
    cast = autocast_for(operator, is_narrowed=not name.endswith("loss"))
    LIBRARIES["aten"].impl(operator, cast, "AutocastPrivateUse1")

for name in ("allreduce_", "broadcast_", "allgather_"):
    operator = getattr(torch.ops.c10d, name).default
    LIBRARIES["c10d"].impl(operator, collective_for(operator), "PrivateUse1", allow_override=True)
