"""The parts of scenario E, the appliance runner, that the general suites do not have."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, Scope, assert_gradients_match, cases
from truestep_cerebras.checks.common import expect, in_mode, look, submit


def one_small_run(scope: Scope) -> list[RunSpec]:
    spec = scope.shape(RunSpec("probe", optimizer="adamw"))
    return [spec] if scope.config.name in ("rehearsal", "appliance") else []


small = cases(one_small_run, labels=False)


@small
def test_checkpoints_are_hdf5_and_plain_ones_load(device: Device, spec: RunSpec) -> None:
    """Scenario E2."""
    seen = look(device, spec, "formats")
    expect(device, spec, "save", seen, {"signature": "HDF"})
    expect(device, spec, "activity", seen, {"differed before the load": True})
    expect(device, spec, "load", seen, {"differ after the load": []})


@small
def test_an_interrupted_save_is_incomplete(device: Device, spec: RunSpec) -> None:
    """Scenario E4."""
    seen = look(device, spec, "interrupted_save")
    expect(device, spec, "activity", seen, {"left a part": True})
    expect(device, spec, "save", seen, {"listed": ["step_1"], "parts that load": []})


@small
def test_temporary_state_is_removed(device: Device, spec: RunSpec) -> None:
    """Scenario E4."""
    expect(device, spec, "save", look(device, spec, "short_run", steps=2), {"left": []})


@small
def test_the_loss_is_fetched_at_its_interval(device: Device, spec: RunSpec) -> None:
    """Scenario E6."""
    seen = look(device, spec, "short_run", steps=6, loss_interval="3")
    expect(device, spec, "activity", seen, {"fetched": [3, 6]})


def validated(scope: Scope) -> list[RunSpec]:
    return [] if scope.config.name == "eager" else [in_mode(scope, "validate_only", "probe")]


@cases(validated, labels=False)
def test_settings_reach_the_sdk(device: Device, spec: RunSpec) -> None:
    """Scenarios E6 and E7, in validate-only. None of these values is the SDK's default."""
    options = {"precision_level": "2", "micro_batch_size": "1", "mgmt_namespace": "truestep"}
    options.update(job_labels="owner=truestep", job_time_sec="77")
    seen = submit(device, spec, "lower", **options)
    cluster = seen.pop("cluster")
    seen["mounted"] = {seen["folder"], seen["code"]} <= set(cluster["mount_dirs"])
    right = {
        "precision_level": 2,
        "micro_batch_size": 1,
        "mgmt_address": "127.0.0.1:9",
        "mgmt_namespace": "truestep",
        "job_labels": ["owner=truestep"],
        "job_time_sec": 77,
        "mounted": True,
    }
    expect(device, spec, "activity", {**seen, **cluster}, right)


@small
def test_the_input_function_runs_elsewhere(device: Device, spec: RunSpec) -> None:
    """Scenario E7."""
    seen = look(device, spec, "input_elsewhere")
    expect(device, spec, "load", seen, {"error": [], "read": seen["written"]})


def apart(scope: Scope) -> list[RunSpec]:
    spec = scope.shape(RunSpec("gpt")).with_variant("mode", "cpu")
    return [spec] if scope.config.name == "rehearsal" else []


@cases(apart, labels=False)
def test_a_job_trains_in_its_own_process(device: Device, spec: RunSpec) -> None:
    """As every job on a cluster does. The rehearsal's other jobs share the worker's, for speed."""
    assert_gradients_match(device.train(spec, steps=3))
