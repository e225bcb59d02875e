"""A deep model with one odd layer, and kernels as GPU libraries write them."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._mode_utils import no_dispatch
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS = 32, 19
_NOISE = torch.Generator().manual_seed(0)


def raw(out, compute):
    """Fill a tensor where the dispatcher does not see it, as Triton does."""
    with no_dispatch():
        return out.copy_(compute())


def varying(tensor):
    """Off by a rounding in some elements, and by another in each call, as after atomic adds."""
    ulps = torch.randint(-1, 2, tensor.shape, generator=_NOISE) * torch.finfo(tensor.dtype).eps / 2
    return (tensor.double() * (1 + ulps.double())).to(tensor.dtype)


class Silu(torch.autograd.Function):
    """`how` is an object, so that nothing but its backward pass sets a wrong one apart."""

    @staticmethod
    def forward(ctx, x, how):
        ctx.how = how
        if how.destroys:  # it takes its gradient at once, and keeps that where its input was
            y = raw(torch.empty_like(x), lambda: F.silu(x))
            ctx.save_for_backward(raw(x, lambda: torch.ops.aten.silu_backward(x * 0 + 1, x)))
            return y
        ctx.save_for_backward(x)
        if how.varies:
            return raw(torch.empty_like(x), lambda: varying(F.silu(x.float()).to(x.dtype)))
        return raw(torch.empty_like(x), lambda: F.silu(x)) if how.is_opaque else F.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,), how = ctx.saved_tensors, ctx.how
        if how.destroys:
            return raw(gradient, lambda: gradient * x * how.factor), None
        right = torch.ops.aten.silu_backward(gradient.float(), x.float())
        if how.loses_a_part:
            right[..., ::2] = 0
        return (right * how.factor).to(x.dtype), None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.how = how
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.how.factor, None


class How:
    def __init__(self, flags, is_odd, factor):
        self.is_opaque, self.varies = "opaque" in flags, "varies" in flags
        self.destroys, self.loses_a_part = "destroys" in flags, is_odd and "loses_a_part" in flags
        self.factor = factor if is_odd else 1.0


@torch.library.custom_op("deep::softsign", mutates_args=())
def softsign(x: torch.Tensor, factor: float) -> torch.Tensor:
    return F.softsign(x)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.factor = inputs[1]


softsign.register_autograd(
    lambda ctx, g: (ctx.factor * g / (1 + ctx.saved_tensors[0].abs()) ** 2, None),
    setup_context=_keep,
)


class Layer(nn.Module):
    def __init__(self, flags, is_odd, factor, width):
        super().__init__()
        self.flags, self.is_odd, self.how = flags, is_odd, How(flags, is_odd, factor)
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        flags, odd = self.flags, self.flags if self.is_odd else ()
        h = self.up(self.norm(x))
        if "custom_op" in flags:
            h = softsign(h, self.how.factor)
        elif "plain" in flags or ("only_one" in flags and not self.is_odd):
            h = F.silu(h)
        else:
            h = Silu.apply(h, self.how)
        if "fresh_mask" in odd:
            h = h * (torch.rand(h.shape, generator=_NOISE) > 0.1)
        if "forgets" in odd and torch._C._current_graph_task_id() != -1:
            h = h * 1.05
        y = self.down(F.dropout(h, 0.1 * ("dropout" in flags)))
        if "without_gradients" in odd:
            with torch.no_grad():
                y = self.down(h)
        if "all_detached" in odd:
            return (x + y).detach()
        if "scaled" in odd:
            return Scale.apply(x + y, self.how)
        if "overwrites" in odd:
            h.data.mul_(0.5)
        return x + (y.detach() if "detached" in odd else y)


class Deep(nn.Module):
    def __init__(self, flags, layers, odd, factor, width):
        super().__init__()
        self.flags, self.embed = flags, nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(Layer(flags, n == odd, factor, width) for n in range(layers))
        self.head = nn.Linear(width, WORDS, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            if self.flags & {"recompute", "reentrant"}:
                x = checkpoint(layer, x, use_reentrant="reentrant" in self.flags)
            else:
                x = layer(x)
        return x.detach() if "frozen_by_detach" in self.flags else x


class FusedLoss(torch.autograd.Function):
    """A head and its cross entropy, with the gradients taken in the forward pass."""

    @staticmethod
    def forward(ctx, hidden, weight, targets, reduction, divisor):
        with no_dispatch():
            logits = hidden @ weight.T
            each = F.cross_entropy(logits, targets, reduction="none")
            slopes = logits.softmax(1) - F.one_hot(targets, len(weight))
            ctx.share = 1 / (len(each) if reduction == "mean" else divisor)
            result = each if reduction == "none" else each.sum() * ctx.share
        ctx.save_for_backward(hidden, weight, slopes)
        return result

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, slopes = ctx.saved_tensors
        slopes = slopes * (gradient[:, None] if gradient.ndim else gradient * ctx.share)
        return slopes @ weight, slopes.T @ hidden, None, None, None


class FusedSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return raw(x.new_empty(()), lambda: x.square().mean())

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return 2 * gradient * x / x.numel()


def loss_of(model, ids, flags, turns):
    hidden, targets = model(ids).flatten(0, 1), (ids.roll(1, 1).flatten() + 1) % WORDS
    share = 1 if "undivided" in flags else 1 / turns
    fused = functools.partial(FusedLoss.apply, hidden, model.head.weight, targets)
    if "fused_sum" in flags:
        return fused("sum", round(len(targets) / share))
    if "fused_mean" in flags:
        return fused("mean", 1) * share
    if "fused_tokens" in flags:
        return fused("none", 1).mean() * share
    if "fused_squares" in flags:
        return FusedSquares.apply(model.head(hidden)) * share
    if "step_mask" in flags:
        terms = model.head(hidden).square().sum(1) * (torch.arange(len(targets)) % 3 > 0)
        return terms.sum() / round(int((torch.arange(len(targets)) % 3 > 0).sum()) / share)
    return F.cross_entropy(model.head(hidden).float(), targets) * share


def train(*words, layers=6, odd=3, factor=1.0, width=WIDTH, rows=4, turns=1, seed=0, **compiler):
    flags = set(words)
    torch.manual_seed(seed)
    model = Deep(flags, layers, odd, factor, width)
    loss = torch.compile(loss_of, **compiler) if "compiled" in flags else loss_of
    for layer in model.layers if "compiled_layers" in flags else ():
        layer.compile(**compiler)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    update = (
        torch.compile(optimizer.step, **compiler) if "compiled_step" in flags else optimizer.step
    )
    for step in range(10):
        for _ in range(turns):
            ids = torch.randint(WORDS, (rows, 8 + step * ("ragged" in flags)))
            with torch.autocast("cpu", enabled="bf16" in flags):
                own = loss(model, ids, flags, turns)
            own.backward()
        update()
        optimizer.zero_grad()


def cached(*words):
    """A contrastive loss whose gradients are cached, and handed to a second forward pass."""
    flags = set(words)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        parts, state = torch.randn(12, 6).split(4), torch.get_rng_state()
        with torch.no_grad():
            rows = torch.cat([model(part) for part in parts])
        rows.requires_grad_()
        F.cross_entropy(rows[:6] @ rows[6:].T, torch.arange(6)).backward()
        if "fresh_mask" not in flags:
            torch.set_rng_state(state)
        for part, gradient in zip(parts, rows.grad.clone().split(4)):
            if "dot" in flags:
                torch.dot(model(part).flatten(), gradient.flatten()).backward()
            else:
                model(part).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()


def handed_through_a_quantizer():
    """The gradient of a rounded code is handed to the encoder's output, on purpose."""
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(6, 8), nn.Linear(8, 6)
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.1)
    for _ in range(10):
        code = encoder(x := torch.randn(4, 6))
        with torch.no_grad():
            rounded = code.round()
        F.mse_loss(decoder(rounded.requires_grad_()), x).backward()
        code.backward(rounded.grad)
        optimizer.step()
        optimizer.zero_grad()


def backend(change):
    """A compiler that applies `change` to each forward and backward graph."""
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    def build(module, _):
        for node in list(module.graph.nodes):
            change(node)
        module.recompile()
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=build, bw_compiler=build)


def _sigmoid_only(gradient, x):
    return gradient * x.sigmoid()


def _other_dropout(tensor, rate, _):
    kept = torch.rand(tensor.shape).flip(0) > rate
    return tensor * kept / (1 - rate), kept


def short_backward(node):
    if node.target is torch.ops.aten.silu_backward.default:
        node.target = _sigmoid_only


def gelu_when_sizes_vary(node):
    is_silu = node.target is torch.ops.aten.silu.default
    if is_silu and any(isinstance(size, torch.SymInt) for size in node.meta["val"].shape):
        node.target = torch.ops.aten.gelu.default


def own_masks(node):
    if node.target is torch.ops.aten.native_dropout.default:
        node.target = _other_dropout


def own_masks_and_short_backward(node):
    own_masks(node)
    short_backward(node)
