"""A kept checkpoint may be a stranger's, and none that would run code reaches the stack."""

import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from driving import ROOT, environment, run_suites
from environments import interpreter

from truestep import SetupError
from truestep.protocol.requests import Vet
from truestep.results.storage import kept
from truestep.trace import TraceFile
from truestep.worker.vetting import vet

pytestmark = pytest.mark.filterwarnings("ignore")
KEPT = ROOT / "tests/released/written/kept/cpu.eager-probe-bf16-adamw-cosine-groups"
PLAIN = {
    "weights": torch.nn.Linear(2, 2).to(torch.bfloat16).state_dict(keep_vars=True),
    "random": [torch.get_rng_state(), np.random.get_state(), np.float32(1), b"bytes", {1}],
    "kinds": (torch.float16, torch.Size([1]), torch.device("cpu"), torch.__version__),
}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def saved(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


def in_tar(state):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("model.ckpt")
        member.size = len(content := saved(state))
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def in_npz(state):
    np.savez_compressed(file := io.BytesIO(), state=np.array(state, dtype=object))
    return file.getvalue()


FORMS = {
    "torch": saved,
    "legacy": lambda state: saved(state, _use_new_zipfile_serialization=False),
    "protocol 0": lambda state: pickle.dumps(state, 0),
    "protocol 5": lambda state: pickle.dumps(state, 5),
    "as bytes": lambda state: saved({"extra": pickle.dumps(state)}),
    "as a storage": lambda state: saved(Call(torch.storage._load_from_bytes, saved(state))),
    "gzip": lambda state: gzip.compress(pickle.dumps(state)),
    "tar": in_tar,
    "npz": in_npz,
}


def refusal(folder, trainer="truestep:Trainer"):
    return vet(SimpleNamespace(rank=0), SimpleNamespace(trainer=trainer), Vet(folder)).json


@pytest.mark.parametrize("form", FORMS)
def test_plain_data_is_taken_and_a_call_is_refused(tmp_path, form):
    (tmp_path / "state").write_bytes(FORMS[form](PLAIN))
    assert refusal(tmp_path) is None
    (tmp_path / "state").write_bytes(FORMS[form]({**PLAIN, "a": Call(os.mkdir, tmp_path / "RAN")}))
    assert "state would run posix.mkdir" in refusal(tmp_path)
    assert not (tmp_path / "RAN").exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(Call(os.getcwd), 2)[:-1],
        b"cos\ngetcwd\n(tR garbage",
        pickle.dumps(Call(getattr, torch.Size, "__init__")),
        pickle.dumps(Call(torch._tensor._rebuild_from_type_v2, torch.storage._load_from_bytes)),
        saved(Call(os.getcwd)) + saved(0),
    ],
    ids=["cut short", "broken", "getattr", "handed on", "two archives"],
)
def test_a_call_is_refused_however_it_is_dressed(tmp_path, content):
    (tmp_path / "state").write_bytes(content)
    assert refusal(tmp_path)


def test_other_files_are_no_pickles(tmp_path):
    for number, text in enumerate(["checkpoint-3\ncpu\n", "import os\nimport re\n", "PAD\n", ""]):
        (tmp_path / str(number)).write_text(text)
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("notes", "global_step3")
    assert refusal(tmp_path) is None


def test_a_distributed_checkpoint_is_vetted_item_by_item(tmp_path):
    for name, note in (("plain", {"lr": 0.1}), ("planted", Call(os.getcwd))):
        state = {"first": torch.ones(2), "note": note, "zone": "last"}
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
    assert refusal(tmp_path / "plain") is None
    assert "posix.getcwd" in refusal(tmp_path / "planted")
    (tmp_path / "plain/.metadata").write_bytes(pickle.dumps(Call(os.getcwd)))
    assert ".metadata would run" in refusal(tmp_path / "plain")


def test_a_plugin_names_the_classes_of_its_own_checkpoints(tmp_path):
    (tmp_path / "state").write_bytes(b"cdeepspeed.runtime.fp16.loss_scaler\nLossScaler\n)\x81}b.")
    assert "add it to Trainer.checkpoint_classes" in refusal(tmp_path)
    assert refusal(tmp_path, "truestep_deepspeed.trainer:DeepSpeedTrainer") is None


def test_a_kept_trace_names_no_code_and_no_file_beyond_its_folder(tmp_path):
    folder, own = shutil.copytree(KEPT, tmp_path / "copy"), TraceFile.read(KEPT)
    data = json.loads((folder / "trace.json").read_text())
    data["workload"]["factory"] = data["spec"]["optimizer_class"] = "planted.py:run"
    (folder / "trace.json").write_text(json.dumps(data))
    kept.adopt(KEPT, folder, own.spec, own.workload)
    assert "planted" not in (folder / "trace.json").read_text()
    data["checkpoints"][0]["path"] = "../elsewhere"
    (folder / "trace.json").write_text(json.dumps(data))
    with pytest.raises(SetupError, match="outside its folder"):
        kept.adopt(KEPT, folder, own.spec, own.workload)


def test_a_run_refuses_a_planted_checkpoint_before_the_stack_loads_it(tmp_path):
    folder = shutil.copytree(KEPT, tmp_path / "kept" / KEPT.name)
    torch.save(Call(os.mkdir, str(tmp_path / "RAN")), folder / "checkpoints/step_3/state.pt")
    chosen = ("--target=cpu:eager", "-k", "resume_from_another and probe")
    run = run_suites(tmp_path, *chosen, "--truestep-resume-from=kept")
    assert (run.status, run.cases[0]["outcome"]) == (1, "error")
    assert "is refused, and was not loaded" in run.cases[0]["reason"]
    assert not (tmp_path / "RAN").exists()


IN_CEREBRAS = """
import os, pathlib, types, torch
import cerebras.pytorch as cstorch
from truestep.protocol.requests import Vet
from truestep.worker.vetting import vet

class Call:
    def __reduce__(self):
        return os.getcwd, ()

job = types.SimpleNamespace(trainer="truestep_cerebras.trainer:CerebrasTrainer")
for note in ("plain", Call()):
    cstorch.save({"weight": torch.ones(2), "note": note}, "step_3")
    print(vet(types.SimpleNamespace(rank=0), job, Vet(pathlib.Path())).json)
    os.remove("step_3")
"""


@pytest.mark.environment
def test_what_cerebras_pickles_within_hdf5_is_vetted(tmp_path):
    env = environment(ROOT / "harness", ROOT / "plugins", cold=True)
    words = [interpreter("cerebras-env"), "-c", IN_CEREBRAS]
    said = subprocess.check_output(words, cwd=tmp_path, env=env, text=True).splitlines()
    assert said[-2] == "None"
    assert said[-1].startswith("step_3 would run")
