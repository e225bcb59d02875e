"""Training loops as people write them, sound unless a flag plants a fault."""

import contextlib
import copy
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, LENGTH = 23, 16, 6


def rows(flags, count=240):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(WORDS, (count, LENGTH), generator=generator)
    labels = (ids.roll(1, 1) + 1) % WORDS  # tags, which are no shift of the inputs
    for row in range(count) if "ragged" in flags else ():
        labels[row, 1 + row * 3 % 5 :] = -100
    return ids, labels


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, way):
        ctx.save_for_backward(x)
        ctx.way = way
        if way == "opaque":
            return torch.from_numpy(x.detach().numpy()[None] * 1).squeeze(0) * 1
        if way.endswith("in_place"):
            return torch.tanh(x, out=torch.empty_like(x)).mul_(x)
        return x.round() if way == "straight_through" else x if way == "reversed" else x * x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        slopes = {"straight_through": 1, "reversed": -0.5, "wrong_backward": x.tanh()}
        slopes.update(wrong_in_place=x.tanh(), opaque=1)
        return gradient * slopes.get(ctx.way, x.tanh() + x * (1 - x.tanh() ** 2)), None


class Net(nn.Module):
    def __init__(self, flags):
        super().__init__()
        self.flags, self.embed, self.head = (
            flags,
            nn.Embedding(WORDS, WIDTH),
            nn.Linear(WIDTH, WORDS),
        )
        rate = 0.2 * ("dropout" in flags)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(rate))
            for _ in range(2)
        )
        self.embed.requires_grad_("frozen_prefix" not in flags)

    def forward(self, ids):
        flags, x = self.flags, self.embed(ids)
        ways = {"straight_through", "reversed", "wrong_backward", "in_place", "wrong_in_place"}
        way = next(iter(flags & {*ways, "opaque"}), "")
        for block in self.blocks:
            if "recompute" in flags:
                how = {"use_reentrant": "reentrant" in flags}
                y = checkpoint(block, x, preserve_rng_state="fresh_mask" not in flags, **how)
            else:
                y = block(x)
            x = x + Gate.apply(y, way)
        if "tensor_hook" in flags:
            x.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
        if "filled" in flags:
            buffer = torch.zeros(x.shape)
            for place in range(LENGTH):
                buffer[:, place] = x[:, place] * (place + 1)
            x = buffer
        return self.head(x)


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                weight.sub_(group["lr"] * average.lerp(weight.grad, 0.1).sign())
                average.lerp_(weight.grad, 0.01)


def loss_of(logits, labels, flags, tokens):
    logits, labels = logits.flatten(0, 1).float(), labels.flatten()
    each = F.cross_entropy(logits, labels, reduction="none")
    forms = {
        "squares": lambda: F.mse_loss(logits, F.one_hot(labels, WORDS).float()),
        "half_squares": lambda: 0.5 * logits.square().mean(),
        "mean_by_hand": lambda: logits.square().sum() / logits.numel(),
        "hidden": lambda: Gate.apply(each, "").sum(),
        "summed": each.sum,
        "summed_squares": lambda: logits.square().sum(),
        "squares_by_row": lambda: logits.square().sum() / len(logits),
        "squares_by_a_count": lambda: logits.square().sum() / 7,
        "masked_squares": lambda: (logits.square() * (logits > 0)).sum() / (logits > 0).sum(),
        "hidden_beside": lambda: Gate.apply(each.sum(), "opaque") + logits.square().mean(),
        "two_halves_and_more": lambda: forms["two_halves"]() + 0.01 * logits.square().mean(),
        "row_sums": lambda: each.view(-1, LENGTH).sum(1).mean(),
        "by_padded_length": each.mean,
        "by_step_tokens": lambda: each.sum() / tokens,
        "class_weights": lambda: F.cross_entropy(logits, labels, 1 + torch.arange(WORDS) / 9),
        "smoothed": lambda: F.cross_entropy(logits, labels, label_smoothing=0.1),
        "two_terms": lambda: F.cross_entropy(logits, labels) + 0.01 * logits.square().mean(),
        "two_halves": lambda: (
            (F.cross_entropy(logits, labels) + F.cross_entropy(-logits, labels)) / 2
        ),
        "preference": lambda: -F.logsigmoid(0.1 * (each[::2] - each[1::2])).mean(),
    }
    return (
        forms[next(iter(flags & forms.keys()))]()
        if flags & forms.keys()
        else F.cross_entropy(logits, labels)
    )


def build(flags):
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(rank * ("own_seeds" in flags) + 7 * ("other_seed" in flags))
    model = inner = Net(flags).to(torch.bfloat16 if flags & {"bf16", "masters"} else torch.float32)
    if "ddp" in flags:
        wrapper = nn.parallel.DistributedDataParallel(model)
        model = model if "bypass" in flags else wrapper
    if "fsdp2" in flags:
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    weights = [weight for weight in inner.parameters() if weight.requires_grad]
    held = weights[1:] if "one_left_out" in flags else weights
    if flags & {"masters", "optimizer_of_a_copy"}:
        held = [weight.detach().float().clone().requires_grad_() for weight in weights]
    rate = 1e-5 if "tiny_rate" in flags else 0.02 if "other_rate" in flags else 0.01
    kind = next((getattr(torch.optim, f) for f in flags if f[0].isupper()), torch.optim.AdamW)
    if kind is torch.optim.Muon:
        held = [weight for weight in held if weight.ndim == 2]
    extra = {"fused": True} if "fused" in flags else {}
    optimizer = (Lion if "lion" in flags else kind)(held, lr=rate, **extra)
    return model, inner, weights, held, optimizer


def language_model(*words, turns=3, size=2, file=None, resumes=False, steps=30, at_step=None):
    """`at_step` is called before each step with its number and the flags, which it may change."""
    flags = set(words)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model, inner, weights, held, optimizer = build(flags)
    if "reads_state" in flags:
        state_dict.get_optimizer_state_dict(inner, optimizer)  # which takes a hidden step
    for state in optimizer.state.values() if "resets_count" in flags else ():
        state["step"].zero_()
    warms, fall = "warmup" in flags, 1.0 if "steady" in flags else 0.9
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 4 if warms else fall**n)
    scaler = torch.amp.GradScaler(
        "cpu", 2.0 ** (24 if "overflow" in flags else 12), enabled="fp16" in flags
    )
    parts = {"model": inner, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    (ids, labels), first, seen = rows(flags), 0, 0
    if resumes:
        saved = torch.load(file)
        for name in (name for name in parts if f"lose_{name}" not in flags):
            parts[name].load_state_dict(saved[name])
        first, seen = 2, 0 if "lose_rows" in flags else saved["seen"]
        torch.set_rng_state(torch.get_rng_state() if "lose_random" in flags else saved["random"])
    inner.train("left_in_eval" not in flags)
    narrow = torch.float16 if "fp16" in flags else torch.bfloat16
    for step in range(first, steps):
        if at_step:
            at_step(step + 1, flags)
            labels = rows(flags)[1]
        now = turns - ("short_window" in flags and step == 1)
        whole = torch.arange(seen, seen + now * size * ranks) % len(ids)
        seen += len(whole) * ("same_batch" not in flags)
        for turn, own in enumerate(
            whole.view(now, ranks, size)[:, 0 if "same_rows" in flags else rank]
        ):
            if "cleared_each_turn" in flags:
                optimizer.zero_grad()
            is_apart = "never_synced" in flags or ("no_sync" in flags and turn < now - 1)
            with model.no_sync() if is_apart else contextlib.nullcontext():
                with torch.autocast("cpu", narrow, enabled=bool(flags & {"autocast", "fp16"})):
                    logits = model(ids[own])
                tokens = (labels[whole] != -100).sum() / turns / ranks
                loss = loss_of(logits, labels[own], flags, tokens)
                loss = loss / (turns if "divided_again" in flags else 1)
                loss = loss * (1 / turns if "multiplied_again" in flags else 1)
                loss = loss * (2 if "counts_steps" in flags and step - first > 1 else 1)
                scaler.scale(
                    loss if flags & {"undivided", "divided_later"} else loss / turns
                ).backward()
            if "clipped_each_turn" in flags:
                nn.utils.clip_grad_norm_(weights, 0.05)
        edit(flags, weights, held, optimizer, scaler, turns, ranks)
        with model.no_sync() if "local" in flags else contextlib.nullcontext():
            scaler.step(optimizer)
        scaler.update()
        schedule.step()
        after_step(flags, inner, weights, held, step, rank, ids)
        if "stale" not in flags:
            inner.zero_grad(set_to_none="keeps_zeros" not in flags)
        if file and step == 1:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**state, "seen": seen, "random": torch.get_rng_state()}, file)


def edit(flags, weights, held, optimizer, scaler, turns, ranks):
    if "clipped_too_soon" in flags:
        nn.utils.clip_grad_norm_(weights, 0.05)
    for place, weight in enumerate(weights):
        if "masters" in flags:
            held[place].grad = weight.grad.float()
        if flags & {"by_hand", "summed_by_hand"} and not ("but_one" in flags and place == 3):
            dist.all_reduce(weight.grad)
            weight.grad /= ranks if "by_hand" in flags else 1
        if flags & {"divided_later", "divided_twice"}:
            weight.grad /= turns
        if "stray_factor" in flags:
            weight.grad.mul_(0.1)
        if "noise" in flags or ("noise_on_one" in flags and place == 1):
            weight.grad += 0.01 * torch.randn_like(weight)
        if "pruned" in flags:
            weight.grad.view(-1)[::2] = 0
    if "clip" in flags:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 0.05)
    if "clip_groups" in flags:
        nn.utils.clip_grad_norm_(weights[:3], 0.01)
        nn.utils.clip_grad_value_(weights[3:], 0.002)
    if "clip_by_hand" in flags:
        total = torch.stack([weight.grad.norm() for weight in weights]).norm()
        torch._foreach_mul_([weight.grad for weight in weights], (0.05 / total).clamp(max=1))
    if "clip_in_two_calls" in flags:
        total = nn.utils.get_total_norm([weight.grad for weight in weights])
        nn.utils.clip_grads_with_norm_(weights, 0.05, total)
    if "one_taken_away" in flags:
        weights[1].grad = None
    if "cleared_before_step" in flags:
        optimizer.zero_grad()


@torch.no_grad()
def after_step(flags, model, weights, held, step, rank, ids):
    for place in range("one_master_unused" in flags, len(weights)) if "masters" in flags else ():
        weights[place].copy_(held[place])
    for weight in weights if "averaged" in flags else ():
        dist.all_reduce(weight.div_(2))
    if "drifts" in flags and rank:
        weights[2].mul_(0.999)
    if "left_in_eval" in flags:
        model.eval()
    if "freezes" in flags:
        weights[0].requires_grad_(False)
    if flags & {"evaluates", "evaluates_noisily"}:
        model.train("evaluates_noisily" in flags)
        model(ids[:4]).argmax(-1).sum().item()
        model.train()


def gan(*words):
    flags = set(words)
    torch.manual_seed(0)
    maker = nn.Sequential(
        nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 6)
    )
    critic = nn.Sequential(nn.Linear(6, 12), nn.LeakyReLU(0.2), nn.Linear(12, 1))
    if "spectral" in flags:
        nn.utils.spectral_norm(critic[0])
    average = copy.deepcopy(maker).requires_grad_(False)
    makers, critics = (torch.optim.Adam(net.parameters(), 0.01) for net in (maker, critic))
    ones, error = torch.ones(8, 1), F.binary_cross_entropy_with_logits
    for step in itertools.count(1):
        real = torch.randn(8, 6)
        if "leaks" not in flags:
            critic.zero_grad()
        error(critic(real), ones).backward()
        with torch.set_grad_enabled("fresh_fakes" not in flags):
            fake = maker(torch.randn(8, 4))
        loss = error(critic(fake.detach()), 0 * ones)
        if "penalty" in flags:
            between = (real + fake.detach()).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            loss = loss + 10 * (slope.norm(dim=1) - 1).square().mean()
        loss.backward()
        critics.step()
        if "leaks" in flags:
            critic.zero_grad()
        for weight in critic.parameters() if "clamped" in flags else ():
            weight.data.clamp_(-0.3, 0.3)
        if "takes_turns" in flags and step % 5:
            continue
        maker.zero_grad()
        fake = maker(torch.randn(8, 4)) if "fresh_fakes" in flags else fake
        error(critic(fake), ones).backward()
        makers.step()
        for mean, weight in zip(average.parameters(), maker.parameters()):
            mean.lerp_(weight.detach(), 0.1)
        for kept, buffer in zip(average.buffers(), maker.buffers()):
            kept.copy_(buffer)


class Recurrent(nn.LSTM):
    def __init__(self, bias):
        super().__init__(5, 1, 2, bias, batch_first=True, bidirectional=True)

    def forward(self, x):
        return super().forward(x.view(8, 4, 5))[0].flatten(0, 1)


def regression(*words):
    """On the whole data set at each step."""
    flags = set(words)
    torch.manual_seed(0)
    x, y = torch.randn(32, 5), torch.randn(32, 2)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
    if "lstm" in flags:
        model = Recurrent(bias="unbiased" not in flags)
    teacher = nn.Linear(5, 2).eval()
    weights = list(model.parameters())
    if "bare" in flags:
        weights = [torch.randn(5, 2, requires_grad=True)]
        model = lambda x: x @ weights[0]  # noqa: E731
    if "no_optimizer" in flags:
        return by_hand(flags, model, x, y)
    optimizer = torch.optim.SGD(weights, 0.1, momentum=0.9)
    if "lbfgs" in flags:
        optimizer = torch.optim.LBFGS(weights, max_iter=4)

    def closure():
        optimizer.zero_grad()
        given = x
        if "adversarial" in flags:
            probe = x.clone().requires_grad_()
            F.l1_loss(model(probe), y).backward()
            given = x + 0.1 * probe.grad.sign()
            optimizer.zero_grad()
        loss = F.mse_loss(model(given), teacher(x) if "teacher" in flags else y)
        if "functional" in flags:
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
                weight.grad = gradient
        else:
            loss.backward()
        return loss

    for _ in range(30):
        if flags & {"closure", "lbfgs"}:
            optimizer.step(closure)
            continue
        closure()
        if "sharpness" in flags:
            moves = [0.05 * weight.grad for weight in weights]
            torch._foreach_add_([weight.data for weight in weights], moves)
            closure()
            torch._foreach_sub_([weight.data for weight in weights], moves)
        optimizer.step()


def by_hand(flags, model, x, y):
    for _ in range(30):
        if "stale" not in flags:
            model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.data.add_(weight.grad.sign() if "signs" in flags else weight.grad, alpha=-0.1)
