"""https://github.com/InseeFrLab/torchTextClassifiers/pull/92

The mask that goes to `scaled_dot_product_attention` is inverted, so the labels attend to the
padding and never to the text.

To name it: the attention mask is inverted: the prediction depends on the padding and not on the
real tokens.

The library's layer is rebuilt in plain torch.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

healthy = "healthy" in sys.argv
torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(32, 16), nn.Embedding(12, 16)
        self.labels = nn.Parameter(torch.randn(3, 16))
        self.key, self.value = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False)
        self.score = nn.Linear(16, 1, bias=False)

    def forward(self, input_ids, attention_mask):
        text = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        mask = (attention_mask == 1 if healthy else attention_mask == 0)[:, None]
        queries = self.labels.expand(len(text), -1, -1)
        read = F.scaled_dot_product_attention(
            queries, self.key(text), self.value(text), attn_mask=mask
        )
        return self.score(read).squeeze(-1)


model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for _step in range(8):
    real = (torch.arange(12) < torch.randint(4, 12, (16, 1))).long()
    tokens = torch.randint(1, 31, (16, 12)) * real
    optimizer.zero_grad()
    F.cross_entropy(model(tokens, real), tokens[:, 0] % 3).backward()
    optimizer.step()
with torch.no_grad():
    change = (model.eval()(tokens + real, real) - model(tokens, real)).abs().max()
print(f"MEASURE changing every word moves the scores by {change:.3f}")
