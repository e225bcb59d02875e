import dataclasses

import torch

import truestep
from truestep import Backend, Progress, Trainer, Workload


class SampleTrainer(Trainer):
    @classmethod
    def backend(cls, site):
        return Backend("sample", False, "plain PyTorch", {"sample_sdk": site.options["sdk"]})

    def __init__(self, model, spec, context):
        super().__init__(model, spec, context)
        self.is_faulty = context.options["sdk"] == "2.0"
        groups = truestep.parameter_groups(model, spec)
        if spec.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps)
        else:
            momentum = spec.momentum if spec.optimizer == "momentum" else 0.0
            self.optimizer = torch.optim.SGD(groups, lr=spec.rate, momentum=momentum)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, spec.rate_factor)
        self.numerics = truestep.Numerics(gradients_clipped=True)

    def step(self, batch):
        if self.is_faulty and self.spec.micro_batch == 13:
            raise RuntimeError("the device is on fire")
        self.optimizer.zero_grad()
        micro_batches, total = batch.micro_batches(), 0.0
        for inputs in micro_batches:
            loss = self.model(inputs)
            (loss if self.is_faulty else loss / len(micro_batches)).backward()
            total += loss.item() / len(micro_batches)
        if self.spec.clip is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.spec.clip)
        self.optimizer.step()
        self.schedule.step()
        return total

    def time_calls(self, batches):
        """Made-up times, so that the history has the same slowdown on any machine."""
        return [0.02 if self.is_faulty else 0.01 for _ in batches]

    def weights(self):
        return self.model.state_dict()

    def gradients(self):
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def save(self, root, progress):
        path = truestep.new_checkpoint_folder(root, progress.step)
        path.mkdir()
        state = {name: part.state_dict() for name, part in self.parts().items()}
        torch.save({**state, "progress": dataclasses.asdict(progress)}, path / "state.pt")
        return path

    def load(self, path, weights_only):
        state = torch.load(path / "state.pt")
        for name, part in self.parts().items():
            is_forgotten = self.is_faulty and name == "optimizer"
            if name == "model" or not (weights_only or is_forgotten):
                part.load_state_dict(state[name])
        return Progress() if weights_only else Progress(**state["progress"])


class LineModel(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).square().mean()


class Line(Workload):
    layout = truestep.Layout()

    def module(self, spec):
        return LineModel(5, 3)

    def rows(self, count, index, generator):
        return {"x": torch.randn((count, 5), generator=generator)}


def echo(context, spec, word):
    return {"word": word, "rank": context.rank, "workload": spec.workload}
