"""Spreads messages over several TCP connections to each peer.

One connection carries at most its send buffer, 4 MB by default, per round trip.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.sockets import Sockets
from lightning_diloco.comm.work import Work
from lightning_diloco.tasks import side_by_side

# A smaller piece costs more to post than it gains.
_SMALLEST_PIECE_BYTES = 2**18
_TAGS = 2


def connect_again(context: Context, numbers: range) -> list[Context]:
    """Return further contexts of the same ranks, for point-to-point messages on the host. They connect side by side.

    `new_group` can't do that, because its calls must come in order and share one connection to the store.
    """
    store = context.group.get_group_store()

    def connect(number: int) -> Any:
        own_store = dist.PrefixStore(f"connection/{number}", store.clone())
        return dist.ProcessGroupGloo(own_store, context.rank, context.size, context.peers.timeout)

    def connect_all() -> list[Any]:
        return list(side_by_side((partial(connect, number) for number in numbers), len(numbers)))

    made: Sockets = {}
    return [context.with_group(group, made) for group in context.peers.connect(connect_all, made)]


class Connections:
    """Sends point-to-point messages over several contexts of the same ranks.

    Each `generation` has its own tags, because a failed sync leaves receives behind that can't be cancelled.
    """

    def __init__(self, contexts: Sequence[Context], generation: int) -> None:
        self._first_tag = generation * _TAGS
        self._contexts = contexts
        self.rank = contexts[0].rank
        self.size = contexts[0].size
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.device = torch.device("cuda" if contexts[0].carries_cuda else "cpu")

    def send_receive(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], tag: int, turn: int = 0, at_once: int = 1
    ) -> Work:
        """Like `Context.send_receive`, for message number `turn` of a series that has `at_once` messages in flight.

        Both ends must pass the same `turn` and `at_once`.
        Posting is expensive, so a message is cut into no more pieces than it takes to keep every connection busy.
        """
        assert 0 <= tag < _TAGS
        max_pieces = -(-len(self._contexts) // at_once)
        outgoing = self._spread(sends, turn, max_pieces)
        incoming = self._spread(receives, turn, max_pieces)
        by_context = zip(self._contexts, outgoing, incoming, strict=True)
        tag += self._first_tag
        return Work(*(context.send_receive(out, into, tag) for context, out, into in by_context if out or into))

    def _spread(self, messages: Mapping[int, Tensor], turn: int, max_pieces: int) -> list[dict[int, Tensor]]:
        pieces: list[dict[int, Tensor]] = [{} for _ in self._contexts]
        for peer, message in messages.items():
            count = max(1, min(max_pieces, message.nbytes // _SMALLEST_PIECE_BYTES))
            for index, piece in enumerate(message.view(-1).tensor_split(count), start=turn * count):
                pieces[index % len(pieces)][peer] = piece
        return pieces
