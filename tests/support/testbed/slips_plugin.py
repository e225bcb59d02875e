import dataclasses

from truestep import Config, Target, hookimpl
from truestep_torch.plugin import EAGER

PLAIN, ADAM = ("test_gradients", "gpt-fp32"), ("test_updates", "probe")
SLIPS = {
    "slip:no_loss": (*PLAIN, "Trainer.step gave None; it must give the step's loss"),
    "slip:many_losses": (*PLAIN, "a step gave list; it must give one number"),
    "slip:list": (*PLAIN, "Trainer.weights gave list; it must give a dict of tensors by name"),
    "slip:arrays": (*PLAIN, "Trainer.weights gave ndarray for tokens.weight; give a torch tensor"),
    "slip:renamed": (*PLAIN, "'module.blocks.0.attention_norm.weight' as 'blocks.0.attention_norm"),
    "slip:live_gradients": (*PLAIN, "aliases live memory, so clone it before the stack clears it"),
    "slip:no_gradients": (*PLAIN, "the plugin claims 'gradients' and shows none"),
    "slip:no_state": (*ADAM, "optimizer_state is claimed by the plugin, whose trainer shows none"),
    "slip:no_bf16": (*ADAM, "claims 'bf16', but its trainer declares that it computes in fp32"),
    "live_weights:default": (*PLAIN, "aliases live memory, so clone each tensor"),
    "no_backend:default": (*PLAIN, "Trainer.backend gave str; it must give a truestep.Backend"),
    "misspelt:default": (
        *PLAIN,
        "has no gradients() (is gradient() meant?), but its plugin claims",
    ),
}


@hookimpl
def truestep_targets():
    names = [name.partition(":")[2] for name in SLIPS if name.startswith("slip:")]
    # A healthy one first, since a failed preflight stops the whole target.
    configs = tuple(dataclasses.replace(EAGER, name=n, variants={}) for n in ["healthy", *names])
    claims = (Config("default", from_stack=("gradients",)),)
    return [
        Target("slip", "", "testbed.slips:Slip", configs),
        Target("live_weights", "", "testbed.slips:LiveWeights"),
        Target("no_backend", "", "testbed.slips:NoBackend"),
        Target("misspelt", "", "testbed.slips:Misspelt", claims),
    ]
