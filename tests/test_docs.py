"""The docs' commands run, their code is the examples' own, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nights
import pytest
from driving import ROOT, TESTBED, command, environment, run_suites
from environments import require_slurm

PAGES = [ROOT / "README.md", ROOT / "DEVELOPERS.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))
# A device, a cluster, or an environment that `make quick` and test_python38.py try.
NEEDS_MORE = r"gpu|hardware|launcher|mgmt_address|--tx|scripts/|truestep targets"
ONE_CASE = "-k 'test_gradients and gpt-fp32'"
ACROSS = "-k 'zero1 and awkward and (another_release or test_gradients)'"
# Commands that build on each other, in order. Each has the options that cut it short, and what it
# must then print.
STORIES = {
    "plugin": {
        "truestep new-plugin npu": ("", "Wrote truestep-npu/"),
        "pip install --editable ./truestep-npu": ("--no-build-isolation", "installed truestep-npu"),
        "truestep run --target npu": (ONE_CASE, "1 passed"),
        "truestep targets npu": ("", "runs on plain PyTorch"),
        "truestep selftest --target npu": ("--fault summed", "1 of 1 faults caught"),
    },
    "selftest": {
        "truestep selftest --target ipu": ("--fault last_only", "1 of 1 faults caught"),
        "truestep selftest --target ipu --fault summed": ("", "1 of 1 faults caught"),
    },
    "upgrade": {
        "truestep run --target deepspeed --truestep-json old.json --truestep-save-to kept": (
            ACROSS,
            "2 passed",
        ),
        "pip install --upgrade deepspeed": ("--dry-run", "already satisfied: deepspeed"),
        "truestep run --target deepspeed --truestep-json new.json --truestep-resume-from kept": (
            ACROSS,
            "resumed checkpoints that were saved under",
        ),
        "truestep compare old.json new.json": ("", "0 broke"),
    },
}
# These need something first, and each has a test below.
SCRIPTS = r"truestep (watch|guard)"
BUNDLES, ACCEPT, SLURM = r"truestep (judge|pack) ", r"truestep accept", r"sudo scripts/with-slurm"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


COMMANDS = dict.fromkeys(
    " ".join(re.sub(r"\s+#.*", "", line).split())
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.replace("\\\n", " ").splitlines()
)


TOLD = {line for story in STORIES.values() for line in story}
ON_THEIR_OWN = [
    line
    for line in COMMANDS
    if line not in TOLD and not re.match(f"make |{SCRIPTS}|{BUNDLES}|{ACCEPT}|{SLURM}", line)
]


def documented(pattern):
    lines = [line for line in COMMANDS if re.match(pattern, line)]
    assert lines, f"no command in the docs matches {pattern}"
    return lines


def runnable():
    """Once each, and not those with which a longer one begins."""
    lines = [line for line in ON_THEIR_OWN if not re.search(NEEDS_MORE, line)]
    alike = {line.replace("pytest suites/", "truestep run"): line for line in lines}
    return [
        line
        for words, line in alike.items()
        if not any(other.startswith(f"{words} ") for other in (*alike, *TOLD))
    ]


@pytest.fixture
def site(tmp_path):
    """A user's folder, with what the commands name in place of the real thing."""
    (tmp_path / "ds_config.json").write_text('{"zero_optimization": {"stage": 2}}')
    (tmp_path / "srun").symlink_to("/usr/bin/env")
    for name in ("suites", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


def typed(site, line, status=0):
    """The output of a line. pip installs under `site`, and from no index."""
    line = re.sub(r'"\$\(scripts/\S+\)"|~/poplar-venv/bin/python|VENV', sys.executable, line)
    line = re.sub(r"(--truestep-workdir) \S+", r"\1 work", line.replace("HOST:PORT", "127.0.0.1:9"))
    line = re.sub(r"--dist load|--tx \S+", "", line)
    prefix = site / "installed"
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # Python reads no .pth file on PYTHONPATH, which is how pip lists an editable package.
    editable = [path for file in packages.glob("*.pth") for path in file.read_text().splitlines()]
    path = f"{site}:{Path(sys.executable).parent}:/usr/bin:/bin"
    env = environment(packages, *editable, PATH=path, PIP_PREFIX=str(prefix), PIP_NO_INDEX="1")
    done = command(site, *shlex.split(line), env=env)
    assert done.status == status, done.output
    return done.output


@pytest.mark.parametrize("line", documented("truestep watch"))
def test_watch_takes_the_options_and_starts_the_command(line, site):
    """test_watch_command.py runs such commands on a real script."""
    (site / "torchrun").symlink_to("/bin/true")
    assert "NOT JUDGED: the command" in typed(site, line, status=3)


@pytest.mark.parametrize("line", documented("truestep guard"))
def test_guard_takes_the_options_and_gives_the_jobs_status(line, site):
    (site / "train.py").write_text("raise SystemExit(7)")
    (site / "torchrun").write_text("#!/bin/sh\nexit 7")
    (site / "torchrun").chmod(0o755)
    assert "NOT JUDGED" in typed(site, line, status=7)


@pytest.mark.parametrize("line", documented("make "))
def test_make_has_the_target(line):
    assert subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, stdout=-3).returncode == 0


@pytest.mark.parametrize("line", [line for line in ON_THEIR_OWN if line not in runnable()])
def test_a_command_plans_its_cases(site, line):
    flag = "--no-probe" if "truestep targets" in line else "--truestep-plan"
    assert re.search(r"\d+ cases|workloads", typed(site, f"{line} {flag}"))


@pytest.mark.slow
@pytest.mark.parametrize("line", runnable())
def test_a_command_runs_a_case_of_each_target(site, line):
    line = re.sub(r"(--truestep-soak) \S+", r"\1 2s", line)
    plan = typed(site, f"{line} --truestep-plan")
    cases = re.findall(r"^((?:loss_match|damage)::\w+\[(\w+):\S+)$", plan, re.MULTILINE)
    cases = cases or re.findall(r"^(\w+::\w+\[(\w+):\S+)$", plan, re.MULTILINE)
    first = {target: case for case, target in reversed(cases)}
    chosen = shlex.join(f"--truestep-case={case}" for case in first.values())
    assert f"{len(first)} passed" in typed(site, f"{line} {chosen}")


@pytest.mark.slow
@pytest.mark.parametrize("story", STORIES)
def test_commands_that_build_on_each_other_run(site, story):
    for line, (shorter, says) in STORIES[story].items():
        assert line in COMMANDS
        assert says in typed(site, f"{line} {shorter}")


def test_the_commands_for_a_bundle_run(site):
    failed = run_suites(site, *TESTBED, "--target=faulty:summed", *shlex.split(ONE_CASE))
    case = failed.case("gpt-fp32-sgd-acc3]")
    shutil.copy(site / case["bundle"], site / "BUNDLE.zip")
    for line in documented(BUNDLES):
        if line.startswith("truestep judge"):
            assert case["reason"] in typed(site, line, status=1)
        else:
            assert "holds its tensors" in typed(site, line)


def test_the_command_that_accepts_a_slowdown_runs(site):
    speeds = [100] * 6 + [80] * 6
    nights.store(site / "truestep-history", *(nights.run(nights.benchmark(s)) for s in speeds))
    (line,) = documented(ACCEPT)
    assert typed(site, line).startswith(f"accepted {nights.BENCHMARK}")


@pytest.mark.slurm
def test_the_command_for_a_private_slurm_runs(site):
    require_slurm()
    (line,) = documented(SLURM)
    (site / "scripts").symlink_to(ROOT / "scripts")
    (site / ".venv").symlink_to(sys.prefix)
    words = shlex.split(f"{line.removeprefix('sudo ')} {ONE_CASE}")
    env = environment(cold=True)
    done = subprocess.run(words, cwd=site, env=env, capture_output=True, text=True)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout + done.stderr


def test_the_tutorial_prints_what_it_shows_before_and_after_its_mend(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    source = (ROOT / "examples/tutorial/model.py").read_text()
    (diff,) = blocks(page, "diff")
    wrong, right = (line[1:] for line in diff.splitlines())
    assert source.count(wrong) == 1
    steps = zip((source, source.replace(wrong, right)), blocks(page, "console"), (1, 0))
    for model, block, status in steps:
        (tmp_path / "model.py").write_text(model)
        line, *shown = block.replace("x86_64", "...").splitlines()
        printed = pytest.LineMatcher(typed(tmp_path, line.removeprefix("$ "), status).splitlines())
        printed.re_match_lines(
            [".*".join(map(re.escape, text.split("..."))) + "$" for text in shown if text != "..."]
        )
    assert status == 0


@pytest.mark.parametrize("guide", ["plugins", "tutorial"])
def test_the_guides_code_is_the_examples_own(guide):
    files = [*(ROOT / "examples").rglob("*.py"), *(ROOT / "examples").rglob("*.toml")]
    files.append(ROOT / "plugins/truestep_torch/trainer.py")
    files.append(ROOT / "plugins/truestep_deepspeed/imitations.py")
    for language in ("python", "toml"):
        for block in blocks(ROOT / "docs" / f"{guide}.md", language):
            lines = "\n".join(line.strip() for line in block.splitlines())
            texts = ("\n".join(map(str.strip, f.read_text().splitlines())) for f in files)
            assert any(lines in text for text in texts), block


@pytest.mark.parametrize(
    ("script", "page"),
    [("hook-reference", "hooks"), ("names-page", "names"), ("known-faults-page", "known-faults")],
)
def test_a_page_that_is_written_from_the_source_is_current(script, page):
    written = subprocess.check_output([sys.executable, ROOT / "scripts" / script], text=True)
    assert (ROOT / "docs" / f"{page}.md").read_text() == written, f"run scripts/{script}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text().partition("## Docs")[2])
    assert {ROOT / path for path in listed} == set(PAGES[1:])


def test_the_manual_stays_short():
    manual = [page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md")]
    assert len(manual) <= 22
    assert sum(len(text.split()) for text in manual) <= 36_000


def test_the_pages_that_the_source_names_exist():
    folders = ("benchmarks", "examples", "harness", "plugins", "scripts", "suites")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    texts = (file.read_bytes() for file in files if "__pycache__" not in file.parts)
    named = {name.decode() for text in texts for name in re.findall(rb"docs/[\w-]+\.md", text)}
    assert named
    assert not {name for name in named if not (ROOT / name).exists()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
