"""Collectives over ranks of all replicas, which cross the slow link only between the replicas' leaders."""

import pickle
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

from lightning_diloco.comm.context import REDUCTIONS, Context, RankSet, Reduction
from lightning_diloco.comm.mailbox import Tag
from lightning_diloco.comm.peer_waits import PeerWaiter, name_ranks
from lightning_diloco.patches import do_nothing

# A tensor up to this size is gathered and reduced on every rank, which takes fewer round trips than a ring.
_SMALL_BYTES = 2**10


class TwoLevels(RankSet):
    """Runs collectives over the ranks of `inner` in every replica.

    `across` joins this rank with its counterparts in the other replicas.
    It has no process group of its own, because connecting all ranks to each other takes a round trip for each.
    """

    def __init__(self, inner: Context, across: Context, tag: Tag) -> None:
        self.inner = inner
        self.across = across
        self._tag = tag
        own = inner.ranks[inner.rank]
        self.ranks = tuple(rank + counterpart - own for counterpart in across.ranks for rank in inner.ranks)
        self.size = len(self.ranks)
        self.rank = self.ranks.index(own)
        self.peers = PeerWaiter(own, name_ranks([rank for rank in self.ranks if rank != own]), inner.peers.timeout)

    @override
    def _exchange(self, message: bytes, meanwhile: Callable[[], None] = do_nothing) -> list[bytes]:
        gather = self._gather_through_leader if self.inner.rank else self._gather_as_leader
        return gather(message, meanwhile)

    def gather_bytes(self, message: bytes, meanwhile: Callable[[], None]) -> list[bytes]:
        """Return every rank's message. `meanwhile` is called while the messages cross the link."""
        return self.peers.wait("an all-gather", partial(self._exchange, message, meanwhile))

    def _gather_through_leader(self, message: bytes, meanwhile: Callable[[], None]) -> list[bytes]:
        mailbox = self.inner.mailbox(self._tag)
        mailbox.expect([0])
        mailbox.send([0], message)
        meanwhile()
        (gathered,) = mailbox.receive([0])
        mailbox.flush()
        return pickle.loads(gathered)

    def _gather_as_leader(self, message: bytes, meanwhile: Callable[[], None]) -> list[bytes]:
        members = range(1, self.inner.size)
        mailbox = self.inner.mailbox(self._tag)
        mailbox.expect(members)
        of_replica = pickle.dumps([message, *mailbox.receive(members)])
        by_replica = self.across.gather_bytes(of_replica, self._tag, meanwhile)
        gathered = [each for messages in by_replica for each in pickle.loads(messages)]
        mailbox.send(members, pickle.dumps(gathered))
        mailbox.flush()
        return gathered

    def reduce(self, tensor: Tensor, op: Reduction) -> None:
        """Replace the tensor by its "sum", "max" or "min" over the ranks."""
        if tensor.nbytes > _SMALL_BYTES:
            for context in (self.inner, self.across):
                context.all_reduce(tensor, op).wait()
        elif self.size > 1:
            by_rank = self.gather_objects(tensor.detach().to("cpu", copy=True), "an all-reduce")
            tensor.detach().copy_(REDUCTIONS[op](torch.stack(by_rank), dim=0))
