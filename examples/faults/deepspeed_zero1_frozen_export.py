"""zero_to_fp32 leaves the frozen parameters out of a ZeRO 1 checkpoint."""

from deepspeed_on_cpu import conclude, engine_for, folder, scalar, torch

# isort: split
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

model = torch.nn.Sequential(scalar(1.0), scalar(1.0).requires_grad_(False))
engine_for(model, 1).save_checkpoint(folder.name)
state = get_fp32_state_dict_from_zero_checkpoint(folder.name)
conclude("the number of tensors is", float(len(state)), 2.0)
