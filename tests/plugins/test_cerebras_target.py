"""The `cerebras` target on the real SDK. Every address here is on loopback."""

import json
import re
import socket
import subprocess

import pytest
from driving import ROOT, SUPPORT, environment, run_suites
from environments import interpreter
from testbed.cerebras_faults import FAULTS, plant
from testbed.cerebras_sdk import NO_SITE, quicken

from truestep_cerebras import plugin
from truestep_cerebras.settings import CLUSTER_OPTIONS

HELPERS = SUPPORT / "testbed" / "cerebras_sdk.py"

pytestmark = pytest.mark.environment


@pytest.fixture
def python():
    return interpreter("cerebras-env")


@pytest.fixture
def run(python, tmp_path):
    def run(*arguments, **options):
        words = [f"--target-option={key}={value}" for key, value in options.items()]
        env = environment(tmp_path, **NO_SITE)
        target = ("--target=cerebras", f"--target-python={python}")
        return run_suites(tmp_path, *target, *words, *arguments, env=env)

    return run


@pytest.fixture
def in_sdk(python, tmp_path):
    def in_sdk(*words):
        env = environment(ROOT / "harness", ROOT / "plugins", **NO_SITE)
        output = subprocess.check_output([python, HELPERS, *words], cwd=tmp_path, env=env)
        return json.loads(output.splitlines()[-1])

    return in_sdk


@pytest.fixture
def cluster(python, tmp_path):
    """Its address, and a function that gives it settings and returns the calls that it got."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [python, HELPERS.with_name("cerebras_cluster.py")]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(**NO_SITE), **pipes) as server:

        def tell(**settings):
            print(json.dumps(settings), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        address = server.stdout.readline().strip()
        assert address.startswith("localhost:")
        tell(refusal="no quota")
        yield address, tell


def test_every_check_of_the_plugin_fails_on_its_planted_fault(run, tmp_path):
    """The first is sparsity that is applied to the model and not to the optimizer."""
    plant(tmp_path)
    outcome = run("-k", " or ".join(check for check, _, _ in FAULTS))
    assert outcome.status == 1, outcome.output
    for check, words, _ in FAULTS:
        case = outcome.case(check)
        assert case["outcome"] == "failed", case
        assert words in case["reason"], case["reason"]
    assert "the step does not lower" in outcome.output
    checks = (file.read_text() for file in plugin.truestep_checks())
    names = {name for source in checks for name in re.findall(r"def (test_\w+)", source)}
    # These four fail on the SDK's own faults, or on a cluster's refusal, below.
    names -= {"test_trap", "test_a_failed_lowering_raises", "test_the_step_compiles"}
    names -= {"test_a_weight_detaches"}
    assert not [n for n in names if not any(n.startswith(c.split("[")[0]) for c, _, _ in FAULTS)]


def test_outputs_say_what_ran_and_the_false_pass_is_seen(run):
    outcome = run("--truestep-level=full", "-k", "traps or (evaluation_lowers and probe)")
    assert outcome.status == 0, outcome.output
    (target,) = outcome.results["targets"]
    assert (target["backend"], target["hardware"]) == ("cpu_backend", False)
    assert "the SDK's CPU backend" in outcome.output.splitlines()[-1]
    assert "a step lowers to Cerebras's IR (validate-only, offline)" in outcome.output
    assert outcome.case("lowering::")["outcome"] == "passed"
    assert [c["outcome"] for c in outcome.cases if c["suite"] == "traps"] == ["known"] * 8


LACKING = """
from truestep_cerebras.checks.common import in_mode
from truestep.testing import cases

@cases(lambda scope: [in_mode(scope, "validate_only", "kernel_vision")])
def test_upsampling(device, spec):
    device.train(spec, steps=1)
"""


def test_an_operator_that_the_sdk_lacks_makes_a_job_unsupported(run, tmp_path):
    (tmp_path / "test_lacking.py").write_text(LACKING)
    (case,) = run("test_lacking.py", "-k", "test_upsampling and rehearsal").cases
    reason = "the SDK cannot lower this step's aten::upsample_bilinear2d"
    assert (case["outcome"], case["reason"]) == ("unsupported", reason)


def test_each_known_failure_has_a_script_that_shows_it(in_sdk):
    (listed,) = plugin.truestep_known_failures()
    scripts = re.findall(r'script = "(\S+/cerebras_\S+)"', listed.read_text())
    assert {ROOT / s for s in scripts} == set(ROOT.glob("examples/faults/cerebras_*"))
    lines = in_sdk("scripts", *(ROOT / script for script in scripts))
    assert all(line.startswith("FAULT") for line in lines.values()), lines


def test_every_field_of_the_sdks_cluster_config_is_an_option_that_arrives(in_sdk, tmp_path):
    (tmp_path / "cert").touch()
    options = {
        **dict.fromkeys((option.name for option in CLUSTER_OPTIONS), "3"),
        **dict.fromkeys(("automount", "mount_all", "disable_mount_check"), "false"),
        **dict.fromkeys(("mount_dirs", "python_paths"), str(tmp_path)),
        "disable_version_check": "true",
        "mgmt_address": "127.0.0.1:9",
        "credentials_path": "cert",
        "job_labels": "a=b, c=d",
        "job_priority": "p3",
        "notifications": '[{"mailto": ["me@example.com"]}]',
    }
    changed = in_sdk("fields", json.dumps(options))
    assert changed == {option.name: True for option in CLUSTER_OPTIONS}


def test_a_clusters_input_workers_share_out_rows_and_steps(in_sdk):
    assert in_sdk("streams") == [
        [[[30, 31, 32], [50, 51, 52]], 7],
        [[[40, 41, 42], [60, 61, 62]], 7],
        [[[33, 34], [53, 54]], 7],
        [[[43, 44], [63, 64]], 7],
    ]


def test_compile_only_asks_the_given_cluster_and_takes_no_step(run, cluster):
    address, calls = cluster
    chosen = "(compiles and probe) or test_gradients"
    outcome = run("-k", chosen, mgmt_address=address, compile_only="true")
    compiled = outcome.case("compiling::")
    assert compiled["outcome"] == "failed", outcome.output
    assert re.search("the step does not compile.*no quota", compiled["reason"], re.DOTALL)
    assert {c["outcome"] for c in outcome.cases if c is not compiled} == {"unsupported"}
    (target,) = outcome.results["targets"]
    assert (target["backend"], target["hardware"]) == ("compile_only", False)
    assert calls()


def test_validate_only_leaves_a_given_cluster_alone(run, cluster):
    address, calls = cluster
    outcome = run("-k", "test_settings_reach", mgmt_address=address, compile_only="true")
    assert outcome.status == 0, outcome.output
    assert not calls()


def test_a_cluster_that_refuses_stops_the_run_with_its_message(run, cluster):
    address, calls = cluster
    outcome = run("-k", "test_gradients", mgmt_address=address)
    assert outcome.status != 0
    assert "no quota" in outcome.output
    assert "passed" not in outcome.verdicts.values()
    assert "ran on a wafer" not in outcome.output
    assert len(calls()) == 1


def test_a_cluster_trains_with_one_image_and_shows_the_batchnorm_fault(run, cluster, tmp_path):
    """The SDK's own CSX backend and clients, with the traced step run on the CPU."""
    address, tell = cluster
    tell(volumes=[str(tmp_path)])
    quicken(tmp_path)
    outcome = run("-k", "test_buffers or (test_gradients and gpt_unit)", mgmt_address=address)
    assert outcome.case("test_gradients")["outcome"] == "passed", outcome.output
    assert outcome.case("test_buffers")["outcome"] == "known", outcome.output
    calls = tell()
    assert (calls.count("InitImageBuildJob"), calls.count("JOB_STATUS_SUCCEEDED")) == (1, 3)
    job = {"image": "img", "mounts": [str(tmp_path)]}
    # The preflight, the unit-scaled GPT, and then the model with BatchNorm.
    jobs = [entry for tiles in (True, True, False) for entry in ({"tiles": tiles}, job)]
    assert [call for call in calls if isinstance(call, dict)] == jobs


def test_a_work_folder_off_the_volumes_stops_the_run_before_any_job(run, cluster):
    address, tell = cluster
    tell(volumes=["/shared"])
    outcome = run("-k", "test_gradients", mgmt_address=address)
    assert outcome.status != 0
    assert "none of its volumes (/shared); give one there as --truestep-workdir" in outcome.output
    assert "Traceback" not in outcome.output
    assert not [call for call in tell() if call.startswith("Init")]


def test_a_dead_address_is_named(run):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        outcome = run("-k", "test_gradients", mgmt_address=address)
    assert outcome.status != 0
    assert f"the cluster at {address} cannot be reached" in outcome.output
    assert "Traceback" not in outcome.output
