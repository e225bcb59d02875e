"""Tiny models and data for the public scripts, made of random numbers and without a download.

    python inputs.py FOLDER NAME ...

It runs in the scripts' environment. Each NAME is one of the makers below, and fills FOLDER/NAME.
"""

import json
import pickle
import random
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import torch

WORDS = [first + second for first in ("ba", "de", "ki", "lo", "mu", "na") for second in "bdgklmnst"]
SPECIAL = {f"{role}_token": f"[{role}]" for role in ("pad", "unk", "bos", "eos", "mask")}
VOCABULARY = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
MAKERS = {}


def maker(function):
    MAKERS[function.__name__] = function
    return function


def sentence():
    """Lengths differ, so that padding and counts of tokens matter."""
    return " ".join(random.choices(WORDS, k=random.randint(4, 12)))


def pixels(*shape):
    return np.random.randint(0, 256, shape, dtype=np.uint8)


def save_picture(file):
    from PIL import Image

    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(40, 40, 3)).save(file)


def save_rows(folder, row, train=96):
    for split, rows in (("train", train), ("validation", 16)):
        lines = [json.dumps(row(number)) + "\n" for number in range(rows)]
        (folder / f"{split}.json").write_text("".join(lines))


def name_configuration(folder, name):
    """For a script that asks for a data set's configuration by name."""
    files = [{"split": file.stem, "path": file.name} for file in sorted(folder.glob("*.json"))]
    configs = json.dumps([{"config_name": name, "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {configs}\n---\n")


def save_digits(folder, train):
    raw = folder / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split, rows in (("train", train), ("t10k", 32)):
        images = struct.pack(">4i", 2051, rows, 28, 28) + pixels(rows, 28, 28).tobytes()
        labels = struct.pack(">2i", 2049, rows) + bytes(row % 10 for row in range(rows))
        (raw / f"{split}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(labels)


def save_model(folder, model):
    import tokenizers
    import transformers as tf

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCABULARY, SPECIAL["unk_token"]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=128, **SPECIAL)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


@maker
def mnist(folder):
    save_digits(folder, 64)


@maker
def whole_mnist(folder):
    """Lightning's autoencoder splits exactly this many rows."""
    save_digits(folder, 60_000)


@maker
def images(folder):
    for split, rows in (("train", 16), ("validation", 8)):
        for row in range(rows):
            save_picture(folder / split / f"class{row % 4}" / f"{row}.png")


@maker
def waves(folder):
    """Short, since L-BFGS makes twenty passes in each step."""
    phases = np.arange(6) + np.random.randint(-80, 80, (8, 1))
    torch.save(np.sin(phases / 20), folder / "traindata.pt")


@maker
def tokens(folder):
    for split in ("train", "val"):
        np.random.randint(0, 64, 4096, dtype=np.uint16).tofile(folder / f"{split}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))


@maker
def corpus(folder):
    for split in ("train", "valid", "test"):
        (folder / f"{split}.txt").write_text("".join(f"{sentence()}\n" for _ in range(24)))


@maker
def texts(folder):
    # accelerate's example takes the first 500 rows.
    save_rows(folder, lambda _: {"text": sentence()}, train=500)


@maker
def wikitext(folder):
    texts(folder)
    name_configuration(folder, "wikitext-2-v1")


@maker
def pairs(folder):
    save_rows(
        folder,
        lambda n: {"sentence1": sentence(), "sentence2": sentence(), "label": n % 2, "idx": n},
    )
    name_configuration(folder, "mrpc")


@maker
def summaries(folder):
    save_rows(folder, lambda _: {"text": f"{sentence()} {sentence()}", "summary": sentence()})


@maker
def instructions(folder):
    save_rows(folder, lambda _: {"instruction": sentence(), "output": sentence()})


@maker
def products(folder):
    save_rows(
        folder,
        lambda n: {"query": sentence(), "product_title": sentence(), "relevance_label": n % 2},
    )


@maker
def preferences(folder):
    save_rows(folder, lambda _: {key: f" {sentence()}" for key in ("prompt", "chosen", "rejected")})


@maker
def captions(folder):
    def row(number):
        save_picture(folder / f"{number}.png")
        return {"image_path": str(folder / f"{number}.png"), "caption": sentence()}

    save_rows(folder, row)


@maker
def metric(folder):
    # `evaluate.load(NAME)` looks for NAME/NAME.py before it asks the hub.
    for name in ("accuracy", "glue", "roc_auc", "rouge"):
        shutil.copy(Path(__file__).with_name("metric.py"), folder / f"{name}.py")


@maker
def nltk_data(folder):
    """run_summarization.py looks for this folder at its start, and reads it only to evaluate."""
    (folder / "tokenizers" / "punkt" / "PY3").mkdir(parents=True)


@maker
def bert(folder):
    import transformers as tf

    save_model(folder, tf.BertForPreTraining(tf.BertConfig(**LAYERS, **TOKENS)))


@maker
def gpt2(folder):
    import transformers as tf

    save_model(folder, tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=32, n_layer=2, n_head=2, **TOKENS)))


@maker
def llama(folder):
    import transformers as tf

    save_model(folder, tf.LlamaForCausalLM(tf.LlamaConfig(**LAYERS, **TOKENS)))


@maker
def t5(folder):
    import transformers as tf

    size = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = tf.T5Config(decoder_start_token_id=0, **size, **TOKENS)
    save_model(folder, tf.T5ForConditionalGeneration(config))


@maker
def clip(folder):
    import transformers as tf

    vision = tf.ViTConfig(image_size=32, patch_size=16, **LAYERS)
    text = tf.BertConfig(**LAYERS, **TOKENS)
    config = tf.VisionTextDualEncoderConfig.from_vision_text_configs(
        vision, text, projection_dim=16
    )
    save_model(folder, tf.VisionTextDualEncoderModel(config))
    tf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        # Each is the same whichever others are made.
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        folder = Path(sys.argv[1], name).absolute()
        folder.mkdir(parents=True)
        MAKERS[name](folder)
