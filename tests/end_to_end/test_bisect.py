"""The guide's `git bisect run` finds the commit that broke a case, past those it cannot judge."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from driving import ROOT, environment

PLUGIN = """
from truestep import Config, Target, hookimpl

@hookimpl
def truestep_targets():
    return [Target("npu", "ours", "npu_trainer:Npu", (Config("eager", from_stack=("gradients",)),))]
"""
# It keeps what it has compiled under a key that leaves its own code out, as real stacks do.
TRAINER = """
from truestep_torch.trainer import TorchTrainer

class Npu(TorchTrainer):
    def forward(self, inputs):
        if not (built := self.context.cache / "graph").exists():
            built.write_text(str({scale}))
        return super().forward(inputs) * float(built.read_text())
"""
HISTORY = ["1.0", "1.0", "1/0", "unbuilt", "1.0", "1.5", "1.5"]
SCRIPT = ROOT / "examples/bisect_case.py"


@pytest.mark.slow
def test_the_guides_commands_find_the_first_bad_commit(tmp_path):
    (repository := tmp_path / "stack").mkdir()
    shutil.copy(SCRIPT, tmp_path)
    who = {
        f"GIT_{role}_{key}": "t" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
    }
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = environment(repository, PATH=path, GIT_CONFIG_GLOBAL=os.devnull, **who)

    def shell(line):
        done = subprocess.run(line, shell=True, cwd=repository, env=env, capture_output=True)
        assert done.returncode == 0, done
        return done.stdout.decode()

    shell("git init --quiet")
    (repository / "npu_plugin.py").write_text(PLUGIN)
    for number, scale in enumerate(HISTORY):
        (repository / "npu_trainer.py").write_text(TRAINER.format(scale=scale))
        (repository / "Makefile").write_text(f"install:\n\t{str(scale != 'unbuilt').lower()}\n")
        shell(f"git add . && git commit --quiet --allow-empty -m 'change {number}'")
    shell(f"git tag v1.4 HEAD~{len(HISTORY) - 1}")
    guide = (ROOT / "docs/regressions.md").read_text()
    (block,) = re.findall(r"^```bash\n(git bisect .*?)^```", guide, re.MULTILINE | re.DOTALL)
    block = block.replace("~/", shlex.quote(f"{tmp_path}/"))
    block = block.replace("--target npu", "--target npu --truestep-plugin npu_plugin")
    said = shell(block)
    assert re.search(r"is the first bad commit\n(?:.*\n){4}\s*change 5", said), said
    for line in ("skipped: it does not build", "good: passed", "bad: failed"):
        assert f"bisect_case: {line}" in said
    script = block.partition("git bisect run ")[2].partition("\ngit bisect reset")[0]
    crashed = shell(f"git checkout --quiet HEAD~4; {script}; echo $?")
    assert crashed.endswith("bisect_case: skipped: error\n125\n")


def test_a_mistyped_option_stops_the_search_and_marks_no_commit(tmp_path):
    words = [sys.executable, SCRIPT, "--bad", "slow", "a::case"]
    assert subprocess.run(words, cwd=tmp_path, capture_output=True).returncode == 128
