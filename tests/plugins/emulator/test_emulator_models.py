"""Whole models train as they do in plain torch."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from truestep_ipu import emulator as poptorch


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return poptorch.identity_loss(self.model(**batch).loss, "none")


def padded_tokens():
    mask = (torch.arange(16) < torch.tensor([[16], [16], [9], [12]])).long()
    tokens = torch.randint(1, 64, (4, 16)) * mask
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def bert(dropout=0.0):
    config = transformers.BertConfig(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=16,
        hidden_act="gelu_new",
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        attn_implementation="eager",
    )
    batch = {**padded_tokens(), "next_sentence_label": torch.tensor([0, 1, 1, 0])}
    return WithLoss(transformers.BertForPreTraining(config)), batch


def gpt2(dropout=0.0):
    config = transformers.GPT2Config(
        vocab_size=64,
        n_embd=32,
        n_layer=2,
        n_head=2,
        n_positions=16,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        use_cache=False,
        attn_implementation="eager",
    )
    return WithLoss(transformers.GPT2LMHeadModel(config)), padded_tokens()


class Awkward(nn.Module):
    """Frozen, unused, reused and pruned weights, and running statistics."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)
        self.norm.num_batches_tracked = torch.zeros(())  # an integer would be a constant
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused, self.reused, self.pruned = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.head = nn.Parameter(torch.randn(4, 3))
        with torch.no_grad():
            prune.l1_unstructured(self.pruned, "weight", 0.5)

    def forward(self, x, y):
        x = self.norm(self.convolution(x)).relu_()
        x = x + self.attention(x, x, x)[0]
        x = self.pruned(self.reused(self.frozen(self.reused(x).tanh())))
        return nn.functional.cross_entropy(x.mean(1) @ self.head, y)


def awkward():
    return Awkward(), {"x": torch.randn(4, 4, 4), "y": torch.tensor([0, 1, 2, 0])}


def train(model, options):
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    return poptorch.trainingModel(model, options.outputMode(poptorch.OutputMode.All), optimizer)


@pytest.mark.parametrize("build", [bert, gpt2, awkward])
def test_training_matches_torch(build):
    torch.manual_seed(0)
    model, batch = build()
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    trainer = train(model, options)
    for _ in range(3):
        halves = [{name: rows[i : i + 2] for name, rows in batch.items()} for i in (0, 2)]
        losses = torch.stack([reference(**half) for half in halves])
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        torch.testing.assert_close(trainer(**batch), losses.detach(), rtol=0, atol=2e-6)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("build", [bert, gpt2, awkward])
def test_float16_stays_near_float32(build):
    torch.manual_seed(0)
    model, batch = build()
    half = copy.deepcopy(model).half()
    half_batch = {k: v.half() if v.is_floating_point() else v for k, v in batch.items()}
    exact, rounded = train(model, poptorch.Options()), train(half, poptorch.Options())
    for _ in range(3):
        assert rounded(**half_batch).item() == pytest.approx(exact(**batch).item(), rel=5e-3)
    for wide, narrow in zip(model.state_dict().values(), half.state_dict().values()):
        torch.testing.assert_close(narrow.float(), wide.float(), rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_recomputed_bert_pipeline_with_dropout_equals_one_ipu(dtype):
    torch.manual_seed(0)
    plain, batch = bert(dropout=0.2)
    batch = {name: torch.cat([rows] * 3) for name, rows in batch.items()}
    piped = copy.deepcopy(plain.to(dtype))
    poptorch.BeginBlock(piped.model.bert.encoder.layer[1], "layer", 1)
    poptorch.BeginBlock(piped.model.bert.pooler, "heads", 0)
    options = poptorch.Options().randomSeed(1)
    options.Training.gradientAccumulation(6)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    trainers = [train(model, options.clone()) for model in (plain, piped)]
    losses = [trainer(**batch) for trainer in trainers]
    assert torch.equal(*losses)
    assert losses[0][0] != losses[0][2]
    torch.testing.assert_close(piped.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_training_imports_neither_dynamo_nor_the_harness():
    script = """
import sys, torch
from truestep_ipu import emulator as poptorch
class Net(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x), "sum")
net = Net(2, 2)
optimizer = poptorch.optim.AdamW(net.parameters())
poptorch.trainingModel(net, optimizer=optimizer)(torch.ones(1, 2))
optimizer.load_state_dict(optimizer.state_dict())
print([name for name in ("torch._dynamo", "truestep") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
