"""Less common ways to train. Each gives one step, and is sound unless it says otherwise."""

import copy
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune
from torch.optim.optimizer import register_optimizer_step_pre_hook


def run(way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    step = way(model)
    generator = torch.Generator().manual_seed(1 + (dist.is_initialized() and dist.get_rank()))
    for _ in range(30):
        step(torch.randn(4, 6, generator=generator), torch.randint(4, (4,), generator=generator))


def usual(model, forward=None, optimizer=None, error=F.cross_entropy):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)

    def step(x, y):
        optimizer.zero_grad()
        error((forward or model)(x), y).backward()
        optimizer.step()

    return step


def sparse(_):
    table = nn.EmbeddingBag(20, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.01)
    return usual(table, lambda x: table((x.abs() * 3).long()), optimizer)


def stepped_in_backward(model):
    optimizers = {weight: torch.optim.Adam([weight], 0.01) for weight in model.parameters()}

    def hook(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(hook)
    return lambda x, y: F.cross_entropy(model(x), y).backward()


def meta_learning(model):
    def adapted(x):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(model(x).square().mean(), weights.values(), create_graph=True)
        fast = {name: w - 0.1 * slope for (name, w), slope in zip(weights.items(), slopes)}
        return torch.func.functional_call(model, fast, (x + 1,))

    return usual(model, adapted)


def mapped(model):
    return usual(model, torch.vmap(model))


def reparametrized(model):
    parametrizations.weight_norm(model[0])
    prune.l1_unstructured(model[2], "weight", 0.5)
    return usual(model)


def lazy(model):
    model[0] = nn.LazyLinear(8)
    return usual(model)


def scripted(model):
    return usual(torch.jit.script(model))


def complex_weights(_):
    model = nn.Linear(6, 4, dtype=torch.complex64)
    return usual(model, lambda x: model(x.to(torch.complex64)).abs())


def self_distilled(model):
    teacher = torch.optim.swa_utils.AveragedModel(model)

    def forward(x):
        teacher.update_parameters(model)
        with torch.inference_mode():
            target = teacher(x + 0.1).softmax(1)
        return model(x).log_softmax(1), target.clone()

    return usual(model, forward, error=lambda both, _: F.kl_div(*both, reduction="batchmean"))


def policy_gradient(model):
    def error(logits, rewards):
        choice = torch.distributions.Categorical(logits=logits)
        return -(choice.log_prob(choice.sample()) * (rewards - 1.5)).mean()

    return usual(model, error=error)


def stepped_twice(model):
    """A fault."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = usual(model, optimizer=optimizer)
    return lambda x, y: (step(x, y), optimizer.step())


def never_unscaled(model):
    """A fault."""
    scaler = torch.amp.GradScaler("cpu", 1024.0)
    return usual(model, error=lambda logits, y: scaler.scale(F.cross_entropy(logits, y)))


def optimizer_of_the_old_head(model):
    """A fault."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model[2] = copy.deepcopy(model[2])
    return usual(model, optimizer=optimizer)


def sharded_optimizer(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapper = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return usual(wrapper, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def compressed(model):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    wrapper = DistributedDataParallel(model, static_graph=True)
    wrapper.register_comm_hook(None, fp16_compress_hook)
    return usual(wrapper)


def hooked(model, change, error=F.cross_entropy):
    def hook(_, bucket):
        work = dist.all_reduce(change(bucket.buffer()), async_op=True)
        return work.get_future().then(lambda future: future.value()[0].float())

    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, hook)
    return usual(wrapper, error=error)


def averaging_hook(model):
    return hooked(model, lambda own: own / 2)


def narrowing_hook(model):
    return hooked(model, lambda own: own.bfloat16() / 2)


def summing_hook_on_a_divided_loss(model):
    return hooked(model, torch.clone, lambda *both: F.cross_entropy(*both) / 2)


def sparsifying_hook(model):
    return hooked(model, lambda own: own * (own.abs() > 0.05) + 0.01 * own.sign())


def summing_hook(model):
    """A fault."""
    return hooked(model, torch.clone)


def constant_hook(model):
    """A fault."""
    return hooked(model, lambda own: own.fill_(0.01))


def slightly_off_behind_a_hook(model):
    """A fault, which a hook's rounding to 16 bits would have hidden."""

    def spoil(*_):
        model[0].weight.grad.numpy()[0] *= 1.01

    register_optimizer_step_pre_hook(spoil)
    return averaging_hook(model)


def dropping(model, turns, dropped, looks, clears_first=False):
    """It throws away the batches of these numbers, after their backward passes."""
    optimizer, numbers = torch.optim.SGD(model.parameters(), 0.1), itertools.count()

    def step(x, y):
        if clears_first:
            optimizer.zero_grad()
        for part in range(turns):
            (F.cross_entropy(model(x + part), y) / turns).backward()
        if looks:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if next(numbers) not in dropped:
            optimizer.step()
            optimizer.zero_grad()
        elif not clears_first:
            model.zero_grad()

    return step


def drops_a_spike(model):
    return dropping(model, 1, {1}, looks=True)


def drops_the_first_window(model):
    return dropping(model, 3, {0, 1}, looks=False)


def drops_by_going_on(model):
    return dropping(model, 2, {1}, looks=True, clears_first=True)


def drops_every_other(model):
    """A fault: accumulation with `zero_grad` at the top of the loop."""
    return dropping(model, 1, range(0, 30, 2), looks=True, clears_first=True)


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return (16 * x).round() / 16

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def functional_gradients(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss(weights, x, y):
        rounded = {name: RoundThrough.apply(weight) for name, weight in weights.items()}
        return F.cross_entropy(torch.func.functional_call(model, rounded, (x,)), y)

    def step(x, y):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        found = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        for name, weight in model.named_parameters():
            weight.grad = found[name].mean(0)
        optimizer.step()

    return step


def partly_unused(model):
    model[1].spare = nn.Linear(2, 2)
    return usual(DistributedDataParallel(model, find_unused_parameters=True))


def sharded_in_bf16(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in (model[0], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return usual(model)


def contrastive(model):
    def error(own, _):
        every = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(every, own.detach())
        every[dist.get_rank()] = own
        rows = torch.cat(every)
        return len(every) * F.cross_entropy(rows @ rows.roll(1, 1).T, torch.arange(len(rows)))

    return usual(DistributedDataParallel(model), error=error)


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, plan)
    step = usual(model)
    return lambda x, y: step(torch.randn_like(x), torch.randint_like(y, 4))


def rate_on_one_rank(model):
    """A fault."""
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if dist.get_rank() else 0.1)
    return usual(DistributedDataParallel(model), optimizer=optimizer)
