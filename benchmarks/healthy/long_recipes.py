"""Healthy recipes on tiny models, which evaluate and save as they go.

python long_recipes.py RECIPE STEPS
"""

import copy
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS = 32


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS, bias=False)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
        self.head.weight = nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.embed(ids), mask, is_causal=True))


def texts(rows: int) -> torch.Tensor:
    """They count on in steps of one or two, and have one of several lengths."""
    length = 8 + 2 * int(torch.randint(4, ()))
    return (torch.randint(1, 3, (rows, length)).cumsum(1) + torch.randint(WORDS, (rows, 1))) % WORDS


def gpt(steps: int) -> None:
    """bf16 autocast, accumulation, clipping, a cosine schedule, and a batch dropped at a spike."""
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(1, steps + 1):
        for ids in texts(8).chunk(2):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(ids[:, :-1])
            (F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten()) / 2).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 2.5 and step % 97:
            optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 250 == 0:
            model.eval()
            with torch.no_grad():
                print(sum(model(texts(8)).logsumexp(-1).mean().item() for _ in range(20)))
            model.train()
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt"
            )


def images(rows: int) -> TensorDataset:
    pixels = torch.randn(rows, 1, 6, 6)
    return TensorDataset(pixels, pixels.flatten(1)[:, :4].argmax(1))


def vision(steps: int, is_shared: bool = False) -> None:
    """Epochs with a short last batch, BatchNorm, an average, a plateau, and the best model kept."""
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)
    model = trained = nn.Sequential(*layers, nn.Linear(64, 4))
    data, held_out = images(1003), DataLoader(images(200), 16)
    sampler = DistributedSampler(data) if is_shared else None
    loader = DataLoader(data, 8, shuffle=not is_shared, sampler=sampler)
    trained = nn.parallel.DistributedDataParallel(model) if is_shared else model
    mean = torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=mean, use_buffers=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, -(-steps // len(loader)))
    best, least = None, float("inf")
    for epoch in range(schedule.T_max):
        if sampler:
            sampler.set_epoch(epoch)
        model.train()
        for pixels, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(trained(pixels), labels, label_smoothing=0.1).backward()
            optimizer.step()
            average.update_parameters(model)
        schedule.step()
        if is_shared and dist.get_rank():
            continue
        model.eval()
        with torch.inference_mode():
            error = sum(F.cross_entropy(model(x), y).item() for x, y in held_out)
        if error < least:
            best, least = copy.deepcopy(model.state_dict()), error
        torch.save({"model": model.state_dict(), "average": average.state_dict()}, "last.pt")
    if best:
        torch.save(best, "final.pt")


def ranks(steps: int) -> None:
    """The same under DDP, where only the first rank evaluates and saves."""
    dist.init_process_group("gloo")
    vision(steps, is_shared=True)
    dist.destroy_process_group()


def gan(steps: int) -> None:
    """Two optimizers, spectral norm, a penalty in every 16th round, and an average by hand."""
    maker = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.SiLU(), nn.Linear(16, 2))
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(2, 16)), nn.LeakyReLU(0.2))
    critic.append(nn.Linear(16, 1))
    average = copy.deepcopy(maker).eval().requires_grad_(False)
    makers, critics = (
        torch.optim.Adam(own.parameters(), 1e-3, (0.0, 0.99)) for own in (maker, critic)
    )
    for turn in range(1, steps // 2 + 1):
        real = (torch.randn(16, 2) * 0.3 + 1).requires_grad_(turn % 16 == 0)
        critic.requires_grad_(True).zero_grad()
        with torch.no_grad():
            fake = maker(torch.randn(16, 4))
        scores = critic(real)
        loss = F.softplus(-scores).mean() + F.softplus(critic(fake)).mean()
        if real.requires_grad:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            loss = loss + 8 * slope.square().sum(1).mean()
        loss.backward()
        critics.step()
        critic.requires_grad_(False)
        makers.zero_grad()
        F.softplus(-critic(maker(torch.randn(16, 4)))).mean().backward()
        makers.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), maker.parameters(), strict=True):
                mean.lerp_(weight, 1 - min(0.999, (1 + turn) / (10 + turn)))
            if turn % 200 == 0:
                print(average(torch.randn(64, 4)).mean(0))
                torch.save({"maker": maker.state_dict(), "ema": average.state_dict()}, "gan.pt")


def lora(steps: int) -> None:
    """transformers' Trainer with adapters, padded rows and checkpoints, and a merged export."""
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=2))
    rows = [{"input_ids": [*texts(1)[0].clamp(min=3).tolist(), 2]} for _ in range(1501)]

    def padded(batch: list) -> dict:
        lists = [torch.tensor(row["input_ids"]) for row in batch]
        ids = nn.utils.rnn.pad_sequence(lists, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    every = {"eval_strategy": "steps", "eval_steps": 500, "save_steps": 500, "save_total_limit": 2}
    settings = {"max_steps": steps, "warmup_steps": 20, "learning_rate": 3e-3, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        "out", disable_tqdm=True, load_best_model_at_end=True, **every, **settings
    )
    transformers.Trainer(model, arguments, padded, rows, rows[:64]).train()
    model.merge_and_unload().save_pretrained("merged")


def policy(steps: int) -> None:
    """Rollouts without gradients, groups that often have equal rewards, fp16 and a target copy."""
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", growth_interval=50)
    for step in itertools.islice(itertools.count(1), steps):
        state = torch.randn(1, 4).expand(4, 4)
        with torch.no_grad():
            actions = torch.multinomial((model(state) + reference(state)).div(4).softmax(-1), 1)
        rewards = (actions[:, 0] == state[:, :3].argmax(1)).float()
        with torch.autocast("cpu", torch.float16):
            chosen = model(state).float().log_softmax(-1).gather(1, actions)[:, 0]
        scaler.scale(-((rewards - rewards.mean()) * chosen).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        if step % 400 == 0:
            reference.load_state_dict(model.state_dict())
            torch.save(model.state_dict(), f"policy{step}.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](int(sys.argv[2]))
