"""The images or sound that a model may take. No config says how they are laid out."""

from __future__ import annotations

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from truestep.workloads.pretrained.tasks import SPEECH, setting

_BINS = (
    *("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim"),
    *("feature_size", "input_feat_size"),
)
_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask")
_FRAMES, _SAMPLES = (200, 96), 6400
_TOKENS = {"audio": ("audio_token_id", "audio_token_index"), "image": ("image_token_id",)}


@dataclass(frozen=True)
class Media:
    argument: str
    shape: Sequence[int]
    """Of one row."""
    mask: str | None = None
    """The argument that says how much of a sound is padding."""
    steps: int = 0
    """The length of that mask."""
    token: int | None = None
    tokens: int = 0
    """A language model reads it in place of so many of `token`."""

    @property
    def kind(self) -> str:
        return "image" if self.argument == "pixel_values" else "audio"

    def rows(self, count: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = {self.argument: torch.randn((count, *self.shape), generator=generator)}
        if self.mask:
            # Every row has the same number of tokens to fill.
            least = self.steps if self.token is not None else self.steps * 2 // 3
            lengths = torch.randint(least, self.steps + 1, (count, 1), generator=generator)
            rows[self.mask] = (torch.arange(self.steps) < lengths).long()
        return rows

    def counted(self, model: Any) -> Media:
        """With the number of tokens that the model makes of one row."""
        if self.token is None or self.tokens:
            return self
        name = f"get_{self.kind}_features"
        encode = getattr(model.base_model, name, None) or getattr(model, name)
        rows = self.rows(1, torch.Generator())
        if "input_ids" in inspect.signature(encode).parameters:
            rows["input_ids"] = torch.full((1, self.steps), self.token)
        found = encode(**rows)
        found = getattr(found, "pooler_output", found)
        pieces = found if isinstance(found, (list, tuple)) else [found]
        return dataclasses.replace(self, tokens=sum(p.numel() // p.shape[-1] for p in pieces))


def arguments_of(model_class: Any) -> set[str]:
    return set(inspect.signature(model_class.forward).parameters)


def candidates(config: Any, model_class: Any, task: str, side: int) -> Iterator[Media]:
    """Each way in which the class might take them. `side` is for an image of any size."""
    takes = arguments_of(model_class)
    if task == "IMAGE_CLASSIFICATION":
        if takes & {"pixel_values", "inputs"}:
            yield _image(config, side)
    elif task in SPEECH and "input_ids" not in takes:
        yield from _sounds(config, takes, "attention_mask")
        yield from _sounds(config, takes, None)
    else:
        if (token := setting(config, *_TOKENS["audio"])) is not None:
            for mask in (*(name for name in _MASKS if name in takes), None):
                for sound in _sounds(config, takes, mask):
                    # Not every model can be asked how many tokens it makes.
                    for tokens in (0, sound.steps // 4):
                        yield dataclasses.replace(sound, token=token, tokens=tokens)
        if "pixel_values" in takes and (token := setting(config, *_TOKENS["image"])) is not None:
            image = _image(config, side)
            for shape in (image.shape, (1, *image.shape)):  # some take several to a row
                yield dataclasses.replace(image, shape=shape, token=token)


def _image(config: Any, side: int) -> Media:
    sides = setting(config, "image_size") or side
    sides = sides if isinstance(sides, (list, tuple)) else (sides, sides)
    return Media("pixel_values", (setting(config, "num_channels") or 3, *sides))


def _sounds(config: Any, takes: set[str], mask: str | None) -> Iterator[Media]:
    if "input_values" in takes:
        for shape in ((_SAMPLES,), (1, _SAMPLES)):
            yield Media("input_values", shape, mask, _SAMPLES)
    if "input_features" in takes and (bins := setting(config, *_BINS)):
        # An encoder with a table of positions wants exactly two frames to each.
        fixed = 2 * (setting(config, "max_source_positions") or 0)
        for frames in dict.fromkeys((fixed if 0 < fixed <= 3000 else _FRAMES[0], *_FRAMES)):
            for layout in ((bins, frames), (frames, bins), (frames, 2 * bins), (frames, 4 * bins)):
                yield Media("input_features", layout, mask, frames)
