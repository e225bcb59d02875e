"""The link `backward` on deep models, opaque kernels, recomputes and compiled graphs."""

import functools

import deep_loops
import pytest
import torch
from deep_loops import backend, cached, train
from forked_watch import outcome, watch

pytestmark = pytest.mark.filterwarnings("ignore")
WRONG, UNLIKE = "backward:not_the_derivative", "backward:unlike_its_forward"


def judged(folder, flags, steps=2, **more):
    return watch(folder, functools.partial(train, *flags.split(), **more), steps=steps)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["", "opaque", "destroys", "varies", "custom_op"])
@pytest.mark.parametrize("around", ["", "bf16 recompute dropout", "reentrant dropout"])
def test_a_kernel_is_judged_wherever_it_runs(tmp_path, kernel, around):
    assert outcome(judged(tmp_path / "sound", f"{kernel} {around}", steps=1, layers=4)) == ""
    links = judged(tmp_path / "wrong", f"{kernel} {around}", steps=1, layers=4, factor=1.05)
    (finding,) = links["backward"].verdict.findings
    name = "deep.softsign" if kernel == "custom_op" else "Silu"
    assert (outcome(links), finding.tensor, finding.module) == (WRONG, name, "layers.3")
    assert finding.factor == pytest.approx(1.05, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "factor"),
    [
        ("bf16", 1.01),
        ("plain scaled bf16", 1.01),
        ("", 1.0005),
        ("opaque", 1.002),
        ("opaque bf16", 1.02),
    ],
)
def test_the_smallest_errors_that_are_caught(tmp_path, flags, factor):
    assert outcome(judged(tmp_path, flags, steps=1, factor=factor, rows=16)) == WRONG


@pytest.mark.parametrize("flags", ["opaque", "opaque bf16"])
def test_a_missing_part_of_an_opaque_gradient_is_found(tmp_path, flags):
    assert outcome(judged(tmp_path, f"{flags} loses_a_part", steps=1)) == WRONG


LARGE = {"width": 64, "rows": 2100, "layers": 5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "odd", "step"), [("only_one", 3, 1), ("", 3, 2), ("destroys", 4, 2)]
)
def test_a_layer_that_is_too_large_to_be_judged_for_nothing_gets_its_turn(
    tmp_path, flags, odd, step
):
    links = judged(tmp_path, flags, factor=1.05, odd=odd, **LARGE)
    (finding,) = links["backward"].verdict.findings
    assert (finding.module, finding.step) == (f"layers.{odd}", step)


@pytest.mark.slow
def test_a_layer_that_still_waits_for_its_turn_is_a_gap(tmp_path):
    links = judged(tmp_path, "", steps=1, factor=1.05, **LARGE)
    assert outcome(links) == "~backward"
    assert "raise --steps" in links["backward"].gaps[0]


@pytest.mark.slow
@pytest.mark.parametrize("odd", [0, 3, 5])
@pytest.mark.parametrize(
    ("flags", "right", "cause"),
    [
        ("recompute fresh_mask bf16", UNLIKE, "recompute_differs"),
        ("reentrant fresh_mask bf16", UNLIKE, "recompute_differs"),
        ("recompute forgets", UNLIKE, "recompute_differs"),
        ("reentrant forgets", UNLIKE, "recompute_differs"),
        ("overwrites", UNLIKE, "saved_tensor_changed"),
        ("detached", "backward:cut_off", "detached"),
        ("without_gradients", "backward:cut_off", "detached"),
    ],
)
def test_what_must_always_hold_is_checked_in_every_layer(tmp_path, flags, right, cause, odd):
    links = judged(tmp_path, f"plain {flags}", steps=1, odd=odd)
    finding = links["backward"].verdict.findings[0]
    assert (outcome(links), finding.cause) == (right, cause)
    assert finding.tensor.startswith(f"layers.{odd}.")


@pytest.mark.parametrize(
    ("flags", "right"),
    [
        ("frozen_by_detach", ""),
        ("all_detached", "?backward:cut_off"),
        ("scaled", "?backward:not_the_derivative"),
    ],
)
def test_what_may_be_meant_is_no_failure(tmp_path, flags, right):
    assert outcome(judged(tmp_path, f"plain {flags}", steps=1, factor=0.1)) == right


@pytest.mark.parametrize("form", ["dot", "seed"])
def test_a_recompute_that_is_written_by_hand_must_repeat_its_first_pass(tmp_path, form):
    sound = watch(tmp_path / "sound", functools.partial(cached, form), steps=1)["backward"]
    assert (outcome({"backward": sound}), sound.verdict.judged > 0) == ("", True)
    wrong = watch(tmp_path / "wrong", functools.partial(cached, form, "fresh_mask"), steps=1)
    assert {f.cause for f in wrong["backward"].verdict.findings} == {"handed_to_another"}


def test_a_gradient_may_be_handed_to_another_tensor_on_purpose(tmp_path):
    links = watch(tmp_path, deep_loops.handed_through_a_quantizer, steps=1)
    assert outcome({"backward": links["backward"]}) == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["fused_mean", "fused_sum", "fused_tokens", "fused_squares", "step_mask"]
)
def test_the_weights_of_a_loss_are_judged_behind_a_fused_one(tmp_path, form):
    how = {"steps": 1, "layers": 1, "turns": 3}
    links = judged(tmp_path / "sound", f"plain {form}", **how)
    assert (outcome(links), links["loss"].verdict.judged) == ("", 1)
    assert outcome(judged(tmp_path / "wrong", f"plain {form} undivided", **how)) == (
        "loss:weights_sum"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "compiler", "right"),
    [
        ("compiled plain dropout bf16", "inductor", ""),
        ("compiled plain recompute dropout ragged", "aot_eager", ""),
        ("compiled plain compiled_step", "eager", ""),
        ("compiled plain undivided", "aot_eager", "loss:weights_sum"),
        ("compiled opaque", "aot_eager", ""),
        ("compiled_layers plain reentrant dropout", "aot_eager", ""),
        ("compiled plain dropout", deep_loops.own_masks, ""),
        ("compiled plain dropout", deep_loops.own_masks_and_short_backward, WRONG),
        ("compiled_layers plain bf16", deep_loops.short_backward, "backward:unlike_uncompiled"),
    ],
)
def test_a_compiled_script_is_judged_as_it_runs(tmp_path, flags, compiler, right):
    compiler = compiler if isinstance(compiler, str) else backend(compiler)
    links = judged(tmp_path, flags, layers=2, turns=2, backend=compiler)
    assert outcome(links) == right
    assert links["loss"].verdict.judged


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["", "opaque"])
def test_a_wrong_function_is_named_in_a_compiled_script(tmp_path, kernel):
    links = judged(
        tmp_path, f"compiled {kernel}", layers=2, odd=1, factor=1.05, backend="aot_eager"
    )
    assert [finding.tensor for finding in links["backward"].verdict.findings] == ["Silu"]


@pytest.mark.slow
def test_a_compilers_fault_is_placed_and_says_if_it_came_with_a_recompile(tmp_path):
    compiler = backend(deep_loops.gelu_when_sizes_vary)
    links = judged(tmp_path, "compiled plain ragged dropout", layers=2, backend=compiler)
    finding = links["backward"].verdict.findings[0]
    assert (finding.step, finding.cause) == (2, "compiled_wrongly")
    assert finding.module.startswith("the node silu in layers.0 (")
    assert finding.hint.endswith("it came with a recompile")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["opaque dropout", "compiled plain dropout", "destroys reentrant"]
)
def test_judging_inside_the_process_leaves_its_training_bit_identical(tmp_path, flags):
    def run(name):
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def save(optimizer, *_):
            weights = [weight.detach() for weight in optimizer.param_groups[0]["params"]]
            if optimizer.state[optimizer.param_groups[0]["params"][0]]["step"] == 3:
                torch.save([*weights, torch.get_rng_state()], tmp_path / name)

        register_optimizer_step_post_hook(save)
        train(*flags.split(), layers=2, backend="aot_eager")

    assert outcome(watch(tmp_path / "judged", functools.partial(run, "with"))) == ""
    watch(tmp_path / "left", functools.partial(run, "without"), replayed=False)
    judged_ones, others = (torch.load(tmp_path / name) for name in ("with", "without"))
    assert all(map(torch.equal, judged_ones, others))


def test_a_function_that_cannot_be_taped_is_called(tmp_path, monkeypatch):
    monkeypatch.setattr("truestep.capture.tape.slots.Slots.output", None)
    links = judged(tmp_path, "", steps=1, layers=4, factor=1.05)
    assert (outcome(links), "by calling" in links["backward"].summary) == (WRONG, True)


def test_a_piece_that_does_not_fit_costs_only_itself(tmp_path):
    links = watch(tmp_path, functools.partial(train, "overwrites"), steps=1, memory=20_000)
    assert outcome({"backward": links["backward"]}) == f"{UNLIKE} ~backward"
    assert "more than --memory" in links["backward"].gaps[0]
