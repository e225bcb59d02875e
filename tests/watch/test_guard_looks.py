"""What `truestep guard` finds in looks that begin in the middle of a job, and what it leaves be."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
import unusual_loops
from forked_guard import guard
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, TensorDataset
from training_loops import gan, language_model, regression

from truestep.watch.inside.guard import looking

pytestmark = pytest.mark.filterwarnings("ignore")
LATE = 12


def begun_late(both, fault, steps=26):
    def at_step(step, flags):
        flags.update(fault.split() * (step >= LATE))

    return functools.partial(language_model, *both.split(), turns=2, steps=steps, at_step=at_step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "fault", "right"),
    [
        ("", "wrong_backward", "backward:not_the_derivative"),
        ("recompute dropout", "fresh_mask", "backward:unlike_its_forward"),
        ("fp16", "undivided", "loss:weights_sum"),
        ("", "ragged", "?loss:mean_of_means"),
        ("clip autocast", "stale", "combine:stale"),
        ("", "cleared_each_turn", "combine:dropped"),
        ("", "stray_factor", "combine:stray_factor"),
        ("masters", "one_master_unused", "update:not_its_master"),
        ("", "freezes", "?loop:stops_training"),
        ("dropout", "left_in_eval", "?loop:left_in_evaluation"),
        ("dropout", "evaluates_noisily", "?loop:noisy_evaluation"),
        ("", "same_batch", "?loop:batch_repeats"),
    ],
)
def test_a_late_fault_is_placed_between_two_looks(tmp_path, both, fault, right):
    guarded = guard(tmp_path, begun_late(both, fault))
    assert guarded.outcome == right
    assert all(own.sound_at <= LATE <= own.step <= LATE + 8 for own in guarded.findings)
    assert len(guarded.told) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("both", "fault", "right"),
    [
        ("ddp no_sync clip", "", ""),
        ("fsdp2", "stale", "combine:stale"),
        ("ddp", "drifts", "replicas:unlike_rank_0"),
        ("by_hand", "but_one", "combine:unreduced"),
    ],
)
def test_ranks_look_at_the_same_steps(tmp_path, both, fault, right):
    guarded = guard(tmp_path, begun_late(both, fault, 32), ranks=2)
    assert guarded.outcome == right
    assert sum("replicas" in look.judged for look in guarded.timeline.looks) > 3


def endless(loop, steps):
    def train():
        def count(*_):
            calls.append(None)
            if len(calls) >= steps:
                raise StopIteration

        calls = []
        register_optimizer_step_post_hook(count)
        with pytest.raises(StopIteration):
            loop()

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        *(
            functools.partial(language_model, *flags.split(), turns=2, steps=20)
            for flags in ("fp16 overflow clip", "lion dropout evaluates", "warmup clip_by_hand")
        ),
        *(endless(functools.partial(gan, flags), 40) for flags in ("penalty", "takes_turns")),
        *(
            functools.partial(regression, flags)
            for flags in ("no_optimizer", "lbfgs", "bare", "sharpness", "functional")
        ),
    ],
)
def test_a_sound_loop_stays_sound_wherever_a_look_begins(tmp_path, train):
    guarded = guard(tmp_path, train, every=3)
    assert guarded.outcome == ""
    assert sum("combine" in look.judged for look in guarded.timeline.looks) > 2


@pytest.mark.verify
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 1) for name in ("sparse", "stepped_in_backward", "meta_learning", "lazy")),
        *((name, 1) for name in ("self_distilled", "policy_gradient", "drops_a_spike")),
        *((name, 2) for name in ("sharded_optimizer", "compressed", "partly_unused")),
        *((name, 2) for name in ("sharded_in_bf16", "contrastive", "tensor_parallel")),
    ],
)
def test_less_common_loops_stay_sound(tmp_path, name, ranks):
    train = functools.partial(unusual_loops.run, getattr(unusual_loops, name))
    assert guard(tmp_path, train, ranks, every=1).outcome == ""


def classifier(layers=1):
    torch.manual_seed(0)
    hidden = (own for _ in range(layers) for own in (nn.Linear(8, 8), nn.Tanh()))
    model = nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(8, 3))
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def step(model, optimizer, weight=1.0):
    rows = torch.randn(6, 8)
    optimizer.zero_grad()
    (weight * F.cross_entropy(model(rows), rows[:, :3].argmax(1))).backward()
    optimizer.step()


def test_a_change_in_the_order_of_calls_gets_a_look_at_once(tmp_path):
    guarded = guard(tmp_path, begun_late("", "stale", 18), every=1000)
    assert guarded.outcome == "combine:stale"
    assert [look.reasons for look in guarded.timeline.looks[:2]] == [("start",), ("order",)]
    assert guarded.findings[0].step == LATE + 2


def test_weights_take_turns_until_each_is_judged(tmp_path, monkeypatch):
    def train():
        model, optimizer = classifier(layers=3)
        real = (module := sys.modules["torch.optim.sgd"]).sgd

        def sgd(weights, *args, **kwargs):
            real(weights, *args, **kwargs)
            weights[2].data.mul_(0.99)

        for number in range(24):
            step(model, optimizer)
            module.sgd = sgd if number > 4 else real

    monkeypatch.setattr(looking, "_WEIGHTS_OF_A_LOOK", 3)
    guarded = guard(tmp_path, train, every=1)
    assert (guarded.outcome, guarded.findings[0].tensor) == ("update:over_limit", "2.weight")
    assert guarded.findings[0].sound_at <= 6


@pytest.mark.parametrize(("period", "cause"), [(1, "wrong_kernel"), (2, "does_not_repeat")])
def test_a_fault_that_does_not_repeat_is_told_with_its_device(tmp_path, period, cause):
    def train():
        def backward(gradient, y):
            calls.append(None)
            return gradient * (1 - y * y) * (1.5 if is_late and len(calls) % period == 0 else 1)

        calls, is_late, (model, optimizer) = [], False, classifier()
        library = torch.library.Library("aten", "IMPL")
        library.impl("tanh_backward", backward, "CPU")
        for number in range(12):
            is_late = number > 5
            step(model, optimizer)

    guarded = guard(tmp_path, train)
    (finding,) = guarded.links["kernels"].failures
    assert (finding.operator, finding.cause) == ("aten.tanh_backward", cause)
    assert "on cpu, rank 0 on" in guarded.told[0]
    assert "tanh_backward" in (tmp_path / "kept" / "kernels1.py").read_text()


@pytest.mark.parametrize(
    ("idle", "right"),
    [
        (range(8, 13), ""),
        ([number for number in range(5, 60) if number % 9 > 1], ""),
        (range(8, 60), "objective:trains_on_nothing"),
    ],
)
def test_a_few_steps_that_train_nothing_are_no_alarm_but_many_are(tmp_path, idle, right):
    def train():
        model, optimizer = classifier()
        for number in range(47):
            step(model, optimizer, float(number not in idle))

    assert guard(tmp_path, train, every=1).outcome == right


@pytest.mark.parametrize(
    ("dropped", "right"), [(range(8, 16, 2), ""), (range(8, 60, 2), "?combine:dropped")]
)
def test_a_few_dropped_batches_in_turn_are_no_alarm_but_many_are(tmp_path, dropped, right):
    def train():
        one_step = unusual_loops.dropping(classifier()[0], 2, dropped, looks=True)
        for rows in torch.randn(50, 6, 8):
            one_step(rows, rows[:, :3].argmax(1))

    assert guard(tmp_path, train, every=1).outcome == right


def test_the_counters_see_what_no_look_does(tmp_path):
    def train():
        model, optimizer = classifier()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        for number in range(24):
            step(model, optimizer, float("nan") if number > 19 else 1.0)
        return schedule

    guarded = guard(tmp_path, train, every=1000)
    assert {"loop:stays_not_finite", "?settings:never_stepped"} <= set(guarded.outcome.split())
    assert guarded.links["loop"].failures[0].step == 21
    assert [step for step, _ in guarded.timeline.losses] == list(range(1, 21))


@pytest.mark.parametrize(("reseeds", "right"), [(False, ""), (True, "?loop:order_repeats")])
def test_the_order_of_epochs_is_compared_across_looks(tmp_path, reseeds, right):
    def train():
        (model, optimizer), generator = classifier(), torch.Generator()
        data = TensorDataset(torch.randn(80, 8), torch.randint(3, (80,)))
        for _ in range(3):
            generator.manual_seed(0) if reseeds else None
            for rows, labels in DataLoader(data, 8, shuffle=True, generator=generator):
                optimizer.zero_grad()
                F.cross_entropy(model(rows), labels).backward()
                optimizer.step()

    assert guard(tmp_path, train, every=1000).outcome == right


class Opaque(torch.autograd.Function):
    calls, slope = 0, 2.0

    @staticmethod
    def forward(ctx, x):
        Opaque.calls += 1
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Opaque.slope * ctx.saved_tensors[0]


@pytest.mark.parametrize(("slope", "right"), [(2.0, ""), (2.2, "backward:not_the_derivative")])
def test_the_jobs_own_code_is_called_only_once_it_has_finished(tmp_path, slope, right):
    def train():
        model, optimizer = classifier()
        model[0].register_forward_hook(lambda *call: Opaque.apply(call[2]))
        for number in range(10):
            Opaque.slope = slope if number > 4 else 2.0
            step(model, optimizer)
            assert Opaque.calls == number + 1

    assert guard(tmp_path, train).outcome == right


def test_between_looks_it_holds_nothing_and_is_not_in_the_way(tmp_path):
    def train():
        model, optimizer = classifier()
        modes = []
        model[0].register_forward_hook(
            lambda *_: modes.append(torch._C._len_torch_dispatch_stack())
        )
        for _ in range(10):
            step(model, optimizer)
        assert modes == [1] * 3 + [0] * 7
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.zeros(8)))
        kept = [weakref.ref(own) for own in (model, optimizer, model[0].weight)]
        del model, optimizer
        gc.collect()
        assert [own() for own in kept] == [None] * 3

    assert guard(tmp_path, train, every=1000).outcome == ""


def test_a_look_survives_what_a_job_does_between_its_steps(tmp_path):
    def train():
        model, optimizer = classifier()
        rows = torch.randn(6, 8)
        for number in range(14):
            step(model, optimizer)
            model.eval()
            with torch.inference_mode():
                for _ in range(1 + 20 * (number % 3 == 0)):
                    model(rows)
            copy.deepcopy(model.state_dict())
            if number % 2:
                assert torch.equal(torch.jit.trace(model, rows)(rows), model(rows))
            if number in (1, 8):
                torch.export.export(model, (rows,))
                torch.fx.symbolic_trace(model)
            model.train()

    assert guard(tmp_path, train, every=1).outcome == ""


@pytest.mark.parametrize(("kept", "right"), [(False, ""), (True, "saved:saves_initial")])
def test_a_save_between_looks_is_judged(tmp_path, kept, right):
    def train():
        model, optimizer = classifier()
        start = copy.deepcopy(model.state_dict())
        for _ in range(10):
            step(model, optimizer)
        torch.save(start if kept else model.state_dict(), tmp_path / "model.pt")

    guarded = guard(tmp_path, train, every=1000)
    assert (guarded.outcome, guarded.links["saved"].applies) == (right, True)


def test_no_bit_of_the_weights_and_no_random_number_changes(tmp_path, request):
    def train(name):
        model, optimizer = classifier()
        model.insert(1, nn.BatchNorm1d(8))
        for _ in range(12):
            rows, labels = torch.randn(64, 8), torch.randint(3, (64,))
            with torch.no_grad():
                size = torch.linalg.matrix_norm(model[0].weight, 2)
                size = size + torch.linalg.eigvalsh(rows.T @ rows)[0]
            logits = model(rows / size)
            loss = F.cross_entropy(logits, labels, torch.rand(3), label_smoothing=0.1)
            loss = loss + logits.tanh().prod(1).mean() + logits.tanh().cumprod(1).mean()
            (loss + logits.masked_fill(logits > 0, logits.mean()).sin().mean()).backward()
            optimizer.step()
            model.zero_grad()
        torch.save([model.state_dict(), torch.get_rng_state()], tmp_path / name)

    assert (
        guard(tmp_path, functools.partial(train, "guarded.pt"), every=1).timeline.steps_judged > 6
    )
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as the guarded job has, since BatchNorm's sums depend on it
    with torch.random.fork_rng():
        train("alone.pt")
    both = (torch.load(tmp_path / name) for name in ("guarded.pt", "alone.pt"))
    torch.testing.assert_close(*both, rtol=0, atol=0)
