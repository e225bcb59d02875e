"""Sound jobs as people run them on a GPU, for gpu_check.py to watch and to guard.

python benchmarks/gpu_jobs.py DEVICE trainer|flash|compiled|triton|largest
"""

import sys
import tempfile

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

device, job = sys.argv[1:]
is_real = device == "cuda"
sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
sizes.update(num_attention_heads=8, num_key_value_heads=2, vocab_size=8000 if is_real else 100)
length = 4096 if is_real and job in ("flash", "largest") else 64
if job == "largest" and is_real:
    # Layers of a 7B model, at 8 bytes for each of their 202 million weights, in 60% of the memory.
    sizes = {"num_hidden_layers": int(0.6 * torch.cuda.mem_get_info()[0] / 8 / 202e6)}
torch.manual_seed(0)
config = transformers.LlamaConfig(use_cache=False, max_position_embeddings=length, **sizes)
with torch.device(device):
    dtype = torch.bfloat16 if job == "largest" else torch.float32
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
rows = torch.randint(config.vocab_size, (64, length))


def triton_silu():
    """SiLU as Liger writes its kernels: the backward pass overwrites what was saved."""
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # where Triton looks for it

    @triton.jit
    def kernel(x_at, out_at, gradient_at, count, IS_BACKWARD: tl.constexpr):
        places = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        x = tl.load(x_at + places, mask=places < count).to(tl.float32)
        gate = tl.sigmoid(x)
        if IS_BACKWARD:
            gradient = tl.load(gradient_at + places, mask=places < count).to(tl.float32)
            result = gradient * gate * (1 + x * (1 - gate))
        else:
            result = x * gate
        tl.store(out_at + places, result, mask=places < count)

    def launch(x, out, gradient, is_backward):
        kernel[(triton.cdiv(x.numel(), 1024),)](x, out, gradient, x.numel(), is_backward)
        return out

    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x := x.contiguous())
            return launch(x, torch.empty_like(x), x, False)

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return launch(x, x, gradient.contiguous(), True)

    return Silu.apply


if job == "trainer":
    asked = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=not is_real)
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, asked, train_dataset=data).train()
    sys.exit()
if job in ("triton", "largest"):
    model.gradient_checkpointing_enable({"use_reentrant": job == "triton"})
for layer in model.model.layers if job == "triton" and is_real else ():
    layer.mlp.act_fn.forward = triton_silu()
step = torch.compile(model) if job == "compiled" else model
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
backends = [SDPBackend.FLASH_ATTENTION, *[SDPBackend.MATH] * (job == "compiled")]
for row in rows.to(device).split(1):
    with torch.autocast(device, torch.bfloat16), sdpa_kernel(backends):
        step(input_ids=row, labels=row).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
