"""The workloads that `hf:NAME` names. Stored bundles find `Pretrained` by this module's name."""

from truestep.workloads.pretrained.workload import Pretrained

__all__ = ["Pretrained"]
