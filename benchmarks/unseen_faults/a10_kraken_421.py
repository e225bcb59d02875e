"""https://github.com/mittagessen/kraken/issues/421

Lines that are transcribed as one space pass the filter for empty lines and are then stripped, so
the CTC loss teaches the model that a written line is blank.

To name it: some rows have empty CTC targets.

The library's filter and loss are rebuilt in plain torch.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

healthy = "healthy" in sys.argv
torch.manual_seed(0)
ALPHABET = "_abcdef"
texts = ["".join(ALPHABET[i] for i in torch.randint(1, 7, (4,))) for _ in range(96)]
lines = [(torch.randn(16, 8), " " if i % 5 == 0 else text) for i, text in enumerate(texts)]
lines = [(image, text.strip()) for image, text in lines if (text.strip() if healthy else text)]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 16, bidirectional=True)
        self.letters = nn.Linear(32, len(ALPHABET))

    def forward(self, images):
        return self.letters(self.lstm(images)[0]).log_softmax(-1)


def collate(batch):
    images, texts = zip(*batch)
    targets = torch.tensor([ALPHABET.index(letter) for letter in "".join(texts)])
    return torch.stack(images, 1), targets, torch.tensor([len(text) for text in texts])


model = Reader()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
empty = 0
for images, targets, lengths in DataLoader(lines, batch_size=8, shuffle=True, collate_fn=collate):
    widths = torch.full_like(lengths, len(images))
    optimizer.zero_grad()
    F.ctc_loss(
        model(images), targets, widths, lengths, reduction="sum", zero_infinity=True
    ).backward()
    optimizer.step()
    empty += int((lengths == 0).sum())
print(f"MEASURE {empty} of {len(lines)} lines were trained towards an empty text")
