"""Helpers that run in the SDK's interpreter: `python cerebras_sdk.py FUNCTION [ARGUMENT...]`."""

import contextlib
import dataclasses
import io
import json
import multiprocessing
import runpy
import sys
from pathlib import Path

# Nothing of a site that has a cluster, or of a cloud, may be picked up.
NO_SITE = {
    "CSCONFIG_PATH": "absent",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": "absent",
    "no_proxy": "localhost,127.0.0.1",
}


def quicken(folder):
    """With `folder` on their path, jobs do not wait twice for 10 s on the SDK's heartbeat."""
    (folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'truestep_cerebras.job' in sys.orig_argv[-1]:\n"
        "    from cerebras.appliance.cluster import client\n"
        "    for default in client.ClusterManagementClient.__init__.__defaults__:\n"
        "        if isinstance(default, client.HeartBeatOptions):\n"
        "            default.cycle_seconds = 0.2\n"
    )


def fields(options):
    from truestep_cerebras import sdk
    from truestep_cerebras.settings import Settings

    config = sdk.cluster_config(Settings.read(json.loads(options)), Path.cwd())
    names = [field.name for field in dataclasses.fields(config)]
    defaults = type(config)()
    return {name: getattr(config, name) != getattr(defaults, name) for name in names}


def streams():
    """What the SDK's own input pipeline gets from 2 workers on each of 2 systems."""
    import numpy
    import torch
    from cerebras.pytorch.distributed.cluster_resolver import ApplianceWorkerClusterResolver
    from cerebras.pytorch.utils.data.streamer.data_pipe import SampleSpec
    from cerebras.pytorch.utils.data.streamer.pytorch_generator import InputGeneratorPyTorch

    from truestep import Batch, RunSpec
    from truestep_cerebras import feed

    rows = [{"rows": torch.arange(5, dtype=torch.int32) + 10 * index} for index in range(7)]
    feed.write_batches(Path.cwd(), [Batch(i, inputs, RunSpec()) for i, inputs in enumerate(rows)])
    seen = []
    for rank in range(4):
        ApplianceWorkerClusterResolver.configure(rank, 4, 2, 2)
        shape = (3 if rank < 2 else 2,)
        spec = SampleSpec([SampleSpec.TensorSpec("input_rows", numpy.dtype("int32"), shape, 0)])
        generator = InputGeneratorPyTorch(
            lambda: feed.input_function(".", 7), spec, [[3], [2]], [4], ({"position": 3}, {})
        )
        batches = [batch[0].tolist() for _, batch in zip(range(2), generator)]
        seen.append([batches, generator.state_dict(4).user_state_dict["position"]])
    return seen


def _last_line(file):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(file)
    return output.getvalue().splitlines()[-1]


def scripts(*files):
    """The last line that each prints. A process has one backend, and a fork saves an import."""
    import cerebras.pytorch  # noqa: F401

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return dict(zip(files, pool.map(_last_line, files, chunksize=1)))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
