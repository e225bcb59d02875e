"""Imports torchax 0.0.13, which looks up named-tensor overloads that torch 2.13 has dropped."""

import importlib
import re
from typing import Any
from unittest import mock

import torch

_look_up = torch._ops.OpOverloadPacket.__getattr__
_UNUSED = torch.ops.aten._foobar.default


def _or_unused(packet: Any, name: str) -> Any:
    is_gone = re.search("(?i)dimname|names", name) and name not in packet.overloads()
    return _UNUSED if is_gone else _look_up(packet, name)


with mock.patch.object(torch._ops.OpOverloadPacket, "__getattr__", _or_unused):
    torchax: Any = importlib.import_module("torchax")
    env = torchax.default_env()
