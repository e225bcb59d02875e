"""A worker's handlers, called in the test's own process: no start-up, and no channel."""

import itertools
from pathlib import Path

from truestep.protocol.channel import Channel
from truestep.protocol.messages import Job, TrainerWrapper
from truestep.protocol.requests import Diagnose, Plan, Record, Survey
from truestep.runs.judging.judge import comparison
from truestep.runs.planning.own_models import OwnModel
from truestep.worker.rank import Rank
from truestep.worker.record import record
from truestep.worker.reference import compare, diagnose
from truestep.worker.survey import survey
from truestep.workloads.catalog import BUILT_IN
from truestep_torch.plugin import CPU

_EAGER = CPU.configs[0]


class Bench:
    def __init__(self, folder):
        self.folder, self.rank = folder, Rank(Channel(folder), 0, 1, 1)
        self._numbers = itertools.count()

    def job(self, spec, fault=None, trainer=CPU.trainer, workload=None):
        return Job(
            trainer,
            _EAGER.name,
            spec,
            workload or next(info for info in BUILT_IN if info.name == spec.workload),
            cache=self.folder,
            scratch=self.folder,
            features=(*_EAGER.from_stack, *_EAGER.from_plugin),
            wrapper=fault
            and TrainerWrapper("truestep.frontends.selftest.planted:with_fault", fault),
        )

    def train(self, spec, fault=None, trainer=CPU.trainer, workload=None, **plan):
        """`fault` is the name of one of the selftest's."""
        (folder := self.folder / str(next(self._numbers))).mkdir()
        plan = Plan(**{"steps": 3, **plan})
        job = self.job(spec, fault, trainer, workload)
        made = record(self.rank, job, Record(plan, folder))
        made.write(folder)
        return made.trace(folder)

    def surveyed(self, source, name):
        """The workload that the function `name` of a support module builds."""
        model = OwnModel(f"{source}:{name}", name, Path(__file__).parent)
        return survey(self.rank, Survey(model.unsurveyed(self.folder / f"sources_{name}")))

    def compare(self, check, *traces, **settings):
        return compare(self.rank, comparison(check, *traces, **settings))

    def diagnose(self, check, *traces, **settings):
        findings = self.compare(check, *traces, **settings).findings
        assert findings
        request = Diagnose(comparison(check, *traces, **settings), tuple(findings))
        return diagnose(self.rank, request)
