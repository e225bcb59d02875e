"""What `watch` says of the data's order, of a schedule after a resume, and of a model's name."""

import functools
import types

import pytest
import torch
from forked_watch import outcome, watch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore")


def network():
    return nn.Sequential(nn.Linear(4, 2))


def data(rows):
    torch.manual_seed(0)
    return TensorDataset(torch.randn(rows, 4))


def update(model, optimizer, rows):
    model(rows).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def epochs(how, rows=8, size=4):
    own, model = data(rows), network()
    optimizer, sampler = torch.optim.SGD(model.parameters(), 0.1), DistributedSampler(own, 1, 0)
    settings = {
        "in_order": {},
        "reseeded": {"shuffle": True},
        "workers": {"sampler": sampler, "num_workers": 1, "persistent_workers": True},
    }
    loader = DataLoader(own, size, **settings.get(how, {"sampler": sampler}))
    held_out = DataLoader(held := data(16), 8, sampler=DistributedSampler(held, 1, 0))
    for epoch in range(3):
        if how == "renewed":
            sampler.set_epoch(epoch)
        if how == "reseeded":
            torch.manual_seed(1)
        for (batch,) in loader:
            update(model, optimizer, batch + torch.rand(1) * (how == "augmented"))
        with torch.no_grad():
            for (batch,) in held_out:
                model(batch)


@pytest.mark.parametrize(
    ("how", "right"),
    [
        ("renewed", ""),
        ("augmented", "?loop:order_repeats"),
        pytest.param("reseeded", "?loop:order_repeats", marks=pytest.mark.slow),
        pytest.param("workers", "?loop:order_repeats", marks=pytest.mark.slow),
    ],
)
def test_a_shuffle_must_differ_between_epochs(tmp_path, how, right):
    loop = watch(tmp_path, functools.partial(epochs, how), steps=6, replayed=False)["loop"]
    assert outcome({"loop": loop}) == right


def test_a_loader_that_does_not_shuffle_is_only_stated(tmp_path):
    loop = watch(tmp_path, functools.partial(epochs, "in_order"), steps=6, replayed=False)["loop"]
    assert outcome({"loop": loop}) == ""
    assert "each epoch has its rows in the same order" in loop.verdict.notes


def test_shuffles_that_may_agree_by_chance_are_no_finding(tmp_path):
    links = watch(tmp_path, functools.partial(epochs, "forgotten", 4, 2), steps=6, replayed=False)
    assert outcome({"loop": links["loop"]}) == ""


def resumable(file, flags, resumes=False):
    """It saves after step 2, or after the first epoch if that is all its steps."""
    own, model = data(8 if "short" in flags else 4000 if "long" in flags else 20), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = None if "by_hand" in flags else torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    parts = {"model": model, "optimizer": optimizer, **({"schedule": schedule} if schedule else {})}
    step, faults = 0, flags if resumes else ()
    if resumes:
        step, saved = 2, torch.load(file)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        if "ahead" in faults and schedule:
            schedule.step()
    first = step + ("skips" in faults) - ("goes_back" in faults)
    for epoch in range(first // (len(own) // 4), 3):
        generator = torch.Generator().manual_seed(epoch + 7 * ("reshuffled" in faults))
        for place, (batch,) in enumerate(DataLoader(own, 4, True, generator=generator)):
            if epoch * (len(own) // 4) + place < first:
                continue
            if not schedule:
                done = step + ("ahead" in faults) - ("behind" in faults)
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + done)
            update(model, optimizer, batch)
            step += 1
            if schedule:
                schedule.step()
            if step == 2:
                torch.save({name: part.state_dict() for name, part in parts.items()}, file)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ""),
        ("ahead", "the schedule is a step ahead"),
        ("reshuffled", "rows are repeated and lost: "),
        slow("by_hand ahead", "the schedule is a step ahead"),
        slow("by_hand behind", "the schedule is a step behind"),
        slow("skips", "takes up 4 rows too late, so rows are lost"),
        slow("goes_back", "takes up 4 rows too early, so rows are repeated"),
        slow("long reshuffled", "the rest of the epoch has another order"),
        slow("short reshuffled", "which loses no row"),
    ],
)
def test_a_resume_says_what_became_of_schedule_and_rows(tmp_path, flags, words):
    train = functools.partial(resumable, tmp_path / "saved", flags.split())
    link = watch(tmp_path, train, resume=functools.partial(train, True), replayed=False)["resume"]
    hints = {finding.hint for finding in (*link.verdict.findings, *link.warnings.findings)}
    assert not link.unjudged
    assert [words in hint for hint in hints] == [True] * bool(words), hints


def three_networks():
    actor, others = network(), {"critic": network()}
    agent = types.SimpleNamespace(target=network())
    models = [actor, others["critic"], agent.target]
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], 0.1)
    del models
    for step in range(4):
        rows = torch.randn(4, 4)
        (actor(rows) * others["critic"](rows) * agent.target(rows)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for own in (actor, others["critic"], agent.target) if step == 1 else ():
            own[0].bias.requires_grad_(False)


def test_models_of_one_class_go_by_the_scripts_variables(tmp_path):
    loop = watch(tmp_path, three_networks, replayed=False)["loop"]
    names = {finding.tensor for finding in loop.warnings.findings}
    assert names == {"actor.0.bias", "others['critic'].0.bias", "agent.target.0.bias"}
