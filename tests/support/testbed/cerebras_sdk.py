"""Helpers that run in the SDK's interpreter: `python cerebras_sdk.py FUNCTION [ARGUMENT...]`."""

import contextlib
import dataclasses
import io
import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def cluster():
    """A stand-in on loopback that refuses every call by name, until its input is closed."""
    import grpc

    class Refuser(grpc.GenericRpcHandler):
        def service(self, call):
            print(call.method, flush=True)
            return grpc.unary_unary_rpc_method_handler(
                lambda _, context: context.abort(grpc.StatusCode.PERMISSION_DENIED, "no quota")
            )

    server = grpc.server(ThreadPoolExecutor(1), [Refuser()])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()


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


def scripts(*files):
    """The last line that each prints. One process saves an import of the SDK for each."""
    from cerebras.pytorch.backend import BackendMeta

    lines = {}
    for file in files:
        BackendMeta.instance.clear()
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(file)
        lines[Path(file).name] = output.getvalue().splitlines()[-1]
    return lines


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
