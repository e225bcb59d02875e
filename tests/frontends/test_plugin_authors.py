"""From `new-plugin` to a green run, and what an author is told of each mistake."""

import shlex
import subprocess
import sys

import pytest
from driving import command, environment, run_suites
from testbed.slips_plugin import SLIPS


@pytest.fixture(scope="module")
def slips(tmp_path_factory):
    targets = [f"--target={name}" for name in SLIPS]
    wanted = " or ".join(
        f"({check}[{name}- and {spec})" for name, (check, spec, _) in SLIPS.items()
    )
    targets.append("--target=slip:healthy")
    wanted += " or (test_gradients[slip:healthy- and gpt-fp32)"
    plugin = "--truestep-plugin=testbed.slips_plugin"
    return run_suites(tmp_path_factory.mktemp("slips"), plugin, *targets, "-k", wanted)


@pytest.mark.parametrize("name", SLIPS)
@pytest.mark.slow
def test_a_mistake_gets_a_message_that_says_what_to_change(slips, name):
    case = slips.case(f"[{name}-")
    assert case["outcome"] in ("failed", "error")
    assert SLIPS[name][2] in case["reason"]
    assert "Traceback" not in case["reason"]


@pytest.mark.slow
def test_a_new_plugin_installs_and_passes_as_generated(tmp_path):
    made = command(tmp_path, "truestep", "new-plugin", "Acme-NPU")
    assert "truestep run --target acme_npu" in made.output
    project, site = tmp_path / "truestep-acme-npu", tmp_path / "site"
    install = ["pip", "install", "--quiet", "--no-build-isolation", "--target", site, project]
    assert command(tmp_path, *install).status == 0
    env = environment(site)
    run = run_suites(tmp_path, "--target=acme_npu", "-k", "not (pretraining or every_op)", env=env)
    assert run.status == 0, run.output
    assert set(run.verdicts.values()) == {"passed", "unsupported"}
    assert run.output.splitlines()[-1].endswith("no acme_npu device ran")
    assert "1 passed" in command(project, "pytest", env=env).output
    listed = command(tmp_path, "truestep", "targets", "acme_npu", "gpu", env=env).output
    assert "  runs on plain PyTorch on the CPU: no acme_npu device ran (python" in listed
    assert "recompute           the recompute suite" in listed
    assert "cannot run here: torch" in listed or "  runs on NVIDIA" in listed
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", project]
    assert subprocess.run(lint, capture_output=True).returncode == 0, shlex.join(map(str, lint))


@pytest.mark.parametrize(
    ("name", "says"),
    [("cpu", "is taken"), ("../up", "cannot name a target"), ("old", "exists already")],
)
def test_a_bad_name_writes_nothing(tmp_path, name, says):
    (tmp_path / "truestep-old").mkdir()
    made = command(tmp_path, "truestep", "new-plugin", name)
    assert (made.status, says in made.output) == (4, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["truestep-old"]
