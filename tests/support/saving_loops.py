"""Loops that save their weights or keep an average of them, rightly and wrongly."""

import copy
import io
import json
import os
import threading
import weakref

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 16)
        self.body, self.head = nn.Sequential(*layers), nn.Linear(16, 4)

    def forward(self, rows):
        return self.head(self.body(rows))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.scaling = base, 2.0
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, rows):
        return self.base(rows) + self.scaling * self.up(self.down(rows))


class Job:
    def __init__(self, model=None, rate=0.01):
        torch.manual_seed(0)
        self.model = model() if model else Net()
        self.first = copy.deepcopy(self.model.state_dict())
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.Adam(weights, rate)

    def step(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(8, 16)).square().mean().backward()
            self.optimizer.step()
        return self

    def state(self, **changes):
        state = copy.deepcopy(self.model.state_dict())
        return {**state, **{key.replace("_", "."): value for key, value in changes.items()}}

    def evaluate(self):
        with torch.no_grad():
            self.model.eval()(torch.randn(8, 16))
        self.model.train()


def without(state, *words):
    return {key: value for key, value in state.items() if not any(w in key for w in words)}


# Files that are sound.


def checkpoints():
    job = Job().step(2)
    state = job.model.state_dict()
    whole = {"model": state, "optimizer": job.optimizer.state_dict(), "scaler": {}}
    torch.save({**whole, "rng": torch.get_rng_state(), "first": job.first}, "last.pt")
    torch.save(job.model, "module.pt")
    torch.save(job.model.body.state_dict(), "body.pt")
    torch.save(without(state, "head"), "trunk.pt")
    torch.save({key: value.bfloat16() for key, value in state.items()}, "half.pt")
    torch.save({f"_orig_mod.net.{key}": value for key, value in state.items()}, "wrapped.pt")
    torch.save({str(n): value for n, value in enumerate(state.values())}, "renamed.pt")
    torch.save({n: p.grad for n, p in job.model.named_parameters()}, "grads.pt")
    torch.save({"weight": torch.randn(16, 16), "labels": torch.randn(16)}, "features.pt")
    torch.save({}, "scaler.pt")
    torch.save({}, "non_lora_trainables.bin")
    torch.save(state, io.BytesIO())


def shards():
    state = Job().step(2).state()
    save_file(without(state, "head", "3"), "model-00001-of-00002.safetensors")
    save_file(without(state, "0", "1"), "model-00002-of-00002.safetensors")


def two_files():
    state = Job().step(2).state()
    torch.save(without(state, "bias"), "weights.pt")
    torch.save(without(state, "weight", "running"), "rest.pt")


def another_form():
    job = Job().step(2)
    halves = dict(zip(("left", "right"), job.model.head.weight.detach().chunk(2)))
    torch.save({**without(job.state(), "head.weight"), **halves}, "model.pt")


def tied():
    def model():
        own = Net()
        own.body[3].weight = own.body[0].weight
        return own

    state = Job(model).step(2).state()
    save_file(without(state, "3.", "head"), "model-00001-of-00002.safetensors")
    save_file(without(state, "0.", "1.", "3.weight"), "model-00002-of-00002.safetensors")


def evaluated_snapshot():
    job = Job().step()
    job.evaluate()
    kept = copy.deepcopy(job.model)
    job.step()
    torch.save(kept.state_dict(), "model.pt")


def in_a_thread():
    job = Job().step()
    thread = threading.Thread(target=torch.save, args=(job.state(), "model.pt"))
    job.step()
    thread.start()
    thread.join()


def average_in_a_dict():
    job = Job()
    kept = dict(job.first)
    for _ in range(2):
        kept = {key: 0.9 * kept[key] + 0.1 * now for key, now in job.step().state().items()}
    torch.save(kept, "model.pt")


def replaced():
    job = Job().step(2)
    torch.save(job.first, "model.pt")
    torch.save(job.state(), "model.pt")


def each_model():
    job, teacher = Job(), Net()
    job.step(2)
    for number, model in enumerate((job.model, teacher)):
        torch.save(model.state_dict(), f"model_{number}.pt")


def one_of_many_layers():
    job = Job(lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))).step(2)
    torch.save(job.model[19].state_dict(), "layer.pt")


def second_fold():
    jobs = [Job().step(), Job(lambda: Net() and Net())]
    state = jobs[1].step().state()
    jobs[1].evaluate()
    jobs[1].step()
    torch.save(state, "model.pt")


def grown():
    job = Job().step()
    job.model.head = nn.Linear(16, 5)
    job.model.body[3].weight = nn.Parameter(torch.randn(32, 16))
    torch.save(job.state(), "model.pt")


def fused():
    job = Job().step(2)
    own = copy.deepcopy(job.model).eval()
    own.body[0], own.body[1] = nn.utils.fusion.fuse_linear_bn_eval(*own.body[:2]), nn.Identity()
    torch.save(own.state_dict(), "model.pt")
    torch.save({"body.0.weight": job.model.body[0].weight}, "embeddings.pt")


def only_the_optimizer():
    job = Job().step(2)
    torch.save(job.optimizer.state_dict(), "optimizer.pt")
    torch.save(torch.randn(16, 16), "features.pt")


def unchanged_and_let_go():
    """What `guard` counts on: no other bits, no other draws, and no model that is kept alive."""
    job = Job(_adapted).step(2)
    before, draws = job.state(), torch.get_rng_state()
    torch.save(job.model.state_dict(), "model.pt")
    assert torch.equal(draws, torch.get_rng_state())
    assert all(torch.equal(before[key], own) for key, own in job.model.state_dict().items())
    kept = copy.deepcopy(job.model)
    torch.save(kept.state_dict(), "copy.pt")
    references = [weakref.ref(own) for own in (kept, *kept.parameters())]
    del kept
    assert not any(reference() is not None for reference in references)


# Files that are not.


def initial():
    job = Job().step(2)
    torch.save(job.first, "model.pt")


def initial_too():
    job = Job().step(2)
    torch.save(job.state(), "last.pt")
    torch.save(job.first, "export.pt")


def twin():
    job, other = Job(), Net()
    job.step(2)
    torch.save(other.state_dict(), "model.pt")


def built_anew():
    job = Job().step(2)
    torch.save(Net().state_dict(), "model.pt")
    job.step()


def older():
    job = Job().step()
    state = job.state()
    job.step()
    torch.save(state, "model.pt")


def mixed():
    job = Job().step()
    old = job.state()["head.weight"]
    torch.save(job.step().state(head_weight=old), "model.pt")


def _changed(change):
    job = Job().step(2)
    torch.save(change(job, job.state()), "model.pt")


def not_finite():
    _changed(lambda job, state: job.state(head_bias=state["head.bias"] / 0))


def one_redrawn():
    _changed(lambda job, _: job.state(head_weight=torch.randn(4, 16)))


def one_off():
    _changed(lambda job, state: job.state(head_weight=state["head.weight"] * 1.01))


def doubled():
    _changed(lambda _, state: {key: 2 * value for key, value in state.items()})


def swapped():
    _changed(
        lambda job, s: job.state(body_0_weight=s["body.3.weight"], body_3_weight=s["body.0.weight"])
    )


def filtered():
    _changed(lambda _, state: without(state, "3.weight"))


def filtered_export():
    job = Job().step()
    torch.save(job.state(), "last.pt")
    torch.save(without(job.step().state(), "3.weight"), "export.pt")


def no_buffers():
    _changed(lambda job, _: dict(job.model.named_parameters()))


def empty():
    _changed(lambda *_: {})


def placeholders():
    _changed(lambda _, state: {key: torch.empty(0) for key in state})


# Adapters.


def _adapted():
    model = Net().requires_grad_(False).eval()
    model.body[0] = LowRank(model.body[0])
    return model


def _shared():
    model = _adapted()
    model.body[3].weight = model.body[0].base.weight
    return model


def _export(times, model=_adapted):
    job = Job(model).step(2)
    layer = job.model.body[0]
    with torch.no_grad():
        layer.base.weight += times * layer.up.weight @ layer.down.weight
    job.model.body[0] = layer.base
    del layer, job.optimizer
    torch.save(job.model.state_dict(), "model.pt")


def adapter_alone():
    state = Job(_adapted).step(2).state()
    torch.save({key: state[key] for key in state if "up" in key or "down" in key}, "adapter.pt")


def merged():
    _export(2.0)


def merged_without_scale():
    _export(1.0)


def unloaded():
    _export(0.0)


def merged_into_tied():
    _export(2.0, _shared)


def not_merged():
    job = Job(_adapted).step(2)
    with open("config.json", "w") as file:
        json.dump({"architectures": ["Net"]}, file)
    save_file(job.state(), "model.safetensors")


def tied_by_config():
    def model():
        return nn.ModuleDict({"table": nn.Embedding(8, 16), "head": nn.Linear(16, 8)})

    job = Job(model)
    job.model.forward = lambda rows: job.model.head(job.model.table(rows.argmax(0)))
    with open("config.json", "w") as file:
        json.dump({"tie_word_embeddings": True, "vocab_size": 8}, file)
    save_file(job.step(2).state(), "model.safetensors")


# Averages.


def average(decay=lambda _: 0.99, buffers=True, dtype=torch.float32, leave=0, every=1, until=9):
    job = Job()
    kept = copy.deepcopy(job.model).to(dtype).eval()
    for step in range(until + 9):
        job.step()
        with torch.no_grad():
            pairs = list(zip(kept.parameters(), job.model.parameters()))[leave:]
            for own, weight in pairs if step % every == 0 and step < until else ():
                own.mul_(decay(step)).add_(weight.to(dtype), alpha=1 - decay(step))
            for own, buffer in zip(kept.buffers(), job.model.buffers()) if buffers else ():
                own.copy_(buffer)
        if step == 1 and dtype == torch.float32 and not leave:
            torch.save(kept.state_dict(), "model.pt")


def shadows(decay):
    job = Job()
    job.others = [[next(job.model.parameters()).detach().clone()] for _ in range(4)]
    kept = [weight.detach().clone() for weight in job.model.parameters()]
    while job.step():
        for own, weight in zip(kept, job.model.parameters()):
            own.lerp_(weight.detach(), 1 - decay)


def torchs_average():
    job = Job()
    kept = torch.optim.swa_utils.AveragedModel(job.model)
    while job.step():
        kept.update_parameters(job.model)
        torch.save(kept.state_dict(), "model.pt")


def frozen_teacher():
    job = Job()
    teacher = copy.deepcopy(job.model).bfloat16().requires_grad_(False)
    while job.step():
        teacher(torch.randn(8, 16).bfloat16())


def sharded(is_stale):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    job = Job(lambda: fully_shard(Net()))
    job.step(2)
    checkpoint.save({"model": job.first if is_stale else job.state()}, checkpoint_id="out")
    dist.barrier()
    job.step(9)


def inside(folder, train, *args, **kwargs):
    def run():
        os.chdir(folder)
        train(*args, **kwargs)

    return run
