"""The public scripts, and the command and the inputs of each."""

from __future__ import annotations

from dataclasses import dataclass, field

PROJECTS = {
    "nanoGPT": "karpathy/nanoGPT",
    "timm": "huggingface/pytorch-image-models",
    "PyTorch": "pytorch/examples",
    "transformers": "huggingface/transformers",
    "accelerate": "huggingface/accelerate",
    "PEFT": "huggingface/peft",
    "TRL": "huggingface/trl",
    "Lightning": "Lightning-AI/pytorch-lightning",
}
"""Their repositories on GitHub. A checkout's folder has the name that `git clone` gives it."""


@dataclass(frozen=True)
class Fault:
    """A real fault, for which `watch` is right to fail."""

    link: str
    cause: str
    shown_by: str


@dataclass(frozen=True)
class Script:
    name: str
    """Its project, a slash and a short name."""
    path: str
    """In the checkout. It runs in its own folder, and the paths below start there."""
    arguments: str
    inputs: dict[str, str]
    """Where each goes, and its maker in inputs.py. A folder hides the hub's entry of that name."""
    earlier: str = ""
    """A file of an earlier run, which the script overwrites or deletes within the watched steps."""
    ranks: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    fault: Fault | None = None

    @property
    def repository(self) -> str:
        return PROJECTS[self.name.partition("/")[0]]


MNIST = {"../data": "mnist"}
MRPC = {"bert-base-cased": "bert", "nyu-mll/glue": "pairs", "glue": "metric"}
TRAINER = (
    "--model_name_or_path model --output_dir out --use_cpu --per_device_train_batch_size 4"
    " --max_steps 8 --save_steps 2 --save_total_limit 1 --logging_steps 1 --report_to tensorboard"
)
ROTATED = "out/checkpoint-1/model.safetensors"
FILES = f"{TRAINER} --do_train --train_file data/train.json --validation_file data/validation.json"
ACCUMULATE = "--gradient_accumulation_steps 2"
TRL = f"{TRAINER} --dataset_name data {ACCUMULATE}"
TRAINER_FAULT = "examples/faults/transformers_trainer_accumulation.py"

SCRIPTS = [
    Script(
        "nanoGPT/train",
        "train.py",
        "--device=cpu --dtype=float32 --dataset=tokens --n_layer=2 --n_head=2 --n_embd=32"
        " --block_size=16 --batch_size=4 --gradient_accumulation_steps=2 --max_iters=8"
        " --warmup_iters=2 --eval_interval=2 --eval_iters=2",
        {"data/tokens": "tokens"},
        earlier="out/ckpt.pt",
    ),
    Script(
        "timm/train",
        "train.py",
        "--data-dir data --model test_resnet --num-classes 4 --img-size 32 --batch-size 8"
        " --device cpu --workers 1 --epochs 4 --warmup-epochs 0 --model-ema --output out"
        " --experiment run",
        {"data": "images"},
        earlier="out/run/last.pth.tar",
    ),
    # It saves only at its end, so it gets two steps and ends by itself.
    Script(
        "PyTorch/mnist",
        "mnist/main.py",
        "--no-accel --batch-size 32 --epochs 1 --save-model",
        MNIST,
        earlier="mnist_cnn.pt",
    ),
    Script("PyTorch/mnist_hogwild", "mnist_hogwild/main.py", "--batch-size 8 --epochs 1", MNIST),
    Script(
        "PyTorch/vae",
        "vae/main.py",
        "--no-accel --batch-size 32",
        MNIST,
        earlier="results/sample_1.png",
    ),
    Script(
        "PyTorch/dcgan",
        "dcgan/main.py",
        "--dataset folder --dataroot data/train --batchSize 8 --nz 8 --ngf 8 --ndf 8"
        " --manualSeed 1 --outf out",
        {"data": "images"},
        earlier="out/netG_epoch_0.pth",
    ),
    Script(
        "PyTorch/siamese_network", "siamese_network/main.py", "--no-accel --batch-size 8", MNIST
    ),
    # Each step of L-BFGS takes all the rows, so the warning that a batch repeats is true.
    Script(
        "PyTorch/time_sequence_prediction",
        "time_sequence_prediction/train.py",
        "",
        {".": "waves"},
        earlier="predict0.pdf",
        # It reads a pickled array, which torch.load has refused by default since 2.6.
        variables={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"},
    ),
    Script(
        "PyTorch/word_language_model",
        "word_language_model/main.py",
        "--data corpus --emsize 16 --nhid 16 --batch_size 8 --bptt 16",
        {"corpus": "corpus"},
        earlier="model.pt",
    ),
    Script(
        "transformers/run_clm",
        "examples/pytorch/language-modeling/run_clm.py",
        f"{FILES} --block_size 16",
        {"model": "gpt2", "data": "texts"},
        earlier=ROTATED,
        fault=Fault("loss", "divided_by_labels", TRAINER_FAULT),
    ),
    Script(
        "transformers/run_mlm",
        "examples/pytorch/language-modeling/run_mlm.py",
        f"{FILES} --max_seq_length 32 {ACCUMULATE}",
        {"model": "bert", "data": "texts"},
        earlier=ROTATED,
        fault=Fault("loss", "not_divided_by_micro_batches", TRAINER_FAULT),
    ),
    Script(
        "transformers/run_summarization",
        "examples/pytorch/summarization/run_summarization.py",
        f"{FILES} --text_column text --summary_column summary --max_source_length 32",
        {"model": "t5", "data": "summaries", "rouge": "metric", "nltk_data": "nltk_data"},
        earlier=ROTATED,
        variables={"NLTK_DATA": "nltk_data"},
    ),
    Script(
        "transformers/run_clip",
        "examples/pytorch/contrastive-image-text/run_clip.py",
        f"{FILES} --max_seq_length 16 --remove_unused_columns False {ACCUMULATE}",
        {"model": "clip", "data": "captions"},
        earlier=ROTATED,
    ),
    Script(
        "transformers/run_glue",
        "examples/pytorch/text-classification/run_glue.py",
        f"{FILES} --max_seq_length 32 --do_eval --eval_strategy steps --eval_steps 2",
        {"model": "bert", "data": "pairs", "accuracy": "metric"},
        earlier=ROTATED,
    ),
    Script("accelerate/nlp_example", "examples/nlp_example.py", "--cpu", MRPC),
    Script("accelerate/schedule_free", "examples/by_feature/schedule_free.py", "--cpu", MRPC),
    Script(
        "accelerate/local_sgd",
        "examples/by_feature/local_sgd.py",
        "--cpu --local_sgd_steps 2",
        MRPC,
        ranks=2,
    ),
    Script(
        "accelerate/autoregressive",
        "examples/by_feature/gradient_accumulation_for_autoregressive_models.py",
        f"--cpu {ACCUMULATE}",
        {"HuggingFaceTB/SmolLM-360M": "llama", "Salesforce/wikitext": "wikitext"},
        fault=Fault(
            "loss", "divided_by_labels", "examples/faults/accelerate_counts_unshifted_labels.py"
        ),
    ),
    Script(
        "PEFT/olora_finetuning",
        "examples/olora_finetuning/olora_finetuning.py",
        "--base_model model --data_path data --output_dir out --batch_size 4 --lora_r 4"
        " --device_map cpu --dtype float32 --eval_step 2 --save_step 2 --seed 0",
        {"model": "llama", "data": "instructions"},
        earlier="out/checkpoint-2/adapter_model.safetensors",
    ),
    Script(
        "PEFT/semantic_search",
        "examples/feature_extraction/peft_lora_embedding_semantic_search.py",
        "--model_name_or_path model --dataset_name data --output_dir out --use_peft --seed 0"
        " --checkpointing_steps 2 --with_tracking --report_to tensorboard",
        {"model": "bert", "data": "products", "roc_auc": "metric"},
        earlier="out/step_2/optimizer.bin",
    ),
    Script(
        "TRL/dpo",
        "trl/scripts/dpo.py",
        TRL,
        {"model": "llama", "data": "preferences"},
        earlier=ROTATED,
    ),
    Script(
        "TRL/reward",
        "trl/scripts/reward.py",
        TRL,
        {"model": "llama", "data": "preferences"},
        earlier=ROTATED,
    ),
    Script(
        "TRL/sft", "trl/scripts/sft.py", TRL, {"model": "llama", "data": "texts"}, earlier=ROTATED
    ),
    Script(
        "Lightning/autoencoder",
        "examples/pytorch/basics/autoencoder.py",
        "--trainer.accelerator=cpu --trainer.limit_train_batches=2 --trainer.limit_val_batches=1"
        " --trainer.log_every_n_steps=1",
        {"../../Datasets": "whole_mnist", "data": "mnist"},
        earlier="grid_generated_0.png",
    ),
    Script(
        "Lightning/train_fabric",
        "examples/fabric/image_classifier/train_fabric.py",
        "--batch-size 8",
        {"../../../Datasets": "mnist"},
        variables={"LT_ACCELERATOR": "cpu"},
    ),
]
