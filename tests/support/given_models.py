"""Models as users bring them: wrapped, with adapters, switches, caches and ragged batches."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SIZE = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}


def texts():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 40, (4, 4, 7))]


def causal(kind="Llama", **settings):
    import transformers

    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = getattr(transformers, f"{kind}Config")(**SIZE, **heads, **settings)
    return getattr(transformers, f"{kind}ForCausalLM")(config)


def with_lora(model, from_zero=False):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=from_zero)
    return get_peft_model(model, config)


class Scorer(nn.Module):
    """The user's own module around a transformers model."""

    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.score = trunk, nn.Linear(16, 1)

    def forward(self, input_ids, labels):
        return self.score(self.trunk(input_ids).last_hidden_state).square().mean()


def cached():
    return Scorer(causal().model), texts()


def adapters():
    return with_lora(causal()), texts()


def new_adapters():
    return with_lora(causal(), from_zero=True), texts()


def switched_on():
    model = causal()
    model.activation_checkpointing_enable({"use_reentrant": True})
    return with_lora(model), texts()


def cut_off():
    """Frozen embeddings give the reentrant blocks no input with a gradient."""
    model = causal()
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    model.model.embed_tokens.requires_grad_(False)
    return model, texts()


def _sees_ahead(module, query, key, value, mask, **settings):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True).transpose(1, 2), None


def leaky_attention():
    import transformers

    transformers.AttentionInterface.register("sees_ahead", _sees_ahead)
    return Scorer(with_lora(causal(attn_implementation="sees_ahead").model)), texts()


def _too_heavy(self, hidden, chosen, weights):
    plain = copy.copy(self)
    plain.config = copy.deepcopy(self.config)
    plain.config._experts_implementation = "eager"
    return plain.forward(hidden, chosen, weights * 1.5)


def heavy_experts():
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("too_heavy", _too_heavy)
    return causal("Mixtral", num_local_experts=3, experts_implementation="too_heavy"), texts()


def left_padded():
    batches = texts()
    for batch in batches:
        present = torch.arange(7) >= torch.tensor([[0], [1], [2], [3]])
        batch["attention_mask"] = present.long()
        batch["labels"] = batch["labels"].masked_fill(~present, -100)
    return causal(), batches


def left_padded_eager():
    return causal(attn_implementation="eager"), left_padded()[1]


class Block(nn.Module):
    """It owns a parameter, takes a tensor by keyword, and gives a dict."""

    def __init__(self):
        super().__init__()
        self.gain, self.mix = nn.Parameter(torch.rand(8)), nn.Linear(8, 24)

    def forward(self, hidden, *, context):
        heads = self.mix(hidden + context)[:, None].chunk(3, -1)
        change = F.scaled_dot_product_attention(*heads, is_causal=True)[:, 0]
        return {"hidden": hidden + self.gain * change, "nothing": None}


class Tower(nn.Module):
    def __init__(self, order=(0, 1), block=Block):
        super().__init__()
        self.table, self.order = nn.Embedding(40, 8), order
        self.blocks, self.head = nn.ModuleList(block() for _ in set(order)), nn.Linear(8, 40)

    def run(self, block, hidden, context):
        return block(hidden, context=context)["hidden"]

    def forward(self, input_ids, labels):
        hidden = self.table(input_ids)
        context = hidden.tanh()
        for number in self.order:
            hidden = self.run(self.blocks[number], hidden, context)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def tower():
    return Tower(), texts()


def twice():
    return Tower((0, 1, 0, 1)), texts()


def looped():
    return Tower((0, 0, 0)), texts()


def frozen_table():
    model = Tower()
    model.table.requires_grad_(False)
    return model, texts()


class Switched(Tower):
    """With a switch like timm's."""

    grad_checkpointing = False

    def set_grad_checkpointing(self, enable=True):
        self.grad_checkpointing = enable

    def run(self, *arguments):
        if self.grad_checkpointing:
            return checkpoint(super().run, *arguments, use_reentrant=False)
        return super().run(*arguments)


def own_switch():
    return Switched(), texts()


def probe_only():
    model = Tower().requires_grad_(False)
    model.head.requires_grad_()
    return model, texts()


class Remembering(Block):
    """A cache of its own, which a second run of the block fills again."""

    def forward(self, hidden, *, context):
        self.seen.append(hidden.detach())
        return super().forward(hidden * len(self.seen), context=context)


class WithMemory(Tower):
    def forward(self, **batch):
        for block in self.blocks:
            block.seen = []
        return super().forward(**batch)


def stateful():
    return WithMemory(block=Remembering), texts()


class SavesWhatTrains(Tower):
    def state_dict(self, *args, **kwargs):
        trained = {name for name, p in self.named_parameters() if p.requires_grad}
        return {n: t for n, t in super().state_dict(*args, **kwargs).items() if n in trained}


def saves_adapters():
    model = SavesWhatTrains()
    for frozen in (model.table, model.blocks[0].mix):
        frozen.requires_grad_(False)
    return model, texts()


LENGTHS = (5, 9, 3, 5, 12, 7, 8)


def ragged():
    rows = [torch.randint(40, (3, length)) for length in LENGTHS]
    return Tower(), [{"input_ids": ids, "labels": ids} for ids in rows]


class Stretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (3 if gradient.shape[1] == 8 else 2)


def wrong_at_one_length():
    model, batches = ragged()
    model.head.register_forward_pre_hook(lambda _, inputs: Stretch.apply(*inputs))
    return model, batches


def endless():
    return Tower(), (batch for _ in iter(int, 1) for batch in texts())


def prefix_tuned():
    """Its prefix comes as a key-value cache, which the switch for recompute drops."""
    from peft import PrefixTuningConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=8, n_layer=2, n_head=2))
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return get_peft_model(model, config), texts()


def lazy():
    model = Tower()
    model.head = nn.LazyLinear(40)
    return model, texts()


def faint():
    return Tower(), texts(), lambda model, batch: 1e-4 * model(**batch)


def _needs_32_bits(layer, inputs, output):
    return output + torch.heaviside(output.detach(), torch.zeros(()).expand_as(output))


def float32_only():
    model = Tower()
    model.head.register_forward_hook(_needs_32_bits)
    return model, texts()
