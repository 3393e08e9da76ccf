"""DiLoCo: local steps, then `G -= outer_step(mean(G - x))` and `x = G`, one fragment at a time."""

import logging
import time
import warnings
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.groups import Groups
from lightning_diloco.comm.placement import Placed, align, reshard
from lightning_diloco.outer.background import Background, resolved
from lightning_diloco.outer.exchange import CollectiveExchange, DivergedError, Sync, Transfer
from lightning_diloco.outer.header import Flag, Header, OutOfStepError, meet
from lightning_diloco.outer.schedule import due_fragment, round_of
from lightning_diloco.outer.settings import Settings
from lightning_diloco.outer.weights import GlobalWeights

log = logging.getLogger("lightning_diloco")


class Engine:
    """The outer loop over given process groups. Every rank must make the same calls in the same order.

    `_connect`, `_due`, `_send`, `_receive` and `_settle` are all that depends on how the replicas reach each other.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        placed: Sequence[Placed],
        groups: Groups,
        settings: Settings,
    ) -> None:
        self.groups, self.settings, self.rule = groups, settings, settings.rule()
        self._device = next(model.parameters(), torch.empty(0)).device
        align(placed, list(model.buffers()), groups)
        self._connect(model, placed)
        self._optimizers = optimizers
        self._hooks = [opt.register_step_pre_hook(lambda *_: self.weights.note_trainable()) for opt in optimizers]

        self.steps = 0
        # (due step, result) of each sync that has left but is not applied yet, oldest first.
        self.in_flight: deque[tuple[int, Future[Sync]]] = deque()
        # The step at which each fragment last became `x = G`.
        self.synced_at = [0] * settings.fragments
        self.finished = False
        # What this rank tells the others in its next header.
        self.flags, self.batches = Flag.NONE, 0
        self.seconds_blocked = 0.0
        self.failure: Exception | None = None
        self.loss_sum: Tensor | float = 0.0
        self.loss_count = 0

    def note_loss(self, loss: Tensor | float) -> None:
        # Summed on the device, so that no step has to wait for it.
        self.loss_sum += loss.detach().float().mean() if isinstance(loss, Tensor) else loss
        self.loss_count += 1

    def step(self) -> list[Sync]:
        """Count one inner step, and sync what is due. Returns the syncs that were applied."""
        self.steps += 1
        self.finished = False
        self.weights.note_trainable()
        for fragment in self._due():
            self._launch(fragment)
        return self._apply_until(self.steps)

    def finish(self) -> list[Sync]:
        """Sync the last, partial round. Afterwards the model holds the global weights."""
        applied = self._apply_until(float("inf"))
        for fragment in self._due(finishing=True):
            self._launch(fragment)
        applied += self._apply_until(float("inf"))
        self.finished = True
        return applied

    def abandon_round(self) -> None:
        """End with the global weights as they are, and drop the local steps since."""
        self._settle()
        self.weights.overwrite_local()
        self.synced_at = [self.steps] * len(self.synced_at)
        self.finished = True

    def _launch(self, fragment: int) -> None:
        with self._blocking():
            moving = self.weights.depart(fragment)
            segments, buffers = list(self.weights.fragments[fragment]), self.weights.buffers
            changed = buffers.changed() if fragment == self.settings.fragments - 1 else {}
            header = Header(
                "a sync",
                self.steps,
                self.batches or self.steps,
                signature=zlib.crc32(repr((fragment, moving)).encode()),
                flags=self.flags,
                finite=buffers.are_sound(changed) and all(segment.is_finite() for segment in segments),
                has_buffers=bool(changed),
                loss_sum=float(self.loss_sum),
                loss_count=self.loss_count,
            )
            self.loss_sum, self.loss_count = 0.0, 0
            self._send(Transfer(fragment, header, segments, changed))

    def _apply_until(self, step: float) -> list[Sync]:
        applied = []
        while (sync := self._receive(step)) is not None:
            if sync.diverged:
                self._restart(sync)
            self.synced_at[sync.fragment] = self.steps
            applied.append(sync)
        return applied

    def _connect(self, model: nn.Module, placed: Sequence[Placed]) -> None:
        groups = self.groups
        self.replica, self.num_replicas = groups.position.replica, groups.topology.replicas
        self.weights = GlobalWeights(model, placed, groups, self.settings, owner=(self.replica, self.num_replicas))
        self._exchange = CollectiveExchange(groups, self.weights.codec, self.rule, self.weights.buffers)
        self._background = Background(self._device)

    def _due(self, finishing: bool = False) -> list[int]:
        """The fragments to launch now."""
        if finishing:
            return [fragment for fragment, synced_at in enumerate(self.synced_at) if synced_at < self.steps]
        fragment = due_fragment(self.steps, self.settings.sync_every, self.settings.fragments)
        return [] if fragment is None else [fragment]

    def _send(self, transfer: Transfer) -> None:
        exchange = partial(self._exchange.run, transfer)
        result = self._background.submit(exchange) if self.settings.overlap_steps else resolved(exchange())
        self.in_flight.append((self.steps + self.settings.overlap_steps, result))

    def _receive(self, step: float) -> Sync | None:
        """Complete the oldest sync, as `x = G`, if it is due by `step`."""
        if not self.in_flight or self.in_flight[0][0] > step:
            return None
        with self._blocking(self.in_flight[0][0] - self.settings.overlap_steps):
            sync = self.in_flight.popleft()[1].result()
            reshard(self.weights.model)
            for segment in self.weights.fragments[sync.fragment]:
                segment.apply()
            if sync.fragment == self.settings.fragments - 1:
                self.weights.buffers.adopt(self.groups.data.broadcast_object(sync.buffers) if sync.has_buffers else {})
        return sync

    def _settle(self) -> None:
        """Let the exchanges in flight stop using this rank's state and process groups."""
        for _, result in self.in_flight:
            result.result()

    def _restart(self, sync: Sync) -> None:
        warnings.warn(
            f"Replica {', '.join(map(str, sync.diverged))} had NaN or infinite weights in round "
            f"{self.round(sync.step)} and was left out of the mean. It restarts from the global weights with a fresh "
            "inner optimizer.",
            stacklevel=1,
        )
        if self.replica in sync.diverged:
            with self._blocking():
                self._settle()
                self.weights.overwrite_local()
            for optimizer in self._optimizers:
                _reset(optimizer)
            self._zero_error_feedback()

    def _zero_error_feedback(self) -> None:
        for bucket in (bucket for segment in self.weights.segments for bucket in segment.buckets):
            if bucket.sent_error is not None:
                bucket.sent_error.zero_()

    def round(self, step: int | None = None) -> int:
        return round_of(self.steps if step is None else step, self.settings.sync_every)

    def wait(self) -> None:
        """Bring the state to rest for saving: the exchanges in flight end, but are not applied."""
        self._settle()

    def meet(self, kind: str, signature: int = 0) -> list[Header]:
        """Check that all ranks are about to do the same thing."""
        with self._blocking():
            self._settle()
            return meet(Header(kind, self.steps, self.batches, signature, self.flags), self.groups)

    def global_weights(self) -> AbstractContextManager[None]:
        """A context in which the model holds the global weights. Crosses no slow link."""
        return nullcontext() if self.finished else self.weights.shown()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for segment in self.weights.segments:
            segment.kept_views.clear()  # they would hold the memory of a model that has left its device

    @contextmanager
    def _blocking(self, step: int | None = None) -> Iterator[None]:
        """Time a part of a sync, and name the round if it fails."""
        if self.failure is not None:
            raise RuntimeError(f"The replicas can't meet any more: {self.failure}")
        on_cuda = self._device.type == "cuda"
        if on_cuda:
            torch.cuda.current_stream(self._device).synchronize()
        started = time.perf_counter()
        try:
            own_device = torch.cuda.device(self._device) if on_cuda else nullcontext()
            with own_device, torch.no_grad(), torch.profiler.record_function("diloco.sync"):
                yield
        except RuntimeError as error:
            self.failure = error
            if isinstance(error, OutOfStepError | DivergedError | torch.OutOfMemoryError):
                raise
            message = (
                f"Rank {self.groups.rank} lost a peer in round {self.round(step)}: it died, or did not come within "
                f"`timeout` ({self.groups.timeout}). Check the other ranks' logs and resume from the last checkpoint."
            )
            log.error(message)
            raise RuntimeError(f"{message} Cause: {error}") from error
        finally:
            self.seconds_blocked += time.perf_counter() - started


def _reset(optimizer: Optimizer) -> None:
    optimizer.zero_grad()
    if isinstance(optimizer, torch.optim.Adagrad):  # builds its state in its constructor only
        for values in optimizer.state.values():
            values["step"].zero_()
            values["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()
