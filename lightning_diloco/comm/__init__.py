"""Process groups and collectives. This is the only package that runs `torch.distributed` collectives."""

from lightning_diloco.comm.buckets import plan_buckets
from lightning_diloco.comm.context import Context
from lightning_diloco.comm.topology import Topology
from lightning_diloco.comm.work import Work

__all__ = ["Context", "Topology", "Work", "plan_buckets"]
