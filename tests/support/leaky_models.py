"""Small language models of many kinds, each with a switch that lets it see what it must not."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, ROWS, LENGTH = 50, 24, 4, 16


class Attention(nn.Module):
    def __init__(self, ahead=0, heeds=True):
        super().__init__()
        self.ahead, self.heeds = ahead, heeds
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, allowed):
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(self.ahead)
        mask = mask & allowed if self.heeds else mask
        mask = mask | torch.eye(x.shape[1], dtype=torch.bool)
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), mask))


class Convolution(nn.Module):
    def __init__(self, ahead=0):
        super().__init__()
        self.ahead, self.conv = ahead, nn.Conv1d(WIDTH, WIDTH, 3)

    def forward(self, x, allowed):
        return self.conv(F.pad(x.transpose(1, 2), (2 - self.ahead, self.ahead))).transpose(1, 2)


class Recurrence(nn.Module):
    def __init__(self, both=False, batch_first=True):
        super().__init__()
        self.gru = nn.GRU(WIDTH, WIDTH // (1 + both), bidirectional=both, batch_first=batch_first)

    def forward(self, x, allowed):
        return self.gru(x)[0]


class ChunkedScan(nn.Module):
    """Each chunk gets the state of those before it, or by mistake its own too."""

    def __init__(self, own_too=False):
        super().__init__()
        self.own_too = own_too

    def forward(self, x, allowed):
        chunks = x.unflatten(1, (-1, 4))
        totals = chunks.sum(2, keepdim=True)
        return (chunks.cumsum(2) + totals.cumsum(1) - totals * (not self.own_too)).flatten(1, 2)


class Fourier(nn.Module):
    """A causal convolution, in which every later token changes the rounding."""

    def forward(self, x, allowed):
        kernel = torch.fft.rfft(0.8 ** torch.arange(LENGTH), 2 * LENGTH)[:, None]
        mixed = torch.fft.irfft(torch.fft.rfft(x.float(), 2 * LENGTH, 1) * kernel, dim=1)
        return mixed[:, :LENGTH].to(x.dtype)


class Capacity(nn.Module):
    """An expert that chooses its tokens from the whole batch."""

    def forward(self, x, allowed):
        chosen = x[..., 0].flatten().topk(x[..., 0].numel() // 2).indices
        return x * torch.zeros(x[..., 0].numel()).index_fill(0, chosen, 1).view(*x.shape[:2], 1)


class SharedScale(nn.Module):
    """It rounds to 8 bits, with one scale for the whole batch."""

    def forward(self, x, allowed):
        scale = x.sum(1).abs().amax() / 127
        return (x / scale).round() * scale


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, allowed):
        return self.norm(x.transpose(1, 2)).transpose(1, 2)


class Remembering(nn.Module):
    memory = 0

    def forward(self, x, allowed):
        x, self.memory = x + self.memory, x.detach().mean(1, keepdim=True)
        return x


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        scores = (hidden @ weight.T).log_softmax(-1)
        chances = (scores.exp() - F.one_hot(targets, len(weight))) / len(targets)
        ctx.save_for_backward(chances @ weight, chances.T @ hidden)
        return -scores.gather(1, targets[:, None]).mean()

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient * own for own in ctx.saved_tensors), None


class Model(nn.Module):
    """A healthy layer, the one on trial, and a head. Without labels it gives the logits."""

    def __init__(self, layer, ahead=0, fused=False):
        super().__init__()
        self.tokens, self.dropout = nn.Embedding(VOCABULARY, WIDTH), nn.Dropout(0.1)
        self.first, self.second, self.fused = Attention(ahead), layer, fused
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids, labels=None, attention_mask=None, position_ids=None):
        allowed = torch.tensor(True) if attention_mask is None else attention_mask[:, None] != 0
        if position_ids is not None:
            documents = (position_ids == 0).cumsum(1)
            allowed = allowed & (documents[:, None] == documents[..., None])
        x = self.dropout(self.tokens(ids))
        x = x + self.first(x, allowed)
        x = x + self.second(x, allowed)
        if labels is None:
            return self.head(x)
        if self.fused:
            return FusedLoss.apply(x.flatten(0, 1), self.head.weight, labels.flatten())
        return F.cross_entropy(self.head(x).transpose(1, 2), labels)


class Translator(nn.Module):
    """torch's own transformer, with the positions first."""

    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.tokens = is_causal, nn.Embedding(VOCABULARY, WIDTH)
        self.body, self.head = nn.Transformer(WIDTH, 2, 1, 1, 32), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, labels):
        mask = self.body.generate_square_subsequent_mask(LENGTH) if self.is_causal else None
        x = self.body(self.tokens(ids.T), self.tokens(ids.T), tgt_mask=mask)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.T.flatten())


class Classifier(Model):
    def forward(self, ids, labels, attention_mask=None):
        return F.cross_entropy(super().forward(ids, None, attention_mask).mean(1), labels[:, 0])


def batch(kind="next", rows=ROWS):
    text = torch.randint(1, VOCABULARY, (rows, LENGTH + 1))
    inputs = {"ids": text[:, :-1], "labels": text[:, 1:]}
    if kind == "unshifted":
        inputs["labels"] = inputs["ids"]
    if kind in ("masked", "masked_and_padded"):
        hidden = torch.rand(rows, LENGTH) < 0.3
        ids = inputs["ids"]
        inputs = {"ids": ids.masked_fill(hidden, 1), "labels": ids.masked_fill(~hidden, -100)}
    if kind in ("padded", "masked_and_padded"):
        mask = torch.arange(LENGTH) >= torch.arange(rows)[:, None] * 2
        labels = inputs["labels"].masked_fill(~mask, -100)
        inputs.update(ids=inputs["ids"] * mask, labels=labels, attention_mask=mask.long())
    if kind == "packed":
        inputs["position_ids"] = torch.cat([torch.arange(n) for n in (5, 4, 7)]).repeat(rows, 1)
    return inputs
