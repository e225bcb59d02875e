"""The random numbers that a trace holds, read back."""

from __future__ import annotations

import json

from truestep.codec import decode
from truestep.errors import SetupError
from truestep.protocol.chance import DRAWS, DRAWS_FORMAT, DrawLog
from truestep.protocol.tensorfile import TensorFile
from truestep.trace import Trace


def draws_in(trace: Trace) -> tuple[DrawLog, TensorFile]:
    file = trace.folder / f"{DRAWS}.json"
    data = json.loads(file.read_text(encoding="utf-8"))
    if data["format"] != DRAWS_FORMAT:
        raise SetupError(f"{file} has draws format {data['format']}; upgrade truestep")
    return decode(DrawLog, data), TensorFile.open(file.with_suffix(".safetensors"))
