"""A plugin that is wrong is refused with a message, and the others still work."""

import pytest
from driving import command

from truestep.runs.planning.registry import Registry

HEAD = "from truestep import *\n"
GOOD = HEAD + "@hookimpl\ndef truestep_targets(): return [Target('npu', 'an NPU', 'npu:T')]\n"


def offering(targets):
    return HEAD + f"@hookimpl\ndef truestep_targets(): return {targets}\n"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("import no_such_sdk", "ModuleNotFoundError: No module named 'no_such_sdk'"),
        ("raise SystemExit('no licence')", "no licence"),
        (GOOD.replace("truestep_targets", "truestep_target"), "did you mean 'truestep_targets'"),
        (GOOD.replace("@hookimpl\n", ""), "put @truestep.hookimpl above it"),
        (GOOD.replace("targets()", "targets(device)"), "device"),
        ("", "it has no hooks"),
        (offering("Target('npu', '', 'npu:T')"), "must return a list of Target"),
        (offering("[Target('cpu', '', 'npu:T')]"), "there is already a target named 'cpu'"),
        (offering("[Target('My NPU', '', 'npu:T')]"), "must be lower-case letters"),
        (offering("[Target('npu', '', object)]"), "must be named as 'module:Class'"),
        (
            offering("[Target('npu', '', 'npu:T', (Config('a', '', ('gradient',)),))]"),
            "unknown feature 'gradient' (did you mean 'gradients'?)",
        ),
    ],
)
def test_a_wrong_plugin_is_refused(tmp_path, monkeypatch, source, says):
    name = f"plugin_{abs(hash(source))}"
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry([name])
    (reason,) = registry.refused
    assert reason.startswith(f"plugin {name} is refused: ")
    assert says in reason
    assert registry.targets.keys() == Registry().targets.keys()


def test_plugins_are_found_by_entry_point(tmp_path):
    (tmp_path / "good.py").write_text(GOOD)
    (tmp_path / "bad.py").write_text("import no_such_sdk")
    metadata = tmp_path / "vendor-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[truestep]\nbad = bad\ngood = good\n")
    listed = command(tmp_path, "truestep", "targets", "--no-probe")
    assert listed.status == 0
    assert "npu: an NPU" in listed.output
    planned = command(tmp_path, "truestep", "run", "--plan", "--target=npu")
    assert planned.status == 0
    assert "truestep: plugin bad is refused: ModuleNotFoundError" in planned.output
    assert "loss_match::test_gradients[npu:default-gpt-fp32-sgd]" in planned.output
