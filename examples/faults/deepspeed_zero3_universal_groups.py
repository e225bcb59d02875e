"""ZeRO 3 loads a universal checkpoint with the first group's rate and decay in every group."""

import subprocess
import sys

from deepspeed_on_cpu import conclude, engine_for, folder, scalar, torch


def two_rates(parameters, lr):
    first, second = parameters
    return torch.optim.Adam([{"params": [first], "lr": lr}, {"params": [second], "lr": lr / 4}])


def engine(**config):
    return engine_for(torch.nn.Sequential(scalar(1.0), scalar(1.0)), 3, two_rates, **config)


saving = engine()
saving.backward(saving(torch.ones(1, 1)).sum())
saving.step()
saving.save_checkpoint(folder.name, "sharded")
convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
convert += [f"--input_folder={folder.name}/sharded", f"--output_folder={folder.name}/universal"]
subprocess.run(convert, check=True, capture_output=True)
resumed = engine(checkpoint={"load_universal": True})
resumed.load_checkpoint(folder.name, "universal")
conclude("the groups' rates are", resumed.get_lr(), [1.0, 0.25])
