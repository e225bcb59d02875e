"""The ways in which a case can end other than by passing or finding a difference."""


class SetupError(Exception):
    """Bad input or a broken installation. The message names the cause and the cure."""


class Unsupported(Exception):
    """The target or the workload cannot run this case. The message is the reason."""


class WorkerError(Exception):
    """A worker crashed, raised or ran out of time."""

    exception = ""
    """What the worker raised, as `Type: message`, if that is how it ended."""
