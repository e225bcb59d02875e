"""A stand-in for a cluster, on loopback: `python cerebras_cluster.py`, in the SDK's interpreter.

The SDK's own clients talk to it. It takes one job at a time, reads the batches through the SDK's
input pipeline, and runs the traced graph on the CPU. Each line of input gives it new settings in
JSON, and it answers with the calls that it got since the last.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cerebras.pytorch as cstorch
import grpc
import torch
from cerebras.appliance import _version
from cerebras.appliance.appliance_client import fw_user_deserialize, fw_user_serialize
from cerebras.appliance.data.conversions import rtfx_dtype_from_np_dtype
from cerebras.appliance.pb.framework import appliance_service_pb2 as appliance
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt import cluster_pb2
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt.csctl import api_pb2
from cerebras.appliance.pb.workflow.appliance.cluster_mgmt.csctl.v1 import resources_pb2
from cerebras.appliance.pb.ws import common_pb2
from cerebras.pytorch.distributed.cluster_resolver import ApplianceWorkerClusterResolver
from cerebras.pytorch.utils.data.streamer.data_pipe import SampleSpec
from cerebras.pytorch.utils.data.streamer.pytorch_generator import InputGeneratorPyTorch
from cerebras_graph import Graph

METHODS = {
    f"/{service.full_name}/{method.name}": method
    for module in (appliance, cluster_pb2, api_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Cluster(grpc.GenericRpcHandler):
    """A method of a call's name gives its reply's fields. Other calls get an empty reply."""

    def __init__(self):
        torch.set_num_threads(1)
        self.calls = []
        self.set()
        self.server = grpc.server(ThreadPoolExecutor(16), [self])
        # The SDK pings any host but this one.
        self.address = f"localhost:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def set(self, volumes=(), image="ready", version="", refusal="", hangs=False):
        """`image` is ready, fails, slow or off. It gives the calls so far, and forgets them."""
        self.volumes, self.image, self.version = volumes, image, version
        self.refusal, self.hangs = refusal, hangs
        calls, self.calls = self.calls, []
        return calls

    def service(self, call):
        method = METHODS[call.method]
        reply = method.output_type._concrete_class

        def serve(requests, context):
            if self.refusal:
                self.calls.append(method.name)
                context.abort(grpc.StatusCode.PERMISSION_DENIED, self.refusal)
            for request in requests:
                self.calls.append(method.name)
                try:
                    yield reply(**getattr(self, method.name, lambda _: None)(request) or {})
                except Exception as error:
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, repr(error))

        read = method.input_type._concrete_class.FromString
        return grpc.stream_stream_rpc_method_handler(serve, read, reply.SerializeToString)

    def GetServerConfig(self, request):
        names = ("cluster_server_semantic_version", "job_operator_semantic_version")
        return dict.fromkeys(names, self.version)

    def Get(self, request):
        volumes = [{"host_path": {"container_path": path}} for path in self.volumes]
        listed = resources_pb2.VolumeList(items=volumes if request.type == "volumes" else [])
        return {"raw": listed.SerializeToString()}

    def InitImageBuildJob(self, request):
        return {"job_id": "build", "image_reference": "img", "mount_user_venv": self.image == "off"}

    def GetImageBuildJob(self, request):
        if self.image == "fails":
            return {"status": "JOB_STATUS_FAILED", "build_log_content": "pip\nno index in reach\n"}
        return {"job_id": "build", "image_reference": "img", "image_ready": self.image == "ready"}

    def InitCompileJob(self, request):
        folder = Path(request.client_workdir.partition(":")[2])
        self.graph = Graph((folder / "torch.mlir").read_text())
        self.calls.append({"tiles": not request.debug_args.ini.bools["ws_opt_disable_grad_accum"]})
        return {"job_id": "compile"}

    def UnaryCompile(self, request):
        return {"cluster_details": {"tasks": [{"task_type": "CRD"}]}}

    def InitExecuteJob(self, request):
        sidecar = request.user_sidecar_env
        self.mounts = [
            mount.path for mount in (*request.mount_dirs, sidecar.mount_dir) if mount.path
        ]
        image = request.debug_args.debug_mgr.worker_sidecar.image
        self.calls.append({"image": image, "mounts": self.mounts})
        assert image or sidecar.python_path, "the input workers have no environment"
        for path in map(Path, self.mounts):
            # As on NFS, where root is nobody.
            (volume,) = [Path(v) for v in self.volumes if path.is_relative_to(v)]
            above = [folder for folder in path.parents if folder.is_relative_to(volume)]
            assert all(folder.stat().st_mode & 1 for folder in above), f"cannot mount {path}"
        for path in filter(None, (*request.python_paths, sidecar.python_path)):
            self.require_mounted(path)
        sys.path[:0] = request.python_paths
        self.weights, self.steps = {}, []
        return {"job_id": "execute"}

    def require_mounted(self, path):
        assert any(map(Path(path).is_relative_to, self.mounts)), f"{path} is not mounted"

    def PollIngressV2(self, request):
        return {"is_ready": True, "is_scheduled": True, "service_url": self.address}

    def CancelJobV2(self, request):
        self.calls.append(cluster_pb2.JobStatus.Name(request.job_status))

    def UnaryStart(self, request):
        return {"version_info": {"version": _version.__version__, "githash": _version.__githash__}}

    def UnaryMsgQueue(self, request):
        time.sleep(0.5)

    def UnaryMonitorError(self, request):
        time.sleep(0.5)
        return {"code": common_pb2.WS_RT_MONITOR_CLEAN}

    def UnaryRun(self, request):
        self.run = request

    def UnarySendCheck(self, request):
        return {"tensor_groups": [{"tensor_names": [name]} for name in self.graph.weights]}

    def SendInputBidirStream(self, request):
        _, shape, kind = self.graph.weights[request.tensor_name]
        sent = request.rtfx_proto
        if data := sent.scalar.data or sent.tensor.data:
            flat = torch.frombuffer(
                bytearray(data), dtype=torch.int16 if kind is torch.bool else kind
            )
            whole = flat[0].expand(shape) if sent.scalar.data else flat.view(shape)
            self.weights[request.tensor_name] = whole.to(kind).contiguous()

    def UnaryStartStreaming(self, request):
        if self.hangs:
            while self.hangs:
                time.sleep(0.1)
            return
        given, count = self.run.dataloader, self.run.num_iterations
        function, (arguments, named), state = map(
            fw_user_deserialize, (given.builder, given.builder_inputs, given.initial_state)
        )
        self.require_mounted(arguments[0])
        specs = [
            SampleSpec.TensorSpec(name, torch.empty(0, dtype=kind).numpy().dtype, shape, name)
            for name, (_, shape, kind) in self.graph.inputs.items()
        ]
        ApplianceWorkerClusterResolver.configure(0, 1, 1, 1)
        self.feed = InputGeneratorPyTorch(
            lambda: function(*arguments, **named),
            SampleSpec(specs),
            [[specs[0].shape[0]]],
            range(count + 1),
            state,
        )
        for _, batch in zip(range(count), self.feed):
            inputs = {name: torch.from_numpy(array) for name, array in batch.items()}
            self.steps.append(self.graph.step({**self.weights, **inputs}))
            self.weights = {**self.weights, **self.steps[-1]}

    def UnaryDataCheckpoint(self, request):
        return {
            "state_dict_serialized": [fw_user_serialize(self.feed.state_dict(request.iteration))]
        }

    def GetOutputStream(self, request):
        array = cstorch.to_numpy(self.steps[request.iteration][request.tensor_name].contiguous())
        data = (array.astype("int16") if array.dtype == bool else array).tobytes()
        kind = rtfx_dtype_from_np_dtype(array.dtype)
        return {"rtfx_proto": {"dtype": kind, "tensor": {"shape": array.shape, "data": data}}}


if __name__ == "__main__":
    cluster = Cluster()
    print(cluster.address, flush=True)
    for line in sys.stdin:
        print(json.dumps(cluster.set(**json.loads(line))), flush=True)
    cluster.server.stop(0)
