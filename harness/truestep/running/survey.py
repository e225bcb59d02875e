"""Having a worker look a user's model over, and telling the user what came of it."""

from __future__ import annotations

import dataclasses
import fcntl
import functools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.planning import capacity, footprint
from truestep.planning.own_models import OwnModel
from truestep.planning.scope import LARGE_PARAMETERS
from truestep.target import WorkloadInfo

if TYPE_CHECKING:
    from truestep.running.run import Run


def surveyed(run: Run, model: OwnModel) -> WorkloadInfo:
    """Once to a run, whichever of its processes asks first."""
    folder = run.workdir.run / "models" / model.name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "info.json").open("a+", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if text := file.read():
            return WorkloadInfo.from_json(json.loads(text))
        run.workdir.tell(f"looking {model.title} over")
        info = _survey(run, model.unsurveyed(folder / "sources"))
        json.dump(dataclasses.asdict(info), file)
        return info


def _survey(run: Run, info: WorkloadInfo) -> WorkloadInfo:
    """In the first target's interpreter that has the model's libraries."""
    workload, reasons = dataclasses.asdict(info), []
    for scope in {scope.selection.name: scope for scope in run.scopes}.values():
        ask = functools.partial(run.client(scope).ask_reference, scope, workload=workload)
        try:
            if parameters := ask("truestep.worker.survey:count_parameters"):
                _check_fit(run, info.summary, parameters, workers=1)
            found = ask("truestep.worker.survey:survey", title=info.summary)
        except (Unsupported, WorkerError) as reason:
            reasons.append(str(reason))
            continue
        arguments = {**json.loads(info.arguments), **found.pop("arguments")}
        return WorkloadInfo.from_json({**workload, **found, "arguments": json.dumps(arguments)})
    raise SetupError(f"no target can build the workload: {'; '.join(dict.fromkeys(reasons))}")


def _check_fit(run: Run, title: str, parameters: int, workers: int) -> str:
    memory = capacity.free_memory() + capacity.held_by_workers()
    return footprint.check_fit(title, parameters, run.scopes, workers, memory, run.workdir.run)


def remarks(run: Run, workers: int) -> Iterator[str]:
    """What was found of each model that the user chose. One that will not fit is refused."""
    for info in (run.workloads[name] for name in run.chosen):
        if info.parameters:
            title = info.summary if info.name in run.workloads.own else info.name
            yield _check_fit(run, title, info.parameters, workers)
        if info.parameters >= LARGE_PARAMETERS and run.settings.level == "quick":
            yield (
                f"{info.name} is large, so the quick level has only fp32 cases of loss, "
                "gradients, update and resume; the full level, or a smaller model, has the rest"
            )
        if info.obstacle:
            yield (
                f"{info.name}'s loss, gradients and buffers cannot be judged against the CPU, "
                f"since {info.obstacle}; its updates and checkpoints still can"
            )
