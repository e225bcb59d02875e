"""The built-in workloads."""

from __future__ import annotations

from truestep.target import WorkloadInfo

_TRANSFORMER = ("blocks", "dropout", "embedding")
_HUGGING_FACE = (*_TRANSFORMER, "padding", "export")

BUILT_IN = (
    WorkloadInfo(
        "bert",
        "transformers' BERT for pre-training, with padded rows and a tied head",
        "truestep.workloads.bert:Bert",
        requires=("transformers",),
        traits=_HUGGING_FACE,
    ),
    WorkloadInfo(
        "gpt2",
        "transformers' GPT-2, with padded rows and a tied head",
        "truestep.workloads.gpt2:Gpt2",
        requires=("transformers",),
        traits=(*_HUGGING_FACE, "splits"),
    ),
    WorkloadInfo(
        "gpt",
        "a GPT in plain torch, with a tied head",
        "truestep.workloads.gpt:Gpt",
        traits=(*_TRANSFORMER, "splits", "stages"),
    ),
    WorkloadInfo(
        "gpt_unit",
        "the same GPT, unit-scaled",
        "truestep.workloads.unit_scaled:UnitScaledGpt",
        traits=("blocks", "dropout", "stages"),
        loss_scale=4.0,
    ),
    WorkloadInfo(
        "awkward",
        "BatchNorm, frozen, unused and reused layers, odd sizes and a float32 buffer",
        "truestep.workloads.awkward:Awkward",
        traits=("blocks", "dropout", "embedding", "buffers", "stages"),
    ),
    WorkloadInfo(
        "branching",
        "a network with a layer that only some steps use",
        "truestep.workloads.awkward:Branching",
        traits=("branching",),
    ),
    WorkloadInfo(
        "kernel_decoder",
        "RMSNorm, rotary positions, a gated MLP and grouped-query fused attention",
        "truestep.workloads.kernels.decoder:Decoder",
        traits=("blocks", "padding", "splits"),
    ),
    WorkloadInfo(
        "kernel_experts",
        "a mixture of experts with an auxiliary loss",
        "truestep.workloads.kernels.experts:Experts",
        traits=("routing",),
    ),
    WorkloadInfo(
        "kernel_vision",
        "strided and grouped convolution, pooling, GroupNorm, ReLU and upsampling",
        "truestep.workloads.kernels.vision:Vision",
        traits=("splits",),
    ),
    WorkloadInfo(
        "kernel_edges",
        "pooling whose windows hang over the edge",
        "truestep.workloads.kernels.vision:Edges",
        traits=("splits",),
    ),
    WorkloadInfo(
        "gpt_ragged",
        "the plain GPT, on rows whose length changes from step to step",
        "truestep.workloads.gpt:GptRagged",
        traits=(*_TRANSFORMER, "splits"),
        shapes=3,
    ),
    WorkloadInfo(
        "gpt_log_softmax",
        "the plain GPT, with its loss written out from a log_softmax",
        "truestep.workloads.gpt:GptScoredByHand",
        traits=(*_TRANSFORMER, "splits", "stages"),
    ),
    WorkloadInfo(
        "probe",
        "a loss whose gradient is its input, to judge an optimizer alone",
        "truestep.workloads.probe:Probe",
        traits=("splits",),
    ),
    WorkloadInfo(
        "dropout_probe",
        "a loss whose gradient shows dropout's masks",
        "truestep.workloads.probe:DropoutProbe",
        traits=("dropout", "splits"),
    ),
    WorkloadInfo(
        "gpt_text",
        "the plain GPT on real text, for the convergence suite",
        "truestep.workloads.text:GptOnText",
        traits=(*_TRANSFORMER, "splits", "stages"),
    ),
    WorkloadInfo(
        "gpt_unit_text",
        "the unit-scaled GPT on real text, for the convergence suite",
        "truestep.workloads.text:UnitScaledGptOnText",
        traits=("blocks", "dropout", "stages"),
        loss_scale=4.0,
    ),
    WorkloadInfo(
        "gpt_mini",
        "the plain GPT with 4 layers of width 128 and rows of 128 tokens, for benchmarks",
        "truestep.workloads.gpt:GptMini",
        traits=(*_TRANSFORMER, "splits", "stages"),
    ),
    WorkloadInfo(
        "bert_base",
        "BERT-base (110M parameters) on rows of 128 tokens, for benchmarks",
        "truestep.workloads.sized:BertBase",
        requires=("transformers",),
        traits=_HUGGING_FACE,
        parameters=110_106_428,
    ),
    WorkloadInfo(
        "gpt2_base",
        "GPT-2 (124M parameters) on rows of 128 tokens, for benchmarks",
        "truestep.workloads.sized:Gpt2Base",
        requires=("transformers",),
        traits=(*_TRANSFORMER, "export", "splits"),
        parameters=124_439_808,
    ),
    WorkloadInfo(
        "bert_text",
        "scenario A3's three-layer BERT, on text from the bert-base-uncased tokenizer",
        "truestep.workloads.bert_text:BertOnText",
        requires=("transformers",),
        traits=_HUGGING_FACE,
    ),
)
