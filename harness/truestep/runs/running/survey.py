"""Having a worker look a user's model over, and telling the user what came of it."""

from __future__ import annotations

import fcntl
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from truestep.codec import decode, encode
from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.protocol.messages import Ask
from truestep.protocol.requests import CountParameters, Survey
from truestep.runs.planning import capacity, footprint
from truestep.runs.planning.own_models import OwnModel
from truestep.runs.planning.scope import Scope, is_large
from truestep.runs.running.client import TargetClient
from truestep.runs.running.workdir import Workdir
from truestep.target import WorkloadInfo


class Surveyor:
    def __init__(
        self, scopes: Sequence[Scope], workdir: Workdir, client: Callable[[Scope], TargetClient]
    ) -> None:
        self._scopes, self._workdir, self._client = scopes, workdir, client

    def surveyed(self, model: OwnModel) -> WorkloadInfo:
        """A user's model as a workload, surveyed once to a run by whichever process asks first."""
        folder = self._workdir.run / "models" / model.name
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "info.json").open("a+", encoding="utf-8") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if text := file.read():
                return decode(WorkloadInfo, json.loads(text))
            self._workdir.tell(f"looking {model.title} over")
            with self._workdir.watching_space():
                info = self._survey(model.unsurveyed(folder / "sources"))
            json.dump(encode(info), file)
            return info

    def _survey(self, info: WorkloadInfo) -> WorkloadInfo:
        """Survey a model in the first target's interpreter that has its libraries."""
        reasons = []
        for scope in {scope.selection.name: scope for scope in self._scopes}.values():
            ask: Ask = functools.partial(self._client(scope).ask_reference, scope)
            try:
                if (counted := ask(CountParameters(info))).count:
                    sized = replace(info, parameters=counted.count, frozen=counted.frozen)
                    self._check_fit(info.summary, sized, workers=1)
                return ask(Survey(info))
            except (Unsupported, WorkerError) as reason:
                reasons.append(str(reason))
        raise SetupError(f"no target can build the workload: {'; '.join(dict.fromkeys(reasons))}")

    def _check_fit(self, title: str, info: WorkloadInfo, workers: int) -> str:
        memory, folder = capacity.free_memory() + capacity.held_by_workers(), self._workdir.run
        return footprint.check_fit(title, info, self._scopes, workers, memory, folder)

    def remarks(self, info: WorkloadInfo, title: str, workers: int) -> Iterator[str]:
        """What was found of a model that the user chose. One that will not fit is refused."""
        if info.parameters:
            yield self._check_fit(title, info, workers)
        if is_large(info) and self._scopes[0].level == "quick":
            yield (
                f"{info.name} is large, so the quick level has only fp32 cases of loss, gradients, "
                "operators, update and resume; the full level, or a smaller model, has the rest"
            )
        if info.obstacle:
            yield (
                f"{info.name} is judged from tapes of the target's own steps, since "
                f"{info.obstacle}; a target that compiles gets no verdict on its gradients"
            )
        yield from (f"{info.name}: {remark}" for remark in info.remarks)
