"""Loops whose weights are split over ranks. Each is sound unless a flag plants a fault."""

import contextlib
import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel


def _model():
    torch.manual_seed(0)
    inner = nn.Linear(6, 70), nn.LayerNorm(70), nn.Linear(70, 70), nn.Tanh()
    return nn.Sequential(*inner, nn.Linear(70, 5))


def _batches(flags, replica):
    generator = torch.Generator().manual_seed(0 if "same_rows" in flags else replica)
    for _ in range(20):
        yield torch.randn(8, 6, generator=generator), torch.randint(5, (8,), generator=generator)


def _optimizer(flags, weights):
    rate = 0.02 if "rate_on_one_rank" in flags and dist.get_rank() else 0.01
    if "SGD" in flags:
        return torch.optim.SGD(weights, rate, momentum=0.9)
    return torch.optim.AdamW(weights, rate)


def _mesh(inner):
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", inner))


def _split(flags, model, mesh):
    plan = {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()}
    if "sequence" in flags:
        plan = {
            "0": parallel.ColwiseParallel(output_layouts=Shard(0)),
            "1": parallel.SequenceParallel(sequence_dim=0),
            "2": parallel.ColwiseParallel(input_layouts=Shard(0)),
            "4": parallel.RowwiseParallel(),
        }
    if "loss_parallel" in flags:  # five classes make uneven shards
        plan = {"4": parallel.ColwiseParallel(use_local_output=False)}
    if "unreduced_norm" in flags:
        plan["0"] = parallel.ColwiseParallel(output_layouts=Shard(0))
        plan["2"] = parallel.ColwiseParallel(input_layouts=Shard(0))
    if "uneven" in flags:
        plan = {"4": parallel.ColwiseParallel(output_layouts=Replicate())}
    parallel.parallelize_module(model, mesh["tp"], plan)
    if "fsdp2" in flags:
        fsdp.fully_shard(model, mesh=mesh["dp"])
    return DistributedDataParallel(model, device_mesh=mesh["dp"]) if "ddp" in flags else model


def tensor_parallel(*flags):
    model = _split(flags, _model(), _mesh("tp")) if dist.is_initialized() else _model()
    across = _mesh("tp")["dp"].get_group() if "by_hand" in flags else None
    optimizer = _optimizer(flags, weights := list(model.parameters()))
    replica = dist.get_rank() // (1 if "own_rows" in flags else 2) if dist.is_initialized() else 0
    for x, y in _batches(flags, replica):
        with parallel.loss_parallel() if "loss_parallel" in flags else contextlib.nullcontext():
            for rows, labels in zip(x.chunk(2), y.chunk(2)):
                loss = F.cross_entropy(model(rows), labels)
                (loss if "undivided" in flags else loss / 2).backward()
        if "clip" in flags:
            nn.utils.clip_grad_norm_(weights, 0.1)
        for weight in weights if "by_hand" in flags else ():
            dist.all_reduce(own := getattr(weight.grad, "_local_tensor", weight.grad), group=across)
            own /= 2
        if "spoilt" in flags and dist.get_rank() == 1:
            weights[-2].grad._local_tensor.numpy()[:, 0] *= 1.1
        optimizer.step()
        for weight in weights[:-2] + weights[-1:] if "stale" in flags else weights:
            weight.grad = None


def first_fsdp(*flags):
    narrow = torch.float16 if "fp16" in flags else torch.bfloat16 if "bf16" in flags else None
    strategy = next(filter(str.isupper, set(flags) - {"SGD"}), "FULL_SHARD")
    model = _model()
    model[1].requires_grad_("frozen" not in flags)
    if "detached" in flags:
        model[2].forward = lambda x, own=model[2]: F.linear(x, own.weight.detach(), own.bias)
    if "head_only" in flags:  # the first rank's shard then gets no gradient
        model[3].forward = lambda x: x.tanh().detach()
    model = fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]) if "nested" in flags else None,
        mixed_precision=fsdp.MixedPrecision(narrow, narrow),
        device_id=torch.device("cpu"),
        use_orig_params="originals" in flags,
        device_mesh=_mesh("shard") if strategy == "HYBRID_SHARD" else None,
    )
    optimizer = _optimizer(flags, model.parameters())
    scaler = ShardedGradScaler("cpu", 256.0, enabled="fp16" in flags)
    for x, y in _batches(flags, dist.get_rank()):
        for turn, (rows, labels) in enumerate(zip(x.chunk(2), y.chunk(2))):
            with model.no_sync() if "no_sync" in flags and not turn else contextlib.nullcontext():
                loss = F.cross_entropy(model(rows).float(), labels)
                scaler.scale(loss if "undivided" in flags else loss / 2).backward()
        scaler.unscale_(optimizer)
        if "clip" in flags:
            model.clip_grad_norm_(0.1)
        if "clip_each_shard" in flags:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        if "stale" not in flags:
            optimizer.zero_grad()


def pipeline(*flags):
    mesh, kind = _mesh("pp"), next(flag for flag in flags if flag.startswith("Schedule"))
    is_multiple = kind not in ("ScheduleGPipe", "Schedule1F1B")
    count, stages = 4 if is_multiple else 2, []
    for index in range(mesh["pp"].get_local_rank(), count, 2):
        torch.manual_seed(0)  # so that the stages' weights have the same names and values
        module = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.1 * ("dropout" in flags)), nn.Tanh())
        if "fsdp2" in flags:
            fsdp.fully_shard(module, mesh=mesh["dp"])
        if "ddp" in flags:
            module = DistributedDataParallel(module, process_group=mesh["dp"].get_group())
        place = index, count, torch.device("cpu")
        # DDP does not survive the trial pass with which a stage finds its shapes.
        shapes = [(torch.zeros(2, 6, requires_grad=bool(n)),) for n in (index, 1) if "ddp" in flags]
        group = mesh["pp"].get_group()
        stages.append(pipelining.PipelineStage(module, *place, *shapes, group=group))

    def error(logits, labels):
        return F.cross_entropy(logits, labels) / (4 if "divided" in flags else 1)

    scales = "unscaled" not in flags and not ("one_unscaled" in flags and stages[0].is_first)
    given = stages if is_multiple else stages[0]
    schedule = getattr(pipelining, kind)(given, 4, error, scale_grads=scales)
    if "misdelivered" in flags and stages[0].is_first:
        received = stages[0]._retrieve_recv_grads
        stages[0]._retrieve_recv_grads = lambda chunk: received(0)
    optimizer = _optimizer(flags, itertools.chain(*(own.submod.parameters() for own in stages)))
    for x, y in _batches(flags, mesh["dp"].get_local_rank()):
        schedule.step(*[x] * stages[0].is_first, target=y if stages[-1].is_last else None)
        if "other_rate" in flags and stages[0].is_last:
            optimizer.param_groups[0]["lr"] = 0.02
        if "clip_each_stage" in flags:
            nn.utils.clip_grad_norm_(stages[0].submod.parameters(), 0.01)
        optimizer.step()
        if not ("stale" in flags and stages[0].is_first):
            optimizer.zero_grad()
