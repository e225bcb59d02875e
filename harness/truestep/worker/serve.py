"""A worker's loop: take a request, call its handler, reply."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import importlib.util
import itertools
import os
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from truestep import optimizers
from truestep.codec import decode, encode
from truestep.errors import SetupError, Unsupported
from truestep.findings import imitated
from truestep.imports import resolve
from truestep.protocol import builds, chance, influence, requests
from truestep.protocol.bell import Bell, ring
from truestep.protocol.channel import Channel
from truestep.protocol.guarded import JudgeLook
from truestep.protocol.messages import Answer, Envelope, WorkerSettings
from truestep.protocol.watched import JudgeScript
from truestep.worker.activity import activity
from truestep.worker.host.machine import release_memory
from truestep.worker.rank import Rank

_ORPHAN_SECONDS = 120
HANDLERS = {
    requests.Ping: "truestep.worker.serve:ping",
    requests.Describe: "truestep.worker.session:describe",
    requests.Inspect: "truestep.worker.host.equipment:inspect",
    requests.Prepare: "truestep.worker.session:prepare",
    requests.CountParameters: "truestep.worker.survey:count_parameters",
    requests.Survey: "truestep.worker.survey:survey",
    requests.Record: "truestep.worker.record:record",
    chance.Draw: "truestep.worker.chance.draws:draw",
    chance.SoakSteps: "truestep.worker.chance.soak_steps:soak_steps",
    chance.SoakCalls: "truestep.worker.chance.soak_calls:soak_calls",
    requests.TryLoad: "truestep.worker.damage:try_load",
    requests.TrySave: "truestep.worker.damage:try_save",
    requests.Convert: "truestep.worker.session:convert",
    requests.Vet: "truestep.worker.vetting:vet",
    requests.RecordOutputs: "truestep.worker.outputs:record_outputs",
    influence.ProbeInfluence: "truestep.worker.influence:probe_influence",
    requests.TimeSteps: "truestep.worker.timing:time_steps",
    requests.ReadMemory: "truestep.worker.timing:read_memory",
    requests.Profile: "truestep.worker.timing:profile",
    requests.CallFunction: "truestep.worker.session:call",
    builds.ChooseCalls: "truestep.worker.builds.choice:choose_calls",
    builds.Build: "truestep.worker.builds.build:build",
    requests.Compare: "truestep.worker.reference:compare",
    requests.Diagnose: "truestep.worker.reference:diagnose",
    requests.Attribute: "truestep.worker.reference:attribute",
    requests.CollectExamples: "truestep.worker.reference:collect_examples",
    requests.SiftCalls: "truestep.worker.reference:sift_calls",
    requests.WriteRepeats: "truestep.worker.reference:write_repeats",
    requests.FindModule: "truestep.worker.reference:find_module",
    JudgeScript: "truestep.worker.reference:judge_script",
    JudgeLook: "truestep.worker.looks:judge_look",
}
"""Each request's handler, by name, so that a worker imports only what it is asked for."""


def ping(this: Rank, request: requests.Ping) -> requests.RankNumber:
    return requests.RankNumber(this.rank)


def serve(folder: Path, rank: int, settings: WorkerSettings) -> None:
    channel = Channel(folder)
    _log_to(channel.log(rank))
    this = Rank(channel, rank, settings.ranks, settings.threads)
    threading.Thread(target=_watch, args=(this,), daemon=True).start()
    # Imports make millions of lasting objects, and collecting among them costs seconds.
    gc.set_threshold(50_000)
    optimizers.add(*settings.optimizers)
    imitated.add(*settings.imitations)
    bell, has_rung = Bell(f"{settings.bell}.{rank}"), False
    for number in itertools.count():
        idle_since = time.monotonic()
        while f"{number}.request" not in (names := channel.names()):
            if "stop" in names:
                os._exit(0)  # tearing torch down takes longer than most cases
            has_rung |= bell.wait(idle_since, has_rung)
        answer = _answer(this, channel.get(f"{number}.request"))
        channel.put(f"{number}.reply.{rank}", encode(answer))
        ring(settings.callers_bell)


def _answer(this: Rank, message: Any) -> Answer:
    try:
        for module in ("torch", "numpy"):
            if importlib.util.find_spec(module) is None:
                raise SetupError(
                    f"{sys.executable} has no {module}; install it there, "
                    "or give another --target-python"
                )
        envelope = decode(Envelope, message)
        kinds: dict[str, Any] = {kind.__name__: kind for kind in HANDLERS}
        request = decode(kinds[envelope.name], envelope.request)
        job = [envelope.job] if envelope.job else []
        return Answer(resolve(HANDLERS[type(request)])(this, *job, request))
    except Unsupported as reason:
        return Answer(unsupported=str(reason))
    except SetupError as problem:
        return Answer(setup_error=str(problem))
    except Exception as error:
        traceback.print_exc()
        return Answer(error=f"{type(error).__name__}: {error}")
    finally:
        release_memory()
        sys.stdout.flush()
        sys.stderr.flush()


def _log_to(path: Path) -> None:
    log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(all_threads=False)
    # A hung worker is ended with SIGTERM, and its log then shows where it stood.
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)


@functools.lru_cache(maxsize=None)
def _log_stack() -> None:
    """Log the main thread's stack once, in place of the dump at SIGTERM.

    srun passes that signal on as SIGKILL.
    """
    faulthandler.unregister(signal.SIGTERM)
    traceback.print_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    sys.stderr.flush()


def _collectives_begun() -> int:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    with contextlib.suppress(AttributeError, RuntimeError):
        return sum(group._get_sequence_number_for_group() for group in c10d._world.pg_map)  # type: ignore[union-attr]
    return 0


def _watch(this: Rank) -> None:
    """Say what this rank does and how far it has come when pytest asks; exit once pytest is gone.

    A killed run must never hold a device. Standard input hangs up at once, but not every
    launcher passes it on; the heartbeat stops wherever the worker is.
    """
    channel, rank = this.channel, this.rank
    stdin = select.poll()
    stdin.register(0, select.POLLHUP)
    if stdin.poll(0):
        stdin.unregister(0)
    beat, silent_seconds = None, 0
    while silent_seconds < _ORPHAN_SECONDS and not stdin.poll(1000):
        try:
            latest = channel.get("heartbeat")
            names = channel.names()
            if f"what_now.{rank}" in names:
                channel.drop(f"what_now.{rank}")
                channel.put(f"doing.{rank}", activity(this))
            if "roll_call" in names:
                _log_stack()
                channel.put(f"collectives.{rank}", _collectives_begun())
        except OSError:
            if not channel.folder.exists():
                break
            latest = beat
        silent_seconds = silent_seconds + 1 if latest == beat else 0
        beat = latest
    os._exit(1)
