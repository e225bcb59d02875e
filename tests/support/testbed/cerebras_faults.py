"""A copy of the cerebras plugin with a fault for each of its own checks.

They are planted in the source, since a job's process imports the plugin afresh.
"""

import shutil
from pathlib import Path

import truestep_cerebras

# The check that must fail, what it must say, and the file, the right code and the wrong.
FAULTS = [
    (
        "test_masks_hold[cerebras:eager-gpt2",
        "masked weight elements that are not zero",
        ("program.py", "self.sparsity.apply(self.optimizer)", "pass"),
    ),
    (
        "test_the_step_lowers[cerebras:rehearsal-probe",
        "lerp",
        (
            "program.py",
            "        self.optimizer.zero_grad()\n",
            "        self.optimizer.zero_grad()\n"
            "        if self.spec.optimizer == 'lamb':\n"
            "            total = torch.lerp(total, total * 2, 0.5)\n",
        ),
    ),
    (
        "test_evaluation_lowers",
        "aten::_local_scalar_dense",
        ("program.py", "loss.backward()\n", "loss.backward()\n            else: loss.item()\n"),
    ),
    (
        "test_checkpoints_are_hdf5",
        "differ after the load",
        ("trainer.py", 'self.program.restore_model(state["model"])', "pass"),
    ),
    (
        "test_an_interrupted_save",
        "listed is",
        ("trainer.py", "truestep.numbered_checkpoints(root)", "sorted(root.iterdir())"),
    ),
    (
        "test_temporary_state",
        "0.mdl",
        ("trainer.py", "shutil.rmtree(job.folder)", "pass"),
    ),
    (
        "test_the_loss_is_fetched",
        "is [1, 2, 3, 4, 5, 6], not [3, 6]",
        ("program.py", "activation_steps=loss_interval", "activation_steps=1"),
    ),
    (
        "test_settings_reach",
        "precision_level is 1, not 2",
        ("sdk.py", "optimization_level = settings.precision_level", "optimization_level = 1"),
    ),
    (
        "test_the_input_function",
        "No module named 'truestep_cerebras'",
        ("sdk.py", 'get("python_paths", ()), str(CODE)]', 'get("python_paths", ())]'),
    ),
    (
        "test_a_job_trains",
        "at step 2",
        ("feed.py", "min(index, self.end - 1)", "self.start"),
    ),
]


def plant(folder):
    package = shutil.copytree(Path(truestep_cerebras.__file__).parent, folder / "truestep_cerebras")
    for _, _, (name, right, wrong) in FAULTS:
        source = (package / name).read_text()
        assert right in source, f"{name} no longer has {right!r}"
        (package / name).write_text(source.replace(right, wrong))
