"""A user's train.bin and val.bin, and the built-in text."""

import re
import tracemalloc

import numpy as np
import pytest
import torch
from driving import run_suites

from truestep import RunSpec, SetupError
from truestep.workloads.corpus import ID_TYPES, PASSAGE, ROW, Corpus
from truestep.workloads.text import GptOnText


def write(folder, train, validation):
    np.array(train, dtype="<u2").tofile(folder / "train.bin")
    np.array(validation, dtype="<u2").tofile(folder / "val.bin")
    return folder


def test_the_built_in_text_is_the_same_everywhere():
    corpus = Corpus.default()
    assert bytes(corpus.train[:39]) == b"CHAPTER I Down the Rabbit-Hole Alice wa"
    assert corpus.digest == "41a984ca1afcdd70"


def test_ids_are_unsigned(tmp_path):
    ids = [65535, 32768, 32767, 7] * 10
    corpus = Corpus.read(write(tmp_path, ids, [50256, 7] * 10))
    assert list(corpus.train) == ids
    assert corpus.vocabulary == [7, 32767, 32768, 50256, 65535]


def test_rows_are_runs_of_their_own_file(tmp_path):
    write(tmp_path, range(40_000, 41_001), range(50_000, 50_000 + ROW + 1))
    workload, spec = GptOnText(str(tmp_path)), RunSpec(micro_batch=500)
    ids = torch.tensor(Corpus.read(tmp_path).vocabulary)
    assert workload.build(spec).tokens.num_embeddings == len(ids)
    for batch, first in ((workload.batch(spec, 3), 40), (workload.validation_batch(spec), 50)):
        inputs, labels = ids[batch.inputs["input_ids"]], ids[batch.inputs["labels"]]
        assert torch.equal(labels, inputs[:, :1] + torch.arange(1, ROW + 1))
        assert set((inputs // 2000 * 2).flatten().tolist()) == {first}


def test_the_bar_is_the_entropy_of_the_tokens(tmp_path):
    workload = GptOnText(str(write(tmp_path, [5, 5, 6, 7] * 6400, [5, 6] * 20)))
    expected = 1.5 * np.log(2)
    assert workload.loss_by_frequency(torch.tensor([0, 0, 1, 2])) == pytest.approx(expected, 1e-3)


def test_a_huge_file_is_sampled_from_end_to_end_and_never_loaded(tmp_path):
    write(tmp_path, [1, 2] * PASSAGE, [1, 2] * PASSAGE)
    with (tmp_path / "train.bin").open("r+b") as file:
        file.seek(2**32)
        file.write(np.full(PASSAGE, 60_000, dtype="<u2").tobytes())
    tracemalloc.start()
    corpus = Corpus.read(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (corpus.train[:2], corpus.train[-1]) == ((1, 2), 60_000)
    assert peak < 20e6
    corpus.write(tmp_path / "excerpt")
    assert Corpus.read(tmp_path / "excerpt") == corpus


IDS = np.arange(1, 1002)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot be read (No such file"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read (Is a directory"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(b"abc" * 33), "has 99 bytes, an odd number"),
        (lambda path: IDS[:ROW].astype("<u2").tofile(path), f"one row takes {ROW + 1}"),
        (lambda path: path.write_bytes(bytes(400)), "is 0; fill it"),
        (lambda path: IDS.astype("<i4").tofile(path), "as in wider numbers"),
        (lambda path: IDS.astype("<i8").tofile(path), "as in wider numbers"),
        (lambda path: (np.save(path, IDS), path.with_suffix(".bin.npy").replace(path)), ".npy"),
        (lambda path: torch.save(torch.tensor(IDS), path), "such as torch.save writes"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, spoil, message):
    spoil(write(tmp_path, IDS, IDS) / "val.bin")
    with pytest.raises(SetupError, match=f"val.bin.*{re.escape(message)}"):
        Corpus.read(tmp_path)


def zipf(vocabulary, count=3000):
    chances = 1 / np.arange(1, vocabulary + 1)
    return np.random.default_rng(vocabulary).choice(vocabulary, count, p=chances / chances.sum())


@pytest.mark.parametrize("vocabulary", [5, 256, 50_257, 65_600, 128_256, 262_144, 1_000_000])
@pytest.mark.parametrize("written", ID_TYPES)
def test_a_file_is_read_as_its_own_type_and_refused_as_any_other(tmp_path, vocabulary, written):
    ids = zipf(min(vocabulary, np.iinfo(written).max), 2 * PASSAGE)
    for name in ("train.bin", "val.bin"):
        ids.astype(written).tofile(tmp_path / name)
    for named in ID_TYPES:
        if np.dtype(named).itemsize == np.dtype(written).itemsize:
            assert list(Corpus.read(tmp_path, named).train) == ids.tolist()
        else:
            with pytest.raises(SetupError, match=f"read as {named}.*corpus_dtype="):
                Corpus.read(tmp_path, named)


def test_a_negative_id_is_refused(tmp_path):
    np.array([5, -100, 7] * 20, dtype="<i4").tofile(tmp_path / "train.bin")
    with pytest.raises(SetupError, match="has the id -100"):
        Corpus.read(tmp_path, "int32")


@pytest.mark.slow
def test_ids_above_16_bits_reach_the_workers(tmp_path):
    book = Corpus.default()
    wide = (tuple(1000 * token for token in part) for part in (book.train, book.validation))
    Corpus(*wide).write(tmp_path / "text")
    options = ("--target-option=corpus=text", "--target-option=corpus_dtype=uint32")
    chosen = ("--truestep-level=full", "-k", "convergence and gpt_text-fp32")
    run = run_suites(tmp_path, "--target=cpu:eager", *options, *chosen)
    assert list(run.verdicts.values()) == ["passed"], run.output
    assert f"{len(book.vocabulary)} different ids up to 122000" in run.output


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    with pytest.raises(SetupError, match="is not a folder; give the one that holds"):
        Corpus.read(write(tmp_path, IDS, IDS) / "train.bin")
