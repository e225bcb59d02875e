"""Seeded properties of the comparison, the case ids and the file readers."""

import contextlib
import dataclasses
import json
import re

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from nights import record

from truestep import RunSpec, SetupError
from truestep.codec import decode, encode
from truestep.engine.measure.floors import Gauge
from truestep.optimizers import BUILT_IN as OPTIMIZERS
from truestep.results.report.compare import Comparison
from truestep.results.storage.bundle import Bundle
from truestep.results.storage.known import read_known_failures
from truestep.results.storage.records import OUTCOMES
from truestep.results.storage.results import read_results
from truestep.spec import PRECISIONS
from truestep.userfiles import read_user_file
from truestep_deepspeed.user_config import read_user_config

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 4)
    | st.floats()
    | st.sampled_from(["", " ", "auto"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)
SPECS = st.builds(
    RunSpec,
    workload=st.sampled_from(["gpt", "gpt_unit"]),
    precision=st.sampled_from(PRECISIONS),
    optimizer=st.sampled_from([optimizer.name for optimizer in OPTIMIZERS]),
    schedule=st.sampled_from(["constant", "cosine"]),
    clip=st.sampled_from([None, 0.05, 1000.0]),
    loss_scaling=st.sampled_from(["none", "static", "dynamic"]),
    **dict.fromkeys(
        ("micro_batch", "accumulation", "replicas", "serialization"), st.integers(1, 12)
    ),
    **dict.fromkeys(("groups", "recompute"), st.booleans()),
)
KNOWN = """[[failure]]
target = "cpu"
cases = {cases}
stage = "buffer"
tensors = "*"
versions = {{ torch = ">=2" }}
reason = "why"
"""
RESULTS = {
    "format": 1,
    "targets": [{"name": "npu", "backend": "chip", "versions": {"sdk": "1"}, "options": {}}],
    "cases": [{"id": "a", "outcome": "failed", "reason": "why"}],
}
DS_CONFIG = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "fp16": {"enabled": True, "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "betas": [0.9, 0.99]}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}


def spoiled(value, data):
    """`value` with one part replaced by any JSON."""
    if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 4))):
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy = value.copy()
    copy[key] = spoiled(value[key], data)
    return copy


@seeded
@given(st.integers(0, 999), st.integers(-40, 40), st.floats(0, 1e-4) | st.floats(2e-4, 10))
def test_a_verdict_depends_on_the_relative_error_alone(seed, exponent, error):
    right = torch.randn(17, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    right *= 2.0**exponent
    assert Gauge.measure("gradient", 1, "w", right * (1 + error), right).over == (error > 1.5e-4)


@seeded
@given(st.dictionaries(st.sampled_from("abcd"), st.tuples(*[st.sampled_from(OUTCOMES)] * 2)))
def test_a_regression_is_a_pass_that_is_lost(outcomes):
    old, new = (
        record(
            {"targets": [], "cases": [{"id": n, "outcome": o[age]} for n, o in outcomes.items()]}
        )
        for age in (0, 1)
    )
    lost = any(before == "passed" != now for before, now in outcomes.values())
    assert Comparison(old, new).is_regression == lost
    assert not Comparison(new, new).is_regression


@seeded
@given(SPECS, SPECS, st.integers())
def test_a_label_tells_every_setting_apart_and_ignores_seeds(spec, other, seed):
    assert re.fullmatch(r"[\w.-]+", spec.label)
    assert decode(RunSpec, json.loads(json.dumps(encode(spec)))) == spec
    assert spec.replace(seed=seed).with_other_weights().label == spec.label
    for name, value in dataclasses.asdict(other).items():
        changed = spec.replace(**{name: value})
        assert (changed.label == spec.label) == (changed == spec)


@seeded
@given(st.text("aB[]?.-:", min_size=1), st.text("aB[]?.-:"))
def test_only_the_star_is_special_in_a_pattern(tmp_path, start, rest):
    path = tmp_path / "known.toml"
    path.write_text(KNOWN.format(cases=json.dumps(f"{start}*")))
    (entry,) = read_known_failures(path)
    assert entry.covers(start.upper() + rest)
    assert entry.covers(rest) == rest.lower().startswith(start.lower())


@seeded
@given(
    st.lists(st.text("a= é×\t", max_size=5), min_size=1),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, lines, ending, encoding):
    (path := tmp_path / "file").write_bytes(ending.join(["# ", *lines]).encode(encoding))
    assert read_user_file(path, "file", 1 << 20) == "\n".join(["# ", *lines])


READERS = [read_known_failures, read_results, lambda path: read_user_config(path, 2), Bundle]


@pytest.mark.parametrize("read", READERS)
@seeded
@given(st.binary(min_size=1, max_size=20))
def test_any_bytes_are_refused_by_name(tmp_path, read, data):
    (path := tmp_path / "file").write_bytes(data + b"\n}")
    with pytest.raises(SetupError, match=re.escape(str(path))):
        read(path)


@pytest.mark.parametrize(("read", "start"), [(read_known_failures, "a="), (read_results, "")])
def test_endless_nesting_is_refused(tmp_path, read, start):
    (path := tmp_path / "file").write_text(start + "[" * 99_999)
    with pytest.raises(SetupError, match=re.escape(str(path))):
        read(path)


@pytest.mark.parametrize(("read", "mebibytes"), list(zip(READERS, (1, 256, 1))))
def test_a_file_over_its_limit_is_refused(tmp_path, read, mebibytes):
    with (tmp_path / "file").open("wb") as file:
        file.truncate((mebibytes << 20) + 1)
    with pytest.raises(SetupError, match=f"over the limit of {mebibytes} MiB"):
        read(tmp_path / "file")


@settings(seeded, max_examples=200)
@given(st.data())
def test_a_spoiled_file_is_read_or_refused_but_never_crashes(tmp_path, data):
    (path := tmp_path / "results.json").write_text(json.dumps(spoiled(RESULTS, data)))
    with contextlib.suppress(SetupError):
        passed = record({**RESULTS, "cases": [{"id": "a", "outcome": "passed"}]})
        assert "broke" in list(Comparison(passed, read_results(path)).lines(True))[-1]
    (path := tmp_path / "ds.json").write_text(json.dumps(spoiled(DS_CONFIG, data)))
    with contextlib.suppress(SetupError):
        assert read_user_config(path, 2).config["zero_optimization"]["stage"] in range(4)
