"""Bucketed collectives over a set of ranks."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from typing_extensions import override

from lightning_diloco.comm import sockets
from lightning_diloco.comm.buckets import check_cap, plan_buckets
from lightning_diloco.comm.mailbox import Mailbox, Tag
from lightning_diloco.comm.peer_waits import PeerWaiter, name_ranks
from lightning_diloco.comm.work import Work
from lightning_diloco.comm.world import backend_for, world
from lightning_diloco.patches import do_nothing

T = TypeVar("T")
Tensors = Tensor | Sequence[Tensor]
Reduction = Literal["sum", "mean", "max", "min"]

DEFAULT_TIMEOUT = timedelta(minutes=30)
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise ValueError(f"`timeout` must be a positive `datetime.timedelta`, but is {timeout!r}.")


class RankSet(ABC):
    """Ranks that can exchange objects. `rank` and `src` are indices into `ranks`, not global ranks."""

    ranks: tuple[int, ...]
    size: int
    rank: int
    peers: PeerWaiter

    @abstractmethod
    def _exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's message."""

    def gather_objects(self, value: T, operation: str = "an all-gather") -> list[T]:
        """Return every rank's picklable `value`, in rank order. `operation` names the wait in messages."""
        if self.ranks == (self.peers.rank,):
            return [value]
        return list(map(pickle.loads, self.peers.wait(operation, partial(self._exchange, pickle.dumps(value)))))

    def broadcast_object(self, value: T, src: int = 0) -> T:
        """Return the picklable `value` of rank `src`. This call blocks."""
        values = self.gather_objects([value] * (self.rank == src), "a broadcast")
        return value if self.rank == src else values[src][0]


class Context(RankSet):
    """Runs collectives over `ranks` (default: all). CPU tensors go over Gloo and CUDA tensors over `cuda_backend`.

    Every rank of the world must build every context, in the same order, even if it is not one of `ranks`.
    With `cuda_backend="gloo"`, CUDA tensors are copied through host memory.
    `rank`, `src` and the peers in `send_receive` are indices into `ranks`, not global ranks.
    """

    def __init__(
        self,
        ranks: Sequence[int] | None = None,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
        cuda_backend: str = "nccl",
        bucket_mb: float = 25,
    ) -> None:
        check_cap("bucket_mb", bucket_mb)
        own_rank, world_size = world()
        self.ranks = tuple(range(world_size) if ranks is None else sorted(ranks))
        if not self.ranks or len(set(self.ranks) & set(range(world_size))) != len(self.ranks):
            raise ValueError(f"`ranks` must be distinct ranks from 0 to {world_size - 1}, but is {ranks}.")
        self.size = len(self.ranks)
        self.rank = self.ranks.index(own_rank) if own_rank in self.ranks else -1
        self.bucket_mb = bucket_mb
        self._backend = backend_for(cuda_backend)
        self.carries_cuda = self._backend != "gloo"
        self.peers = PeerWaiter(own_rank, name_ranks([rank for rank in self.ranks if rank != own_rank]), timeout)
        self.group: Any = None
        self.sockets: sockets.Sockets = {}
        self._mailboxes: dict[Tag, Mailbox] = {}
        self.open()

    def open(self) -> None:
        """Build the process group, as the constructor does. Every rank of the world must call it."""
        if dist.is_initialized():
            build = partial(dist.new_group, list(self.ranks), self.peers.timeout, self._backend)
            self.sockets = {}
            self.group = self.peers.connect(build, self.sockets) if self.rank >= 0 and self.size > 1 else build()

    def with_group(self, group: Any, made: sockets.Sockets) -> "Context":
        """Return a context of the same ranks over other connections."""
        other = copy(self)
        other.group, other.sockets, other._mailboxes = group, made, {}
        return other

    def close(self, *, has_failed: bool = False, keeps_group: bool = False) -> None:
        """Free the process group with its threads and connections. With `keeps_group`, only drop the reference.

        After a failure, NCCL's operations are aborted, because waiting for them could take forever.
        """
        group, self.group = self.group, None
        self._mailboxes = {}
        if group is None or self.rank < 0 or keeps_group:
            return
        sockets.close(self.sockets)
        if has_failed and self.carries_cuda:
            group.abort()
        with suppress(ValueError):  # it was destroyed together with the default group
            dist.destroy_process_group(group)

    def all_reduce(self, tensors: Tensors, op: Reduction = "sum", *, bucket_mb: float | None = None) -> Work:
        """Replace each tensor by its reduction over the ranks."""
        _check_reduction(op, tensors)
        torch_op = getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper())
        start = partial(dist.all_reduce, op=torch_op, group=self.group, async_op=True)
        return self._in_place("an all-reduce", tensors, start, bucket_mb, divide=op == "mean")

    def broadcast(self, tensors: Tensors, src: int = 0, *, bucket_mb: float | None = None) -> Work:
        """Replace each tensor by its value on rank `src`."""

        def start(flat: Tensor) -> Any:
            # Send bytes, because Gloo supports few dtypes.
            return dist.broadcast(flat.view(torch.uint8), self.ranks[src], self.group, async_op=True)

        return self._in_place("a broadcast", tensors, start, bucket_mb, divide=False)

    def all_gather(self, outputs: Tensors, inputs: Tensors, *, bucket_mb: float | None = None) -> Work:
        """Fill each output, `size` times as large as its input, with every rank's input in rank order."""
        return self._by_rows("an all-gather", outputs, inputs, bucket_mb, output_rows=self.size, input_rows=1)

    def reduce_scatter(
        self, outputs: Tensors, inputs: Tensors, op: Reduction = "sum", *, bucket_mb: float | None = None
    ) -> Work:
        """Reduce each input, `size` times as large as its output, and keep this rank's part."""
        _check_reduction(op, inputs)
        return self._by_rows("a reduce-scatter", outputs, inputs, bucket_mb, output_rows=1, input_rows=self.size, op=op)

    def all_to_all(self, outputs: Tensors, inputs: Tensors, *, bucket_mb: float | None = None) -> Work:
        """Cut each input into `size` equal parts, and send part i to rank i. Output part i comes from rank i."""
        return self._by_rows("an all-to-all", outputs, inputs, bucket_mb, output_rows=self.size, input_rows=self.size)

    def barrier(self) -> Work:
        """Return a handle that completes when every rank has called `barrier`. This never touches a GPU."""
        start = partial(dist.all_reduce, group=self.group, async_op=True)
        return self._in_place("a barrier", torch.zeros(1, device="cpu"), start, None, divide=False)

    def broadcast_module(self, module: nn.Module, src: int = 0) -> Work:
        """Give every rank the parameters and buffers of rank `src`."""
        return self.broadcast([*module.parameters(), *module.buffers()], src)

    def all_reduce_gradients(self, module: nn.Module, op: Reduction = "mean") -> Work:
        """Reduce the module's gradients. A missing gradient counts as zero, and stays None if no rank has it."""
        parameters = list(module.parameters())
        used = torch.tensor([parameter.grad is not None for parameter in parameters], dtype=torch.int32)
        self.all_reduce(used).wait()
        for parameter, users in zip(parameters, used.tolist(), strict=True):
            if users and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return self.all_reduce([parameter.grad for parameter in parameters if parameter.grad is not None], op)

    @override
    def _exchange(self, message: bytes) -> list[bytes]:
        return self.gather_bytes(message, Tag.OBJECTS)

    def gather_bytes(self, message: bytes, tag: Tag, meanwhile: Callable[[], None] = do_nothing) -> list[bytes]:
        """Return every rank's message, and call `meanwhile` while they travel. The caller watches the wait."""
        others = [rank for rank in range(self.size) if rank != self.rank]
        mailbox = self.mailbox(tag)
        mailbox.expect(others)
        mailbox.send(others, message)
        meanwhile()
        messages = mailbox.receive(others)
        mailbox.flush()
        messages.insert(self.rank, message)
        return messages

    def mailbox(self, tag: Tag) -> Mailbox:
        self._has_peers()
        if tag not in self._mailboxes:
            self._mailboxes[tag] = Mailbox(self.group, tag)
        return self._mailboxes[tag]

    def send_receive(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], tag: int = 0) -> Work:
        """Send and receive one tensor per peer, without copying.

        The tensors must be contiguous, and on a device that the backend supports.
        Gloo reports these operations as completed only after they were waited for.
        """

        def post() -> list[Any]:
            # Only NCCL needs a batch, which costs more to build than a small message.
            if not any(tensor.is_cuda for tensor in (*sends.values(), *receives.values())):
                posted = [self.group.recv([tensor], peer, tag) for peer, tensor in receives.items()]
                return posted + [self.group.send([tensor], peer, tag) for peer, tensor in sends.items()]
            calls = [(dist.irecv, *item) for item in receives.items()] + [(dist.isend, *item) for item in sends.items()]
            return dist.batch_isend_irecv(
                [dist.P2POp(call, tensor, self.ranks[peer], self.group, tag) for call, peer, tensor in calls]
            )

        if not sends and not receives:
            return Work()
        # Posting is watched too: it fails on a broken connection, and blocks if the connection is made on first use.
        waiter = partial(self.peers.wait, "a transfer")
        return Work(*waiter(post), waiter=waiter)

    def for_wire(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or a copy in host memory if the backend doesn't support the tensor's device."""
        return tensor if self.carries_cuda else tensor.cpu().contiguous()

    def _has_peers(self) -> bool:
        if self.rank < 0:
            raise RuntimeError(f"Rank {world()[0]} is not in this context. Call it only on ranks {self.ranks}.")
        if self.size > 1 and self.group is None:
            raise RuntimeError("This process group was closed when its run ended. Use it only while the run lasts.")
        return self.size > 1

    def _plan(self, tensors: list[Tensor], bucket_mb: float | None) -> list[list[int]]:
        return plan_buckets(tensors, self.bucket_mb if bucket_mb is None else bucket_mb)

    def _in_place(
        self, name: str, given: Tensors, start: Callable[[Tensor], Any], bucket_mb: float | None, divide: bool
    ) -> Work:
        def unpack(flat: Tensor, parts: list[Tensor]) -> None:
            if divide:
                flat.div_(self.size)
            if flat.data_ptr() != parts[0].data_ptr():
                _copy_columns(flat.view(1, -1), parts)

        tensors = _as_list(given)
        work = Work(waiter=partial(self.peers.wait, name))
        if not self._has_peers():
            return work
        for bucket in self._plan(tensors, bucket_mb):
            parts = [tensors[index] for index in bucket]
            flat = self.for_wire(_join_columns(parts, rows=1).view(-1))
            work.add(start(flat), partial(unpack, flat, parts))
        return work

    def _by_rows(
        self,
        name: str,
        given_outputs: Tensors,
        given_inputs: Tensors,
        bucket_mb: float | None,
        output_rows: int,
        input_rows: int,
        op: Reduction | None = None,
    ) -> Work:
        """Send row i of each bucket to rank i, with an all-to-all.

        Gloo's own all-gather and reduce-scatter take four times as long.
        """

        def unpack(received: Tensor, parts: list[Tensor]) -> None:
            if op is not None:
                received = REDUCTIONS[op](received, dim=0, keepdim=True)
            _copy_columns(received.div_(self.size) if op == "mean" else received, parts)

        outputs = _as_list(given_outputs)
        inputs = _as_list(given_inputs)
        work = Work(waiter=partial(self.peers.wait, name))
        wanted = [(tensor.numel() * output_rows / input_rows, tensor.dtype) for tensor in inputs]
        found = [(tensor.numel(), tensor.dtype) for tensor in outputs]
        if wanted != found or any(tensor.numel() % input_rows for tensor in inputs):
            raise ValueError(
                f"Over {self.size} ranks each input must split into {input_rows} equal parts, and its output must hold "
                f"{output_rows} of them: expected outputs of (size, dtype) {wanted}, got {found}."
            )
        # The cap bounds the whole message, so it applies to the larger side.
        for bucket in self._plan(inputs if input_rows > 1 else outputs, bucket_mb):
            rows = _join_columns([inputs[index] for index in bucket], input_rows)
            parts = [outputs[index] for index in bucket]
            if not self._has_peers():
                unpack(rows, parts)
                continue
            sent = self.for_wire(rows).expand(self.size, -1).contiguous()
            received = torch.empty_like(sent)
            operation = dist.all_to_all_single(
                received.view(torch.uint8), sent.view(torch.uint8), group=self.group, async_op=True
            )
            work.add(operation, partial(unpack, received, parts))
        return work


def _as_list(tensors: Tensors) -> list[Tensor]:
    return [tensor.detach() for tensor in ([tensors] if isinstance(tensors, Tensor) else tensors)]


def _check_reduction(op: str, tensors: Tensors) -> None:
    if op not in REDUCTIONS:
        raise ValueError(f"`op` must be one of {list(REDUCTIONS)}, but is {op!r}.")
    if op == "mean" and not all(tensor.is_floating_point() or tensor.is_complex() for tensor in _as_list(tensors)):
        raise TypeError('The mean of integer tensors does not fit in them. Convert them to float, or use op="sum".')


def _join_columns(parts: list[Tensor], rows: int) -> Tensor:
    if len(parts) == 1:
        return parts[0].contiguous().view(rows, -1)
    return torch.cat([part.reshape(rows, -1) for part in parts], dim=1)


def _copy_columns(matrix: Tensor, parts: list[Tensor]) -> None:
    columns = matrix.split([part.numel() // len(matrix) for part in parts], dim=1)
    for part, block in zip(parts, columns, strict=True):
        if part.is_contiguous():
            part.view(block.shape).copy_(block)
        else:
            part.copy_(block.reshape(part.shape))
