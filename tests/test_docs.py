"""The docs' commands run, their code is the examples' own, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from driving import ROOT, SUITES, command, environment

PAGES = [ROOT / "README.md", ROOT / "DEVELOPERS.md", *sorted((ROOT / "docs").glob("*.md"))]
# Whole commands that other tests, or CI itself, run as they stand.
RUN_ELSEWHERE = {
    r"pip install --editable|truestep \S+ (--target )?npu": "test_plugin_authors",
    r"truestep compare|.*--truestep-resume-from|pip install --upgrade": "test_upgrades",
    r"truestep accept": "test_nightly",
    r"truestep (judge|pack)": "test_bundles",
    r"truestep selftest": "test_selftest",
    r"sudo scripts/with-slurm": "test_slurm",
}
# A device, a cluster, or an environment that `make quick` and test_python38.py try.
NEEDS_MORE = r"gpu|hardware|launcher|mgmt_address|--tx|scripts/|truestep targets"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


COMMANDS = dict.fromkeys(
    " ".join(re.sub(r"\s+#.*", "", line).split())
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A user's folder, with what the commands name in place of the real thing."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "ds_config.json").write_text('{"zero_optimization": {"stage": 2}}')
    (folder / "srun").symlink_to("/usr/bin/env")
    (folder / "suites").symlink_to(SUITES)
    (folder / "examples").symlink_to(ROOT / "examples")
    return folder


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs(site, line):
    """It plans its cases, and then runs one of each target unless it needs what is not here."""
    if owners := [test for pattern, test in RUN_ELSEWHERE.items() if re.match(pattern, line)]:
        assert (ROOT / "tests" / f"{owners[0]}.py").exists()
        return
    if line.startswith("make "):
        assert subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, stdout=-3).returncode == 0
        return
    can_run_here = not re.search(NEEDS_MORE, line)
    line = re.sub(r'"\$\(scripts/\S+\)"|~/poplar-venv/bin/python|VENV', sys.executable, line)
    line = re.sub(r"(--truestep-workdir) \S+", r"\1 work", line.replace("HOST:PORT", "127.0.0.1:9"))
    line = re.sub(r"--dist load|--tx \S+", "", line)
    words = [*shlex.split(line), "--no-probe" if "truestep targets" in line else "--truestep-plan"]
    env = environment(PATH=f"{site}:{Path(sys.executable).parent}:/usr/bin:/bin")
    done = command(site, *words, env=env)
    assert done.status == 0, done.output
    assert re.search(r"\d+ cases|workloads", done.output)
    if can_run_here:
        cases = re.findall(r"^((?:loss_match|damage)::\w+\[(\w+):\S+)$", done.output, re.MULTILINE)
        cases = cases or re.findall(r"^(\w+::\w+\[(\w+):\S+)$", done.output, re.MULTILINE)
        first = {target: case for case, target in reversed(cases)}
        ran = command(site, *words[:-1], *(f"--truestep-case={c}" for c in first.values()), env=env)
        assert (ran.status, f"{len(first)} passed" in ran.output) == (0, True), ran.output


def test_the_guides_code_is_the_examples_own():
    files = [*(ROOT / "examples").rglob("*.py"), *(ROOT / "examples").rglob("*.toml")]
    for language in ("python", "toml"):
        for block in blocks(ROOT / "docs" / "plugins.md", language):
            lines = "\n".join(line.strip() for line in block.splitlines())
            texts = ("\n".join(map(str.strip, f.read_text().splitlines())) for f in files)
            assert any(lines in text for text in texts), block


def test_the_hook_reference_is_current():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/hook-reference"], text=True)
    assert (ROOT / "docs" / "hooks.md").read_text() == written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
