"""The work that a target's configurations may share out, by the names that `Config.takes` uses.

The suites' table says which cases each name stands for.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from truestep.target import Config, Target


class When(enum.Enum):
    """Where a share has to be declared. Elsewhere every configuration takes it."""

    QUICK = "quick"
    FULL = "full"
    QUICK_ALIKE = "quick, with `shares_checks`"
    FULL_ALIKE = "full, with `shares_checks`"
    QUICK_UNLIKE = "quick, without `shares_checks`"
    QUICK_COMPILES = "quick, with `compiles`"
    QUICK_BLIND = "quick, without `gradients`"

    def holds(self, target: Target, config: Config, level: str) -> bool:
        is_quick = level == "quick"
        return {
            When.QUICK: is_quick,
            When.FULL: not is_quick,
            When.QUICK_ALIKE: is_quick and target.shares_checks,
            When.FULL_ALIKE: not is_quick and target.shares_checks,
            When.QUICK_UNLIKE: is_quick and not target.shares_checks,
            When.QUICK_COMPILES: is_quick and target.compiles,
            When.QUICK_BLIND: is_quick and not config.has("gradients"),
        }[self]


@dataclass(frozen=True)
class SharedWork:
    summary: str
    when: tuple[When, ...]


_ALIKE = (When.QUICK_ALIKE,)
# BERT is slow, and tells little on a configuration that hides its gradients.
_ON_BERT = (When.QUICK_ALIKE, When.QUICK_BLIND)
_NEW_WORKER = (When.QUICK, When.FULL_ALIKE)
_TRIALS = (When.QUICK_ALIKE, When.QUICK_COMPILES)
_BUILT = ("everything", "plain", "awkward", "fp16", "bf16", "dropout", "sparse", "momentum_mask")
LOTS = tuple(f"lot_{letter}" for letter in "abcdef")

SHARES = {
    "bert_variants": SharedWork("the target's own settings on BERT", _ON_BERT),
    "loss_curve": SharedWork("the loss curve of BERT", _ON_BERT),
    "unobserved": SharedWork("unobserved runs of BERT and the awkward model", _ON_BERT),
    "resume_bert": SharedWork("saving and resuming BERT", _ON_BERT),
    "export": SharedWork("the export, and the checkpoint before the first step", _ON_BERT),
    "recompute_bert": SharedWork("recompute on and off on BERT", _ON_BERT),
    "later_steps": SharedWork("the run of 22 steps, and the check of memory", _ALIKE),
    "dropout_masks": SharedWork("dropout's masks, on the probe", _ALIKE),
    "dropout_loss": SharedWork("dropout's effect on the loss, in place of its masks", _ALIKE),
    "dropout_gradients": SharedWork("gradients under dropout, from a tape", _ALIKE),
    "kernels": SharedWork("the decoder, the experts and the vision network", _ALIKE),
    "splits": SharedWork("two splits of one batch", _ALIKE),
    "evaluation": SharedWork("evaluation of the awkward model", _ALIKE),
    "evaluation_dropout": SharedWork("evaluation with dropout", _ALIKE),
    "resume_dropout": SharedWork("saving and resuming with dropout", _ALIKE),
    "resume_trained": SharedWork("resuming into a trainer that has trained", _ALIKE),
    "weights_only": SharedWork("loading the awkward model's weights alone", _ALIKE),
    "latest": SharedWork("choosing the latest checkpoint", _ALIKE),
    "handover": SharedWork("handing weights to and from the CPU", _ALIKE),
    "weight_masks": SharedWork("masks on weights", _ALIKE),
    "momentum_masks": SharedWork("masks on momentum", _ALIKE),
    "recompute_dropout": SharedWork("recompute on and off with dropout", _ALIKE),
    "operators": SharedWork("operator calls beyond the awkward model's", (When.QUICK_UNLIKE,)),
    "bert_pretraining": SharedWork("BERT's losses on real text", (When.QUICK,)),
    "new_process": SharedWork("resuming in a new process", _NEW_WORKER),
    "new_process_spare": SharedWork(
        "the same, on a workload that its taker cannot run", _NEW_WORKER
    ),
    "damage": SharedWork("damaged and foreign checkpoints", _TRIALS),
    "damage_given": SharedWork("the same, on the models given with `--workload`", _TRIALS),
    "cut_short": SharedWork("a save that is cut short", _NEW_WORKER),
    "converge_plain": SharedWork("the long run of the plain GPT in fp32", (When.FULL,)),
    "converge_unit": SharedWork("the long run of the unit-scaled GPT in fp32", (When.FULL,)),
    "converge_plain_16": SharedWork("the long run of the plain GPT in 16 bits", (When.FULL,)),
    "converge_unit_16": SharedWork("the long run of the unit-scaled GPT in 16 bits", (When.FULL,)),
    "large_benchmarks": SharedWork("timing BERT-base and GPT-2", (When.FULL,)),
    **{
        f"build_{theme}": SharedWork(f"every check on the theme `{theme}`", (When.QUICK_COMPILES,))
        for theme in _BUILT
    },
    **{lot: SharedWork("a sixth of each row that is dealt", (When.FULL_ALIKE,)) for lot in LOTS},
}
