"""Plugins declare imitations of their stacks' faults, and requests name them by id alone."""

import dataclasses
import sys
import types

import pytest

from truestep import ImitatingModel, Imitation, RunSpec, SetupError, hookimpl
from truestep.engine.oracles.imitations import imitating
from truestep.findings import imitated
from truestep.runs.planning.registry import Registry

NEW = Imitation("halved", "gradients", f"{__name__}:Halved", "it is halved")


class Halved(ImitatingModel):
    pass


@pytest.fixture
def refusals(monkeypatch):
    """Load a plugin with these imitations, and give the reasons for refusing it."""
    monkeypatch.setattr(imitated, "_known", {each.name: each for each in imitated.BUILT_IN})

    def load(*imitations):
        plugin = types.ModuleType("imitating_plugin")
        plugin.truestep_imitations = hookimpl(lambda: imitations)
        monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
        return Registry([plugin.__name__]).refused

    return load


def test_each_imitation_has_a_model_and_words(refusals):
    assert not refusals(NEW)
    assert Halved in imitating(["halved"]).__mro__
    for each in imitated.known():
        assert issubclass(imitating([each.name]), ImitatingModel)
        assert each.cause_in(RunSpec("gpt")).text


def test_deepspeeds_imitations_keep_their_stored_names_and_their_order(refusals):
    assert not refusals()
    assert [each.name for each in imitated.known() if "divided" not in each.name] == [
        *("unscaled_by_new_scale", "clipped_by_first_stage", "clipped_by_first_stage/smaller"),
        *("adam_ahead", "groups_lost_at_resume", "step_count_shared"),
        *("step_count_shared/by_groups", "buffers_updated_twice", "buffers_never_updated"),
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"cause": "adam_ahead"}, "already an imitation"),
        ({"cause": "Halved"}, "lower-case id"),
        ({"words": ""}, "its words"),
        ({"model": "Halved"}, "module:Class"),
        ({"acts_on": "gradient"}, "gradients"),
    ],
)
def test_a_wrong_imitation_refuses_its_plugin_and_leaves_nothing(refusals, change, said):
    (reason,) = refusals(NEW, dataclasses.replace(NEW, **change))
    assert said in reason
    assert NEW not in imitated.known()


@pytest.mark.parametrize(("name", "said"), [("Absent", "cannot be imported"), ("NEW", "extend")])
def test_a_wrong_class_is_named_with_the_cure(refusals, name, said):
    assert not refusals(dataclasses.replace(NEW, model=f"{__name__}:{name}"))
    with pytest.raises(SetupError, match=said):
        imitating(["halved"])


def test_a_request_cannot_name_a_class(refusals):
    assert not refusals(NEW)
    with pytest.raises(SetupError, match="imitation"):
        imitating([NEW.model])
