"""What a busy worker is doing, in words, for a stack that builds or downloads in silence."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from types import FrameType

from truestep.worker.rank import Rank

# Part of a file's path, the local names that may hold the subject, and the words. The first fits.
_SIGNS = (
    ("/torch/utils/file_baton.py", (), "waiting for another process to build an extension"),
    ("/torch/utils/cpp_extension.py", ("name",), "building the extension"),
    ("/huggingface_hub/file_download.py", ("repo_id",), "downloading"),
    ("/torch/hub.py", (), "downloading"),
    ("/filelock/", (), "waiting for a file lock"),
    ("/torch/_inductor/", (), "compiling"),
    ("/torch/_dynamo/convert_frame.py", (), "compiling"),
    ("<frozen importlib._bootstrap>", ("name",), "importing"),
)


def activity(this: Rank) -> str:
    """The trainer's own words, or else what the main thread's calls show. Empty if neither says."""
    if said := this.activities[-1:]:
        return str(said[0])
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []
    for part, names, words in _SIGNS:
        inside = [frame for frame in frames if _is_call_in(frame, part)]
        if inside:
            subjects = (frame.f_locals.get(name) for frame in inside for name in names)
            return " ".join([words, *[text for text in subjects if isinstance(text, str)][:1]])
    for frame in frames:
        if _is_call_in(frame, "/subprocess.py"):
            command = getattr(frame.f_locals.get("self"), "args", None)
            if isinstance(command, (str, list, tuple)) and command:
                program = command.split(" ")[0] if isinstance(command, str) else str(command[0])
                return f"running {os.path.basename(program)}"
    return ""


def _is_call_in(frame: FrameType, part: str) -> bool:
    """Whether `frame` is a call in a file whose path has `part`. To import it is not to use it."""
    return part in frame.f_code.co_filename and frame.f_code.co_name != "<module>"
