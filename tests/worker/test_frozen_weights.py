"""Large frozen weights are stored once to a trace, and are judged all the same."""

import json
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from driving import TESTBED, run_suites
from in_process import Bench
from torch import nn

from truestep import RunSpec
from truestep.cli import main
from truestep.protocol.tensorfile import TensorFile, write_tensors
from truestep.worker.snapshots import SnapshotWriter

ADAPTED = """
import torch
from torch import nn

def adapted():
    model = nn.Sequential(nn.Linear(8, 300), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2))
    model[1].requires_grad_(False)
    return model, [torch.randn(16, 8)], lambda model, rows: model(rows).square().mean()
"""


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    model[0].requires_grad_(False)
    return model


def one_bit(weight):
    weight.view(torch.int32)[-1, -1] ^= 1
    return weight


@pytest.mark.parametrize(
    "change", [one_bit, torch.Tensor.bfloat16, torch.flatten, lambda w: w.view(torch.int32)]
)
def test_a_frozen_weight_is_stored_again_only_when_it_has_changed(tmp_path, model, change):
    first = model.state_dict()
    changed = {**first, "0.weight": change(first["0.weight"].clone())}
    states, writer = [first, first, changed, changed, first], SnapshotWriter(model)
    files = [tmp_path / f"{number}.safetensors" for number in range(len(states))]
    for file, state in zip(files, states):
        writer.write(file, {"weights": state})
    held = [safetensors.torch.load_file(file) for file in files]
    assert ["weights/0.weight" in each for each in held] == [True, False, True, False, True]
    assert all({"weights/0.bias", "weights/1.weight"} <= set(each) for each in held)
    for file, state in zip(files, states):
        read = dict(TensorFile.open(file).section("weights"))
        torch.testing.assert_close(read, dict(state), rtol=0, atol=0)


def test_a_save_and_a_build_that_change_nothing_add_no_large_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.worker.snapshots._WORTH_SHARING", 1)
    bench = Bench(tmp_path)
    trace = bench.train(RunSpec("gpt", optimizer="adamw"), steps=2, save=(1,))
    held = {f.stem: safetensors.torch.load_file(f) for f in trace.folder.glob("*.rank0.*")}
    assert {name for name in held if not held[name]} == {"built.rank0", "saved0.rank0"}
    assert bench.compare("gradients", trace).findings == []
    for fault, is_stored in (None, False), ("weights_narrowed", True):
        trace = bench.train(RunSpec("gpt"), fault, steps=1)
        stages = {finding.stage for finding in bench.compare("gradients", trace).findings}
        assert ("start" in stages) == is_stored


def test_a_tensor_file_cannot_name_one_in_another_folder(tmp_path):
    (tmp_path / "trace").mkdir()
    write_tensors(tmp_path / "outside.safetensors", {"a": torch.ones(1)})
    write_tensors(file := tmp_path / "trace/step.safetensors", {}, {"a": "../outside.safetensors"})
    with pytest.raises(ValueError, match="Invalid name"):
        TensorFile.open(file)


@pytest.mark.slow
def test_a_fault_beside_frozen_weights_is_caught_and_its_bundle_travels(tmp_path, capsys):
    (tmp_path / "nets.py").write_text(ADAPTED)
    workload = f"--workload={tmp_path}/nets.py:adapted"
    targets = "--target=cpu:eager", "--target=cpu:ddp", "--target=faulty:one_percent"
    run = run_suites(tmp_path, *TESTBED, *targets, workload, "-k", "test_gradients and fp32-sgd")
    outcomes = {(case["config"], case["outcome"]) for case in run.cases}
    assert outcomes == {("eager", "passed"), ("ddp", "passed"), ("one_percent", "failed")}
    failed = next(case for case in run.cases if case["outcome"] == "failed")
    bundle = shutil.copy(tmp_path / failed["bundle"], tmp_path / "sent.zip")
    with zipfile.ZipFile(bundle) as archive:
        trace = next(name for name in archive.namelist() if name.endswith("trace.json"))
        assert json.loads(archive.read(trace))["format"] == 2
        folder = trace.removesuffix("trace.json")
        sizes = {m.filename: m.file_size for m in archive.infolist()}
    large = [name for name, size in sizes.items() if name.startswith(folder) and size > 300 * 1200]
    assert large == [f"{folder}given.safetensors"]
    assert main(["judge", str(bundle), workload]) == 1
    assert "×1.01" in capsys.readouterr().out
