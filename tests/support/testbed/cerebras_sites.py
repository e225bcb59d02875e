"""What the plugin makes of several clusters, all in one process of the SDK's interpreter.

It prints one line of JSON. Each site is a folder here, with a small stand-in for site-packages.
"""

import dataclasses
import functools
import json
import os
import shutil
import site
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
from cerebras.appliance import appliance_manager
from cerebras.appliance.utils import pip
from cerebras_cluster import Cluster

from truestep import Context, RunSpec, SetupError, Site, Unsupported
from truestep.workloads.awkward import Awkward
from truestep.workloads.probe import Probe
from truestep_cerebras import environment, sdk
from truestep_cerebras.cluster import outermost
from truestep_cerebras.job import JobFailed
from truestep_cerebras.settings import Settings
from truestep_cerebras.trainer import CerebrasTrainer

CLUSTER, PLUGINS = Cluster(), sdk.CODE


def new_context(name, options=(), packages="home", workload=None, **cluster):
    root = Path(name).resolve()
    for folder in ("volume/me/code", "volume/me/scratch/0", "volume/me/cache", f"{packages}/lib"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / packages / "lib" / "module.py").touch()
    site.getsitepackages = lambda: [str(root / packages / "lib")]
    sdk.CODE, own = root / "volume/me/code", root / "volume/me"
    CLUSTER.set(**{"volumes": [str(root / "volume")], **cluster})
    options = {"mgmt_address": CLUSTER.address, **dict(options)}
    example = Probe().batch(RunSpec(), 0)
    return Context("appliance", options, workload, example, 0, own / "cache", own / "scratch/0")


def settle(context):
    """Twice, as two jobs would."""
    try:
        CerebrasTrainer.backend(Site(context.options))
        first, second = (
            environment.prepared(Settings.read(context.options), context) for _ in "12"
        )
    except SetupError as error:
        return {"error": str(error)}
    assert first == second
    return {**dataclasses.asdict(first), "asked": CLUSTER.calls.count("InitImageBuildJob")}


def closed(name, **options):
    context = new_context(name, options)
    context.cache.parent.chmod(0o700)
    return settle(context)


def two_runs():
    context = new_context("two_runs", image="off")
    with mock.patch("shutil.copytree", wraps=shutil.copytree) as copy:
        settle(context)
        (context.scratch.parent / "cerebras-environment.json").unlink()
        return {**settle(context), "copies": copy.call_count}


def full_disk():
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=-1)):
        return settle(new_context("full_disk", image="off"))


def train(context, spec):
    trainer = CerebrasTrainer(context.workload.build(spec), spec, context)
    try:
        trainer.run([context.workload.batch(spec, 0)], print)
    except (Unsupported, JobFailed) as error:
        return f"{type(error).__name__}: {error}"


def split(**options):
    return train(new_context("split", options, workload=Awkward()), RunSpec("awkward", "bf16"))


def terminated():
    """As when its time runs out. It has no image, and mounts only what it needs."""

    def terminate():
        while "UnaryStartStreaming" not in CLUSTER.calls:
            time.sleep(0.05)
        (job,) = psutil.Process().children()
        job.terminate()

    options = {"mount_all": "false"}
    context = new_context("terminated", options, workload=Probe(), image="off", hangs=True)
    CLUSTER.volumes.append(str(PLUGINS))
    sdk.CODE = PLUGINS
    threading.Thread(target=terminate, daemon=True).start()
    return {"error": train(context, RunSpec("probe", "bf16")), "calls": CLUSTER.set()}


if __name__ == "__main__":
    os.umask(0o022)
    # Each takes a second.
    pip.pip_freeze = functools.cache(pip.pip_freeze)
    pip.pip_config_list = functools.cache(pip.pip_config_list)
    appliance_manager.pip_list = functools.cache(pip.pip_list)
    here = {"mount_dirs": os.getcwd()}
    seen = {
        "image": settle(new_context("image")),
        "failed": settle(new_context("failed", image="fails", packages="volume/venv")),
        "slow": settle(new_context("slow", {"image_wait": "1"}, image="slow")),
        "unasked": settle(new_context("unasked", {"image_wait": "0"})),
        "two runs": two_runs(),
        "full disk": full_disk(),
        "no volume": settle(new_context("no_volume", volumes=[])),
        "mount_dirs": settle(new_context("mount_dirs", here)),
        "python_paths": settle(new_context("python_paths", {"python_paths": os.getcwd()})),
        "unchecked": settle(new_context("unchecked", {**here, "disable_mount_check": "true"})),
        "other release": settle(new_context("other_release", version="2.0.0")),
        "closed": closed("closed", mount_all="false"),
        "closed, mounted whole": closed("whole"),
        "nested": outermost(["/a", "/a/b", "/a/b/c", "/a/c", "/c/d"], ["/a", "/a/b", "/c"]),
        "split": [split(num_csx="2"), split(micro_batch_size="1")],
        "terminated": terminated(),
    }
    print(json.dumps(seen), flush=True)
    CLUSTER.server.stop(0)
