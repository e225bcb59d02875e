"""A script that trains, and saves in the way that its first word names. It prints what it sees."""

import _io
import gzip
import io
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy
import torch

WEIGHTS = {"weight": torch.arange(4.0)}


def every_library():
    import safetensors.torch
    import tokenizers

    torch.save(WEIGHTS, "out/best.pt")
    assert torch.load("out/best.pt", **{"mmap": True} if torch.__version__ >= "2.1" else {})
    safetensors.torch.save_file(WEIGHTS, "out/model.safetensors")
    assert safetensors.torch.load_file("out/model.safetensors")["weight"][3] == 3
    torch.jit.script(torch.nn.Linear(2, 2)).save("out/scripted.pt")
    assert torch.jit.load("out/scripted.pt").weight.shape == (2, 2)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save("out/tokenizer.json")
    assert tokenizers.Tokenizer.from_file("out/tokenizer.json").get_vocab() == {}
    numpy.save("out/array.npy", numpy.ones(3))
    numpy.ones(3).tofile("out/raw.bin")
    numpy.memmap("out/mapped.bin", mode="r+")[:] = 0
    with gzip.open("out/log.gz", "wb") as file, io.FileIO("out/plain", "w") as plain:
        file.write(b"new")
        plain.write(b"new")
    logging.basicConfig(filename="out/train.log")
    logging.warning("more")
    assert Path("out/train.log").read_text().startswith("real")
    sqlite3.connect("out/runs.db").execute("create table runs (name)")
    os.replace("out/last.pt", "out/previous.pt")
    assert Path("out/previous.pt").read_text() == "real out/last.pt"
    shutil.rmtree("out/checkpoint-9")
    os.makedirs("out/checkpoint-1")
    torch.save(WEIGHTS, "out/checkpoint-1/state.pt")
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]
    subprocess.run([sys.executable, "-c", "open('out/child', 'w')"], env={}, check=True)
    os.system("rm -f out/old.pt && cp out/best.pt out/copy.pt && ln -sf best.pt out/latest")
    assert os.readlink("out/latest") == "best.pt"
    assert not os.path.exists("out/old.pt")
    assert subprocess.run(["cmp", "out/best.pt", "out/copy.pt"]).returncode == 0


def caches():
    with tempfile.TemporaryDirectory() as folder:
        torch.save(WEIGHTS, f"{folder}/weights.pt")
        subprocess.run("test -s weights.pt", shell=True, cwd=folder, check=True)
    assert not os.path.exists(folder)
    for name in ("torch/hub/checkpoints/net.pth", "mine/index", "mine/checkpoints/step.pt"):
        path = Path(os.environ["XDG_CACHE_HOME"], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("new")
    print("trackers:", os.environ["WANDB_MODE"], os.environ["NEPTUNE_MODE"])
    print("offline:", os.environ.get("HF_HUB_OFFLINE"))


def past_python():
    _io.open("out/best.pt", "w").close()


def upload():
    import huggingface_hub

    huggingface_hub.HfApi(endpoint="http://127.0.0.1:9").create_commit("me/model", [])


def slowly(name):
    with open(name, "wb", buffering=0) as file:
        for piece in [*range(8), "end"]:
            pickle.dump(piece, file)
            time.sleep(0.15)


def in_the_background():
    global metrics, stream
    metrics, stream = open("out/metrics.csv", "w"), open("out/stream.bin", "wb")  # noqa: SIM115
    metrics.write("step,loss\n")
    stream.write(b"a beginning")
    threading.Thread(target=slowly, args=("out/best.pt",)).start()
    multiprocessing.get_context("fork").Process(target=slowly, args=("out/last.pt",)).start()


def on_preemption():
    signal.signal(signal.SIGTERM, lambda *_: slowly("out/last.pt"))
    Path("hanging").touch()
    time.sleep(600)


model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1000):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1:
        globals()[sys.argv[1]]()
