"""Before a cluster's first job: the real SDK's clients, and a stand-in cluster on loopback."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from driving import ROOT, SUPPORT, environment
from environments import interpreter
from testbed.cerebras_sdk import NO_SITE, quicken

pytestmark = pytest.mark.environment


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    command = [interpreter("cerebras-env"), SUPPORT / "testbed" / "cerebras_sites.py"]
    quicken(folder := tmp_path_factory.mktemp("sites"))
    env = environment(folder, ROOT / "harness", ROOT / "plugins", cold=True, **NO_SITE)
    output = subprocess.check_output(command, cwd=folder, env=env)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ("no volume", "the work folder.*it has none.*--truestep-workdir"),
        ("mount_dirs", r"\(mount_dirs\), which is on none of its volumes.*move it there"),
        ("python_paths", "python_paths has .* add it to mount_dirs"),
        (
            "closed",
            r"may not pass through \S+/volume/me\. .*mount_dirs=\S+/volume, or .*chmod o\+x",
        ),
        ("full disk", "builds no images.*GB are free.*build the environment on one of"),
        ("other release", "semantic version 2.0.0.*Install the cluster's release"),
    ],
)
def test_what_is_out_of_reach_is_named_with_its_cure(seen, site, words):
    assert re.search(words, seen[site]["error"])


@pytest.mark.parametrize("site", ["image", "closed, mounted whole", "unchecked"])
def test_one_image_serves_every_job(seen, site):
    assert (seen[site]["image"], seen[site]["asked"], seen[site]["packages"]) == ("img", 1, "")


@pytest.mark.parametrize(
    ("site", "asked", "why", "folder"),
    [
        ("failed", 1, "failed to build an image in job build (no index in reach)", "venv"),
        ("slow", 1, "no image after 1 s (image_wait)", "cache"),
        ("unasked", 0, "image_wait is 0", "cache"),
    ],
)
def test_without_an_image_the_packages_are_mounted_from_a_volume(seen, site, asked, why, folder):
    packages = Path(seen[site]["packages"])
    assert (seen[site]["image"], seen[site]["asked"], packages.parent.name) == ("", asked, folder)
    assert why in seen[site]["note"]
    assert (packages / "module.py").exists()


def test_one_copy_serves_two_runs(seen):
    assert (seen["two runs"]["asked"], seen["two runs"]["copies"]) == (2, 1)


def test_a_volume_within_another_keeps_its_mount(seen):
    assert seen["nested"] == ["/a", "/a/b", "/c/d"]


def test_batchnorm_is_not_judged_on_a_split_batch(seen):
    assert all(re.match("Unsupported: BatchNorm.*leave out", said) for said in seen["split"])


def test_a_job_that_is_terminated_frees_the_wafer(seen):
    calls = seen["terminated"]["calls"]
    assert "JOB_STATUS_CANCELLED" in calls
    (job,) = [call for call in calls if isinstance(call, dict) and "mounts" in call]
    assert (job["image"], Path(job["mounts"][-1]).parent.name) == ("", "cache")
