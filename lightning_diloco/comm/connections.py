"""Several TCP connections to each peer. One carries at most its send buffer, 4 MB by default, in a round trip."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_diloco.comm.context import Context
from lightning_diloco.comm.work import Work

# A smaller piece costs more to post than it gains.
_SMALLEST_PIECE_BYTES = 2**18
_TAGS = 2


class Connections:
    """Point-to-point messages over contexts of the same ranks.

    Each `generation` has tags of its own, because a sync that fails leaves receives that can't be cancelled.
    """

    def __init__(self, contexts: Sequence[Context], generation: int) -> None:
        self._first_tag = generation * _TAGS
        self._contexts, self.rank, self.size = contexts, contexts[0].rank, contexts[0].size
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.device = torch.device("cuda" if contexts[0].carries_cuda else "cpu")

    def send_receive(
        self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], tag: int, turn: int = 0, at_once: int = 1
    ) -> Work:
        """Like `Context.send_receive`, for number `turn` of a series with `at_once` under way. Both ends give those.

        Posting is dear, so a message is cut into no more pieces than it takes to keep every connection busy.
        """
        assert 0 <= tag < _TAGS
        most = -(-len(self._contexts) // at_once)
        each = zip(self._contexts, self._spread(sends, turn, most), self._spread(receives, turn, most), strict=True)
        tag += self._first_tag
        return Work(*(context.send_receive(out, into, tag) for context, out, into in each if out or into))

    def _spread(self, messages: Mapping[int, Tensor], turn: int, most: int) -> list[dict[int, Tensor]]:
        pieces: list[dict[int, Tensor]] = [{} for _ in self._contexts]
        for peer, message in messages.items():
            count = max(1, min(most, message.nbytes // _SMALLEST_PIECE_BYTES))
            for index, piece in enumerate(message.view(-1).tensor_split(count), start=turn * count):
                pieces[index % len(pieces)][peer] = piece
        return pieces
