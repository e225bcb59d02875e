"""Watch a function in forked processes and judge it here, which saves importing torch for each."""

import os
import signal
import time
import traceback

import torch
import torch._dynamo  # which every optimizer imports
import torch.distributed as dist

from truestep.codec import encode
from truestep.engine.checks.script import verdict_on
from truestep.protocol.channel import Channel
from truestep.protocol.watched import FOLDER_VARIABLE, WatchSettings
from truestep.watch.inside.install import install
from truestep.worker.reference import scripts_in

_SECONDS = 120


def record(folder, train, ranks=1, **settings):
    folder.mkdir(parents=True)
    channel = Channel(folder)
    channel.put("settings", encode(WatchSettings(**settings)))
    channel.put("heartbeat", 0)
    running = {os.fork() or run_rank(folder, train, rank, ranks) for rank in range(ranks)}
    began = time.monotonic()
    try:
        while len(list(folder.glob("*/parked"))) < len(running):
            assert time.monotonic() - began < _SECONDS
            channel.put("heartbeat", time.monotonic())
            for child in list(running):
                ended, status = os.waitpid(child, os.WNOHANG)
                running.discard(ended)
                assert not status, (folder / "log").read_text()[-3000:]
            time.sleep(0.01)
    finally:
        for child in running:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    return folder


def run_rank(folder, train, rank, ranks):
    status = 1
    try:
        torch.set_num_threads(1)
        os.environ.update({FOLDER_VARIABLE: str(folder), "RANK": str(rank)})
        _unhook(torch.optim.Optimizer)
        install()
        if ranks > 1:
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
        train()
        status = 0
    except BaseException:
        (folder / "log").write_text(traceback.format_exc())
    finally:
        os._exit(status)


def _unhook(kind):
    """As in a new process, where no optimizer has been built yet."""
    for each in kind.__subclasses__():
        if getattr(vars(each).get("step"), "hooked", False):
            each.step = each.step.__wrapped__
        _unhook(each)


def watch(folder, train, ranks=1, resume=None, same_as=None, other_ranks=None, **settings):
    """The verdict on each link."""
    first = record(
        folder / "first",
        train,
        ranks,
        one_more=bool(resume),
        compared=bool(resume or same_as),
        **settings,
    )
    second = resume or same_as
    if second:
        settings.update(replayed=False, compared=not resume)
        second = record(folder / "second", second, other_ranks or ranks, **settings)
    others = (scripts_in(second) if given else [] for given in (resume, same_as))
    links = verdict_on(scripts_in(first), *others).links
    broken = [link.unjudged for link in links.values() if "fault of truestep" in repr(link)]
    assert not broken, (broken, links)
    return links


def outcome(links):
    """Such as `combine:stale ?loss:mean_of_means`, for a failure and a warning.

    `-backward` was not judged, and `~backward` only in part.
    """
    words = []
    for name, link in links.items():
        words += [f"{name}:{finding.kind}" for finding in link.verdict.findings]
        words += [f"?{name}:{finding.kind}" for finding in link.warnings.findings]
        words += [f"-{name}"] * bool(link.unjudged and link.applies)
        words += [f"~{name}"] * bool(link.gaps and not link.unjudged)
    return " ".join(dict.fromkeys(words))
