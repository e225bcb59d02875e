"""The uncompiled form of a graph that dynamo has made, and ways to run it."""

from __future__ import annotations

import copy
import dis
import functools
import inspect
import re
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from truestep.capture import lines
from truestep.capture.pieces.context import FollowerContext
from truestep.capture.pieces.piece import Divergence, Place
from truestep.capture.samples import outline
from truestep.capture.tape.arguments import draws, has_a_kink, is_product, tensors_in, written_by
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.errors import Unsupported

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_PATH = re.compile(r"^[LG]\['\w+'\]|\._modules|\['|'\]")
_ROUNDS = re.compile(r"norm|softmax|sum|mean|var|exp|log|tanh|sigmoid|[gs][ei]lu|sqrt|sin|cos|pow")
_MOST_NODES, _MOST_ELEMENTS = 256, 1 << 26


def place_of(node: fx.Node) -> Place:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = _PATH.sub(lambda part: "." * (part[0] == "['"), paths[-1]).strip(".") if paths else ""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return Place(module, lines.nearest_among(frames[::-1]))


def _functions(kind: Any = torch.autograd.Function) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _functions(each)


def _function_in(forward: fx.GraphModule) -> str:
    """The name of the `autograd.Function` from whose forward pass this graph was traced."""
    if "truestep" not in forward.meta:
        trace = next(
            filter(
                None,
                (
                    node.meta.get("stack_trace")
                    for node in forward.graph.nodes
                    if node.op.startswith("call")
                ),
            ),
            "",
        )
        frames = {(file, int(line)) for file, line in _FRAME.findall(trace)}
        forward.meta["truestep"] = ""
        for kind in _functions():
            code = getattr(vars(kind).get("forward"), "__func__", None)
            code = getattr(inspect.unwrap(code), "__code__", None) if code else None
            if code and any((code.co_filename, n) in frames for _, n in dis.findlinestarts(code)):
                forward.meta["truestep"] = kind.__name__
    return str(forward.meta["truestep"])


class _Interpreter(fx.Interpreter):
    """It tells the follower at which node it is."""

    def __init__(self, module: fx.GraphModule, context: FollowerContext) -> None:
        super().__init__(module)
        self._context, self.extra_traceback = context, False

    def run_node(self, node: fx.Node) -> Any:
        thread = self._context.thread
        if "truestep" not in node.meta:
            node.meta["truestep"] = place_of(node)
        outer, thread.place = thread.place, node.meta["truestep"]
        try:
            return super().run_node(node)
        finally:
            thread.place = outer

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "autograd_function_apply":
            self._context.thread.traced_function = _function_in(args[0])
        if name != "tag_activation_checkpoint":
            return super().call_function(target, args, kwargs)
        # Outside a compiler, torch's own form of this does not repeat its draws.
        inner = _Interpreter(args[0], self._context)
        return checkpoint(inner.run, *args[1:], use_reentrant=False)


class OtherRounding(TorchDispatchMode):
    """Moves each result that a compiler may round otherwise by up to `nudge` of itself.

    It refuses to write to the tensors `kept`, which are the script's own.
    """

    supports_higher_order_operators = True

    def __init__(self, nudge: float = 0.0, seed: int = 0, kept: Sequence[Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._nudge, self._generator = nudge, torch.Generator().manual_seed(seed)
        self._kept = set(map(storage_of, kept))
        self.is_smooth, self.draws = True, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if not self._kept.isdisjoint(map(storage_of, written_by(func, args, kwargs or {}))):
            raise Unsupported("it would change the script's own tensors")
        result, name = func(*args, **(kwargs or {})), str(func)
        self.is_smooth &= not has_a_kink(name)
        self.draws += draws(func, args, kwargs or {})
        if self._nudge and not func.is_view and (is_product(name) or _ROUNDS.search(name)):
            for own in tensors_in(result)[: None if "backward" in name else 1]:
                own = getattr(own, "_local_tensor", own)
                if own.is_floating_point() and is_plain(own) and 0 not in own.stride():
                    noise = torch.rand(own.shape, generator=self._generator, device="cpu")
                    own.mul_(noise.to(own.device).mul_(2 * self._nudge).add_(1 - self._nudge))
        return result


class DynamoGraph:
    """A graph as it stood before a compiler changed it."""

    def __init__(self, module: fx.GraphModule, backend: Any, name: str, is_recompile: bool) -> None:
        self._module = fx.GraphModule(module, copy.deepcopy(module.graph))
        self._backend, self.name, self.is_recompile = backend, name, is_recompile
        targets = [str(node.target) for node in self._module.graph.nodes]
        self.takes_gradients = any("_grad_increment_nesting" in target for target in targets)
        """Whether it holds a transform of `torch.func`, which dynamo has rewritten by itself."""
        self.communicates = any("c10d" in target for target in targets)
        placed = (place_of(node) for node in self._module.graph.nodes if node.op != "placeholder")
        self.place = Place("", next((place.line for place in placed if place.line), ""))
        inputs = (n.meta.get("example_value") for n in module.graph.nodes if n.op == "placeholder")
        self.written = {place for place, own in enumerate(inputs) if getattr(own, "_version", 0)}
        """The places of the inputs that it may change."""
        self.shapes: set[object] = set()
        """The shapes of the calls that have been compared."""
        self.has_had_its_turn = self.was_compared = self.holds_a_loss = False
        self.draws_apart = 0
        """How often the compiled graph was seen to draw other numbers than this form does."""
        settings = getattr(backend, "config", None) or {}
        self.is_a_cuda_graph = "cudagraphs" in str(getattr(backend, "compiler_name", "")) or bool(
            isinstance(settings, dict) and settings.get("triton.cudagraphs")
        )

    def weights(self) -> list[Tensor]:
        """Those that are no inputs, as before torch 2.5."""
        return list(self._module.parameters())

    def buffers(self) -> list[Tensor]:
        return list(self._module.buffers())

    def run(self, context: FollowerContext, args: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = _Interpreter(self._module, context).run(*args)
        return results

    def first_to_differ(
        self, call: Callable[[Any], Any], limit: float, is_dynamic: bool
    ) -> Divergence:
        """Compile the graph with its nodes' results shown, and find the first that is off.

        `call` calls a function on the graph's inputs. Showing a result may undo a wrong fusion.
        """
        graph = copy.deepcopy(self._module.graph)
        drawing = _DrawingNodes(fx.GraphModule(self._module, graph))
        call(drawing.run)
        able = [node for node in graph.nodes if node.op.startswith("call") and _size(node)]
        step = max(-(-len(able) // _MOST_NODES), -(-sum(map(_size, able)) // _MOST_ELEMENTS), 1)
        shown = [node for n, node in enumerate(able, 1) if not n % step or node in drawing.nodes]
        next(node for node in graph.nodes if node.op == "output").args = (tuple(shown),)
        plain = fx.GraphModule(self._module, graph)
        rights = dict(zip(shown, map(outline, call(plain))))
        compiled = torch.compile(plain, backend=self._backend, dynamic=is_dynamic)
        found = dict(zip(shown, map(outline, call(compiled))))
        is_after_an_unseen_draw = False
        for node in graph.nodes:
            is_after_an_unseen_draw |= node in drawing.nodes and node not in found
            if node in found and (found[node] - rights[node]).norm() > limit * rights[node].norm():
                what = getattr(node.target, "__name__", node.target)
                name = " in ".join(filter(None, (f"the node {what}", str(place_of(node)))))
                return Divergence(name, node in drawing.nodes or is_after_an_unseen_draw)
        return Divergence("", is_after_an_unseen_draw)


class _DrawingNodes(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.nodes: set[fx.Node] = set()

    def run_node(self, node: fx.Node) -> Any:
        with OtherRounding() as looks:
            result = super().run_node(node)
        self.nodes.update([node] * bool(looks.draws))
        return result


def _size(node: fx.Node) -> int:
    """The elements of a floating result when the graph was made, and 0 for any other."""
    value = node.meta.get("example_value")
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return 0
    hints = (
        size.node.hint or 1 if isinstance(size, torch.SymInt) else size for size in value.shape
    )
    return functools.reduce(int.__mul__, map(int, hints), 1)
