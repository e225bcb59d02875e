"""What surrounds a request: how a worker is set up, the job, and the forms of an answer."""

from __future__ import annotations

import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Mapping, Protocol, TypeVar

from truestep.findings.imitated import Imitation
from truestep.optimizers import Optimizer
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo

ReplyT = TypeVar("ReplyT")


@dataclass(frozen=True)
class WorkerSettings:
    distributed: bool = False
    ranks: int = 1
    nodes: int = 1
    threads: int = 1
    """Each rank's share of the cores of pytest's machine."""
    host: str = ""
    """The name of pytest's machine, if a launcher may take the worker to other cores."""
    environment: Mapping[str, str] = field(default_factory=dict)
    optimizers: tuple[Optimizer, ...] = ()
    """The optimizers that plugins have added."""
    imitations: tuple[Imitation, ...] = ()
    """The imitations that plugins have added."""
    bell: str = ""
    """With a rank's number, the name of the bell that tells it of a request."""
    callers_bell: str = ""


@dataclass(frozen=True)
class TrainerWrapper:
    """Names `factory(trainer_class, argument)`, which gives the class to build in its place."""

    factory: str
    argument: str = ""


@dataclass(frozen=True)
class Job:
    """The trainer that a request to the target is about."""

    trainer: str
    config: str
    spec: RunSpec
    workload: WorkloadInfo
    cache: Path
    scratch: Path
    features: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    data: Mapping[str, Any] = field(default_factory=dict)
    wrapper: TrainerWrapper | None = None


class Request(Generic[ReplyT]):
    """A dataclass that a worker answers with the dataclass `ReplyT`."""

    @classmethod
    def reply_type(cls) -> type[ReplyT]:
        (reply,) = typing.get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
        return typing.cast("type[ReplyT]", reply)


class JobRequest(Request[ReplyT]):
    """A request that comes with a `Job`."""


class Ask(Protocol):
    """Puts a request to a worker of one process."""

    def __call__(self, request: Request[ReplyT], /) -> ReplyT: ...


@dataclass(frozen=True)
class Envelope:
    name: str
    """The name of the request's class."""
    request: Any
    job: Job | None = None


@dataclass(frozen=True)
class Answer:
    """One rank's answer to a request. Exactly one field is set."""

    result: Any = None
    unsupported: str | None = None
    setup_error: str | None = None
    error: str | None = None
