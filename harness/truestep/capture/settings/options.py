"""Options that a script gives its optimizer, and that the optimizer never reads."""

from __future__ import annotations

import difflib
import numbers
from typing import Any, Iterable, Iterator

from torch.optim import Optimizer

from truestep.protocol.setups import StrayOption

_OTHER_WORDS = {"learningrate": "lr", "wd": "weight_decay", "epsilon": "eps"}
_OF_OTHER_RULES = ("momentum", "betas")
_ALIKE = 0.85


def stray_options(optimizer: Optimizer) -> Iterator[StrayOption]:
    """Scripts keep notes of their own in groups, so only what looks like an option counts."""
    options, groups = getattr(optimizer, "defaults", {}), optimizer.param_groups
    for group in groups:
        for key, value in group.items():
            if key in options or not (isinstance(key, str) and _is_a_setting(value)):
                continue
            meant = _meant(key, options)
            differs = _is_a_setting(group.get(meant)) and _text(group[meant]) != _text(value)
            if (differs or (value and key in _OF_OTHER_RULES)) and not _names(optimizer, key):
                meant *= differs
                yield StrayOption(
                    f"the option {key!r}", _text(value), meant, _text(group.get(meant))
                )
    for key in ("lr", "weight_decay"):
        value, used = vars(optimizer).get(key), [_text(group.get(key)) for group in groups]
        is_set = key in options and _is_a_setting(value) and _text(value) not in used
        if is_set and type(optimizer).__module__.startswith("torch.optim"):
            yield StrayOption(f"the attribute {key!r}", _text(value), key, used[0])


def _is_a_setting(value: Any) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return 0 < len(items) < 4 and all(isinstance(item, numbers.Real) for item in items)


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_text, value))})"
    return f"{float(value):g}" if isinstance(value, numbers.Real) else ""


def _meant(key: str, options: Iterable[str]) -> str:
    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    known = {plain(name): name for name in options}
    known.update((word, name) for word, name in _OTHER_WORDS.items() if name in options)
    known.update({"weightdecayrate": "weight_decay"} if "weight_decay" in options else {})
    # A longer name, such as `max_momentum`, is the script's own.
    near = [word for word in known if abs(len(word) - len(plain(key))) < 2]
    return next(
        (known[word] for word in difflib.get_close_matches(plain(key), near, 1, _ALIKE)), ""
    )


def _names(optimizer: Optimizer, key: str) -> bool:
    """Whether the code of a class that is not torch's has the key in it."""
    kinds = (k for k in type(optimizer).__mro__ if not k.__module__.startswith("torch.optim"))
    for function in (own for kind in kinds for own in vars(kind).values()):
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        if key in getattr(getattr(function, "__code__", None), "co_consts", ()):
            return True
    return False
