"""Holds DeepSpeed's view against plain autograd, for many configs in one job of two ranks."""

import copy
import json
import sys

import deepspeed
import torch
from watched_engine import engine_for, loss_of

from truestep import Unsupported
from truestep_deepspeed.watched import DeepSpeedView

deepspeed.init_distributed("gloo")
skips, found = [], {}
view = DeepSpeedView(skips.append)
view.attach()


def gathered(shares, read, weights):
    """Each weight's elements from whichever rank has them; NaN where none does."""
    whole = {id(w): torch.full((getattr(w, "ds_numel", w.numel()),), torch.nan) for w in weights}
    for share in shares:
        values = read(share).reshape(-1)[share.offset : share.offset + share.count]
        whole[id(share.weight)][share.start : share.start + share.count] = values
    both = [torch.cat(list(whole.values())) for _ in range(2)]
    torch.distributed.all_gather(both, both[0].clone())
    return torch.where(both[0].isnan(), both[1], both[0])


class Plain(torch.nn.Sequential):
    def get_data_types(self):
        return [torch.float32]


def tried(config):
    engine, steps, given, masters = engine_for(copy.deepcopy(config)), [], {}, {}
    weights = list(engine.module.parameters())

    def look(optimizer, args, kwargs):
        steps.append(step := view.step(optimizer, kwargs))
        for share in step.shares:
            given[id(share.holder)] = share.holder.grad.float() * step.factor
            masters[id(share.holder)] = share.holder.detach().float().clone()

    engine.basic_optimizer.register_step_pre_hook(look)
    held = [view.held(w) for w in weights]
    start = torch.nn.utils.parameters_to_vector(weights).detach().float()
    if held[0]:
        start = gathered(held, lambda share: share.holder, weights)
    linear = torch.nn.Linear
    plain = Plain(linear(6, 15), torch.nn.Tanh(), linear(15, 1), linear(1, 3))
    torch.nn.utils.vector_to_parameters(start.clone(), plain.parameters())
    skips.clear()
    while not steps:
        plain.zero_grad()
        for number in range(2):
            (loss_of(plain, number) / 4).backward()
            engine.backward(loss_of(engine, number))
            engine.step()
    right = torch.cat([weight.grad.flatten() for weight in plain.parameters()])
    torch.distributed.all_reduce(right)
    unclipped = right.clone()
    right *= min(1, (steps[0].clip or torch.inf) / right.norm())
    decay = torch.cat([torch.full([w.numel()], 1e-3 * (w.ndim > 1)) for w in plain.parameters()])
    shares = [share for step in steps for share in step.shares]
    gradient = gathered(shares, lambda share: given[id(share.holder)], weights)
    master = gathered(shares, lambda share: masters[id(share.holder)], weights)
    return {
        "gradient": float((gradient - right).norm() / right.norm()),
        "master": float((master - start).abs().max()),
        "if_unscaled_twice": float(
            (gradient * steps[0].loss_scale - unclipped).norm() / unclipped.norm()
        ),
        "if_decayed_once": float((master - start * (1 - decay)).abs().max()),
        "shapes": all(torch.Size(s.shape).numel() >= s.start + s.count > 0 for s in shares),
        "skips": len(skips),
        **{name: getattr(steps[0], name) for name in ("loss_scale", "reduced_in", "rule", "ranks")},
    }


for name, config in json.loads(sys.argv[1]).items():
    try:
        found[name] = tried(config)
    except Unsupported as reason:
        found[name] = {"unsupported": str(reason)}
if not torch.distributed.get_rank():
    with open("viewed.json", "w") as file:
        json.dump(found, file)
