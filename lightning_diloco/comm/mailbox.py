"""Passes messages of any length over Gloo, in half a round trip each.

Gloo sends nothing until the receiver has asked for it, so the receives are posted one message ahead.
It accepts a message that is shorter than the receiver's buffer, so only a long one needs its length sent first.
"""

import struct
from collections import defaultdict, deque
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

_INBOX_BYTES = 2**15
_LENGTH = struct.Struct("<q")
_POSTED = 2


class Tag(IntEnum):
    """The kinds of message that share connections with a sync's buckets, whose tags count up from 0.

    A mailbox also uses the next number, for what doesn't fit its inbox.
    """

    OBJECTS = 2**30
    WORLD = OBJECTS + 2
    ALL_DATA = OBJECTS + 4
    HEADERS = OBJECTS + 6
    TOTALS = OBJECTS + 8
    BUFFERS = OBJECTS + 9


class Mailbox:
    """Sends and receives one kind of message.

    Posting fails once a peer has closed its end, so `expect` must come before the `send` that lets that peer finish.
    """

    def __init__(self, group: Any, tag: Tag) -> None:
        self._group = group
        self._tag = tag
        self._posted: dict[int, deque[tuple[Tensor, Any]]] = defaultdict(deque)
        self._sending: list[Any] = []

    def expect(self, peers: Iterable[int]) -> None:
        for peer in peers:
            while len(self._posted[peer]) < _POSTED:
                inbox = torch.empty(_INBOX_BYTES, dtype=torch.uint8, device="cpu")
                self._posted[peer].append((inbox, self._group.recv([inbox], peer, self._tag)))

    def send(self, peers: Iterable[int], message: bytes) -> None:
        framed = torch.frombuffer(bytearray(_LENGTH.pack(len(message)) + message), dtype=torch.uint8)
        for peer in peers:
            self._sending.append(self._group.send([framed[:_INBOX_BYTES]], peer, self._tag))
            if len(framed) > _INBOX_BYTES:
                self._sending.append(self._group.send([framed[_INBOX_BYTES:]], peer, self._tag + 1))

    def receive(self, peers: Iterable[int]) -> list[bytes]:
        parts = []
        receiving = []
        for peer in peers:
            inbox, work = self._posted[peer].popleft()
            work.wait()
            size = _LENGTH.size + _LENGTH.unpack_from(inbox.numpy().data)[0]
            parts.append([inbox[_LENGTH.size : size]])
            if size > _INBOX_BYTES:
                parts[-1].append(inbox.new_empty(size - _INBOX_BYTES))
                receiving.append(self._group.recv([parts[-1][-1]], peer, self._tag + 1))
        for work in receiving:
            work.wait()
        return [b"".join(part.numpy().data for part in message) for message in parts]

    def flush(self) -> None:
        sending, self._sending = self._sending, []
        for work in sending:
            work.wait()
