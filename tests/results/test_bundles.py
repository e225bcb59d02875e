"""A failure's bundle is judged again without the device, and is trusted with nothing."""

import json
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from driving import ROOT, TESTBED, environment, run_suites

from truestep.cli import main
from truestep.results.storage import bundle
from truestep.results.storage.secrets import Secrets

OWN = f"{ROOT / 'examples' / 'own_model' / 'models.py'}:classifier"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs at once in one work folder, on CI, where pytest prints the most."""
    folder = tmp_path_factory.mktemp("bundles")
    chosen = (
        "summed and test_gradients and (gpt-fp32-sgd or awkward or gpt_unit)"
        " or awkward and (optimizer_lost and continues or overwrites and two_saves)"
    )
    targets = [f"--target=faulty:{name}" for name in ("summed", "optimizer_lost", "overwrites")]
    own = (targets[0], f"--workload={OWN}", "-k", "test_gradients and fp32-sgd")

    def run(name, arguments):
        (folder / name).mkdir()
        words = (*TESTBED, f"--truestep-workdir={folder}", *arguments)
        return run_suites(folder / name, *words, env=environment(CI="true"))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, ("built_in", "own"), ((*targets, "-k", chosen), own)))


@pytest.fixture
def summed(runs):
    return runs[0].case("summed-gpt-fp32-sgd")


def judge(capsys, *words):
    status = main(["judge", *map(str, words)])
    return status, "".join(capsys.readouterr())


def rewritten(source, path, change):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    parsed = {name: json.loads(data) for name, data in members.items() if name.endswith(".json")}
    members.update(parsed)
    change(members, parsed["bundle.json"], next(v for k, v in parsed.items() if "trace" in k))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data if isinstance(data, bytes) else json.dumps(data))
    return path


@pytest.mark.parametrize("parts", [("summed-gpt-fp32-sgd",), ("continues", "optimizer_lost")])
def test_it_gives_the_same_diagnosis_elsewhere(runs, tmp_path, capsys, parts):
    case = runs[0].case(*parts)
    status, output = judge(capsys, shutil.copy(case["bundle"], tmp_path / "mailed.zip"))
    assert (status, "likely cause" in case["reason"]) == (1, True)
    assert output.endswith(f"judged again:\n{case['reason']}\n")
    assert re.search(r"recorded: faulty runs on .*torch \d", output)
    with zipfile.ZipFile(case["bundle"]) as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "safetensors"}


def test_the_verdict_comes_from_the_tensors(summed, tmp_path, capsys):
    def ask_of_updates(members, manifest, trace):
        manifest["check"].update(check="truestep.reference.updates:judge_updates", settings={})

    status, output = judge(capsys, rewritten(summed["bundle"], tmp_path / "b.zip", ask_of_updates))
    assert (status, "nothing differs" in output) == (0, True)


def test_a_check_that_watches_the_device_is_only_quoted(runs, capsys):
    case = runs[0].case("two_saves", "overwrites")
    status, output = judge(capsys, case["bundle"])
    assert status == 1
    assert "not judged again" in output
    assert case["reason"] in output


def test_an_own_model_must_be_named(runs, capsys):
    case = runs[1].cases[0]
    status, output = judge(capsys, case["bundle"])
    assert (status, "with --workload" in output) == (4, True)
    status, output = judge(capsys, case["bundle"], "--workload", OWN)
    assert (status, case["reason"] in output) == (1, True)


def test_failures_with_one_cause_are_shown_once(runs):
    output = runs[0].output
    assert "3 cases failed on faulty; likely cause:" in output
    assert len(re.findall(r"^  bundle: \S+\.zip$", output, re.MULTILINE)) == 3
    assert "2 repeats are not shown" in output
    assert " 5 failed" in output


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda f, m, t: f.update({"../outside.json": b"1"}), "is no part of a trace"),
        (lambda f, m, t: f.update({"3/export/pytorch_model.bin": b""}), "is no part of a trace"),
        (lambda f, m, t: f.update({"3/big.safetensors": bytes(200 << 20)}), "times its size"),
        (lambda f, m, t: f.pop("bundle.json"), "no readable bundle.json"),
        (lambda f, m, t: m.update(format=2), "upgrade truestep"),
        (lambda f, m, t: m.update(backend=None), "not as truestep writes them"),
        (lambda f, m, t: m["check"].update(check="os:getcwd"), "not one of truestep's checks"),
        (lambda f, m, t: m["check"]["traces"][0].update(folder=".."), "not a plain name"),
        (lambda f, m, t: t["states"].update({"../x": {"step": 0}}), "not a plain name"),
        (lambda f, m, t: t.update(resumed_from="/tmp"), "not a plain name"),
        (lambda f, m, t: t["workload"].update(name="x", factory="os:getcwd"), "--workload"),
        (lambda f, m, t: t["spec"].update(optimizer_class="3/repeat_a.py:A"), "--optimizer"),
    ],
)
def test_a_bundle_that_oversteps_is_refused(summed, tmp_path, capsys, change, says):
    def without_tensors(members, manifest, trace):
        for name in [name for name in members if name.endswith(".safetensors")]:
            del members[name]
        change(members, manifest, trace)

    status, output = judge(capsys, rewritten(summed["bundle"], tmp_path / "b.zip", without_tensors))
    assert (status, len(output.splitlines())) == (4, 1)
    assert says in output


def test_a_large_failure_is_not_stored_twice(summed, tmp_path, capsys, monkeypatch):
    kept = shutil.copytree(summed["bundle"].removesuffix(".zip"), tmp_path / "kept")
    with bundle.Bundle(tmp_path / summed["bundle"]) as whole:
        manifest = whole.manifest
    monkeypatch.setattr(bundle, "_PACKED_UNASKED_BYTES", 1000)
    assert "truestep pack" in bundle.write_bundle(kept, manifest, Secrets())
    thin = tmp_path / "kept.zip"
    assert thin.stat().st_size < 100_000
    assert summed["reason"] in judge(capsys, thin)[1]
    assert "run `truestep pack`" in judge(capsys, shutil.copy(thin, tmp_path / "alone.zip"))[1]
    assert main(["pack", str(thin)]) == 0
    with zipfile.ZipFile(thin) as packed, zipfile.ZipFile(summed["bundle"]) as original:
        assert packed.namelist() == original.namelist()
