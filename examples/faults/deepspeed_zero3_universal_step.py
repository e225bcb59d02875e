"""ZeRO 3 loads a universal checkpoint with one count of steps that every sub-group adds to."""

import subprocess
import sys

from deepspeed_on_cpu import conclude, engine_for, folder, scalar, torch


def two_groups(parameters, lr):
    first, second = parameters
    return torch.optim.Adam([{"params": [first]}, {"params": [second]}], lr)


def engine(**config):
    return engine_for(torch.nn.Sequential(scalar(1.0), scalar(1.0)), 3, two_groups, **config)


saving = engine()
saving.backward(saving(torch.ones(1, 1)).sum())
saving.step()
saving.save_checkpoint(folder.name, "sharded")
convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
convert += [f"--input_folder={folder.name}/sharded", f"--output_folder={folder.name}/universal"]
subprocess.run(convert, check=True, capture_output=True)
resumed = engine(checkpoint={"load_universal": True})
resumed.load_checkpoint(folder.name, "universal")
resumed.backward(resumed(torch.ones(1, 1)).sum())
resumed.step()
counts = [float(state["step"]) for state in resumed.optimizer.optimizer.state.values()]
conclude("after two steps Adam's counts are", counts, [2.0, 2.0])
