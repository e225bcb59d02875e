"""A step from the target's own tapes, where a rebuilt model could not follow its draws or ties."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from truestep.capture.tape.format import Recording
from truestep.engine.oracles.functions import judge_functions
from truestep.engine.oracles.model import CpuModel, StepOutcome, nudged_scale
from truestep.engine.oracles.tape import Replay, Result
from truestep.engine.readers import snapshots
from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.toolkit import unpruned_name
from truestep.trace import Step


class Oracle:
    """What one step should have given: by the rebuilt model, or else by the step's tapes."""

    def __init__(self, cpu: CpuModel, step: Step) -> None:
        self.cpu, self.step = cpu, step
        self.weights = snapshots.tensors(step.before, "weights")
        self.verdict = Verdict()
        """What the tapes showed by themselves."""
        self._passes: dict[tuple[int, int], tuple[Replay, Result]] = {}
        stems = cpu.trace.tapes(step.number)
        if cpu.trace.workload.obstacle or cpu.spec.dropout:
            if not stems:
                why = cpu.trace.workload.obstacle or "it draws dropout masks"
                raise Unsupported(
                    f"the CPU cannot rebuild a step of {cpu.spec.workload}, since {why}; and a "
                    "target that compiles its step leaves no tape to replay"
                )
            self._read([Recording.read(stem) for stem in stems])
        elif stems:
            self._read_if_a_tie_fell_otherwise([Recording.read(stem) for stem in stems])

    @property
    def is_taped(self) -> bool:
        return bool(self._passes)

    def _read_if_a_tie_fell_otherwise(self, recordings: Sequence[Recording]) -> None:
        """Use the tapes only if a tie fell otherwise.

        The rebuilt model also sees a wrong forward pass, so it judges wherever it can.
        """
        try:
            self._read(recordings)
            has_flips = any(exact.flips for _, exact in self._passes.values())
        except Unsupported:
            has_flips = False
        if not has_flips or any(f.kind == "other_rows" for f in self.verdict.findings):
            self._passes, self.verdict = {}, Verdict()

    def _read(self, recordings: Sequence[Recording]) -> None:
        cpu, batch = self.cpu, self.cpu.batch(self.step.batch)
        waiting = {
            (replica, turn): micro
            for replica in range(cpu.spec.replicas)
            for turn, micro in enumerate(batch.micro_batches(replica))
        }
        replays = [Replay(recording, self._weight) for recording in recordings]
        if len(replays) != len(waiting):
            raise Unsupported(f"it called the model {len(replays)} times, not {len(waiting)}")
        for replay in replays:
            fitting = (cell for cell, micro in waiting.items() if _saw(replay, micro))
            if (cell := next(fitting, None)) is None:
                cell, where = next(iter(waiting)), ("forward", self.step.number, "rows")
                stray = Finding.of("other_rows", where).because(cause("other_rows"))
                self.verdict.findings[:] = [stray]
            del waiting[cell]
            number = self.step.number
            with cpu.rules(is_twin=False):
                exact = judge_functions(
                    self.verdict, replay, number, cpu.nudge, cpu.workload.smooth
                )
            self._passes[cell] = replay, exact

    def _weight(self, name: str) -> Tensor:
        name = unpruned_name(name) if name not in self.weights else name
        if name not in self.weights:
            raise Unsupported(f"it trains {name}, which is not in the model")
        return self.weights[name]

    def outcome(
        self,
        twin: int | None = None,
        shares: Sequence[Sequence[float]] | None = None,
        whole_batch: bool = False,
    ) -> StepOutcome:
        cpu, step = self.cpu, self.step
        assert step.before is not None
        masks = cpu.weight_masks(step.number)
        if not self.is_taped:
            batch, scale = cpu.batch(step.batch, whole_batch), step.before.loss_scale
            return cpu.replay(
                self.weights, batch, twin=twin, loss_scale=scale, masks=masks, shares=shares
            )

        def one_pass(replica: int, turn: int, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
            replay, result = self._passes[replica, turn]
            if twin is not None:
                with cpu.rules(is_twin=True):
                    result = replay.run(twin, cpu.nudge)
            # The target's own seed went in, so that a twin underflows where the target does.
            seed = replay.seeds()[0]
            factor = weight / (1.0 if seed is None else float(seed))
            named = {
                name if name in cpu.parameters else unpruned_name(name): gradient
                for name, gradient in result.gradients.items()
            }
            return result.roots[0], {name: gradient * factor for name, gradient in named.items()}

        shares = shares or cpu.shares(cpu.batch(step.batch))
        scale = step.before.loss_scale
        if twin:
            scale = nudged_scale(scale, torch.Generator().manual_seed(twin))
        return cpu.combined(one_pass, shares, twin, scale, masks)


def _saw(replay: Replay, micro: dict[str, Tensor]) -> bool:
    """Whether a tape saw these rows, in any order, and in whatever type the stack gave them."""
    pairs = []
    for name, right in micro.items():
        seen = replay.tensors.get(f"input/{name}")
        if seen is None or seen.shape != right.shape:
            return False
        pairs.append((seen.nan_to_num(), right.to(seen.dtype).nan_to_num()))
    if not (moved := [pair for pair in pairs if not torch.equal(*pair)]):
        return True
    count = moved[0][0].shape[:1]
    if not count or any(seen.shape[:1] != count for seen, _ in moved):
        return False
    ours, theirs = zip(*(pair for pair in pairs if pair[0].shape[:1] == count))
    return _rows(ours) == _rows(theirs)


def _rows(inputs: Sequence[Tensor]) -> list[list[bytes]]:
    """Each row through all the inputs, so that labels cannot part from their features."""
    flat = (t.reshape(len(t), -1).contiguous().view(torch.uint8).numpy() for t in inputs)
    return sorted([part.tobytes() for part in row] for row in zip(*flat))
