"""The `cerebras` target's options, and what it says without its SDK."""

import pytest
from driving import run_suites

from truestep import RunSpec, SetupError
from truestep.runs.running.workdir import new_run_folder
from truestep_cerebras.plugin import truestep_configs


@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("mgmt_address", "localhost", "HOST:PORT"),
        ("mgmt_address", "", "HOST:PORT"),
        ("mgmt_address", "localhost:99999", "HOST:PORT"),
        ("mgmt_address", "local host:9", "HOST:PORT"),
        ("mgmt_namespace", "", "give a value"),
        ("max_wgt_servers", "-1", "a whole number"),
        ("micro_batch_size", "0", "auto, none or a number"),
        ("notifications", "me@example.com", "a list in JSON"),
        ("compile_only", "true", "mgmt_address=HOST:PORT"),
    ],
)
def test_a_bad_option_names_itself_and_the_cure(name, value, cure):
    with pytest.raises(SetupError, match=f"{name}.*{cure}"):
        truestep_configs({name: value})


def test_only_an_address_leads_to_a_cluster():
    assert truestep_configs({"num_csx": "2", "mgmt_namespace": "ours"}) is None
    (config,) = truestep_configs({"mgmt_address": "127.0.0.1:9"})
    assert config.name == "appliance"
    assert not config.has("gradients")
    assert config.fixed["one_shape"]


def test_a_batch_too_small_for_the_cluster_is_refused_with_the_cure():
    options = {"mgmt_address": "127.0.0.1:9", "num_csx": "2", "micro_batch_size": "3"}
    (config,) = truestep_configs(options)
    assert "batch=6" in config.refuse(RunSpec(micro_batch=2))
    assert config.refuse(RunSpec(micro_batch=6)) is None


def test_without_the_sdk_the_error_gives_the_commands(tmp_path):
    outcome = run_suites(
        tmp_path, "--target=cerebras", "-k", "test_gradients and gpt-fp32 and eager"
    )
    assert outcome.status != 0
    assert "cerebras-pytorch is not installed" in outcome.output
    assert "`make cerebras`" in outcome.output
    assert "pip install cerebras-pytorch==2.10.0" in outcome.output
    assert "Traceback" not in outcome.output


@pytest.mark.parametrize(("runs", "run"), [(0o755, 0o711), (0o750, 0o710), (0o700, 0o700)])
def test_a_cluster_may_pass_through_a_runs_folder_as_through_its_parent(tmp_path, runs, run):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs").chmod(runs)
    assert new_run_folder(tmp_path, is_mounted=True).stat().st_mode & 0o777 == run
    assert new_run_folder(tmp_path).stat().st_mode & 0o777 == 0o700
