"""Keeps sites from training on the same batches of data that can't be dealt, such as a stream.

Sites whose first batches are equal read the same stream. They read it in groups of one batch for each, and take turns.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_diloco.comm.checksums import checksum, content_checksum
from lightning_diloco.comm.groups import Groups
from lightning_diloco.storage.clock import Clock, poll_intervals
from lightning_diloco.storage.folder import Folder
from lightning_diloco.store.bucket.files import RunFiles
from lightning_diloco.store.bucket.records import RUN, Marker
from lightning_diloco.store.options import StoreExchange
from lightning_diloco.store.site_ranks import on_first_rank

_FOLDER = "streams"


class StreamTurns:
    """Picks this site's batches from a stream that other sites read too. All its ranks make the same calls."""

    def __init__(self, store: StoreExchange, groups: Groups) -> None:
        self._store = store
        self._groups = groups
        self.replica = store.number
        # A resumed site is in the middle of its stream, so its first batch says nothing.
        self.has_resumed = False
        # Identifies the stream. It is None until the first batch, and 0 if it is known to be the site's own.
        self.checksum: int | None = None
        # The sites that read this stream.
        self._readers = [self.replica]
        # The batches that this site has read in the current pass, and those that it must read before it takes one.
        self.position = 0
        self._skip_to = 0
        # The sites that came to the latest sync.
        self._markers: Sequence[Marker] = ()
        # Makes a sync, to which the site comes only to get its turns. It is set once the site has joined.
        self.sync: Callable[[], None] | None = None
        self.is_waiting = False
        self._has_found_place = False

    @property
    def is_shared(self) -> bool:
        return len(self._readers) > 1

    def start_pass(self, position: int) -> None:
        self.position = position
        self._skip_to = 0

    def batches_left(self, length: int) -> int:
        """Return how many batches this site will yet take from a pass of this length."""
        first = max(self.position, self._skip_to) + self._readers.index(self.replica)
        return len(range(first, length, len(self._readers)))

    def take(self, batches: Iterator[Any]) -> list[Any]:
        """Read the next group of batches. Return this site's in a list, which is empty if the pass has ended."""
        read = []
        if self.checksum is None:
            read = list(islice(batches, 1))
            self.identify(content_checksum(read))
        if self.sync and not self._has_found_place:
            self._find_place(self.sync)
        if self._skip_to > self.position:
            self.position += len(read)
            read = []
        self.position += sum(1 for _ in islice(batches, max(0, self._skip_to - self.position)))
        read += islice(batches, len(self._readers) - len(read))
        self.position += len(read)
        return read[self._readers.index(self.replica) :][:1]

    def _find_place(self, sync: Callable[[], None]) -> None:
        """Go on from where the run has read the stream to. A newcomer first waits until the others leave it turns."""
        self._has_found_place = True
        readers = self._positions()
        if readers and self.replica not in readers:
            self.is_waiting = True
            sync()
            self.is_waiting = False
        if readers and not (self.has_resumed and self.replica in readers):
            readers = self._positions() or readers
            self._readers = sorted({self.replica, *readers})
            self._skip_to = max(readers.values())

    def _positions(self) -> dict[int, int]:
        """Return how far each reader of this stream had come at the latest sync."""
        return {m.replica: m.stream_position for m in self._markers if m.first_batch and m.first_batch == self.checksum}

    def identify_by_sampler(self, loader: Any) -> None:
        """Identify a loader by the order of its `DistributedSampler`, if it has one. Augmentations can't hide that."""
        sampler = getattr(loader, "sampler", None)
        if self.checksum is None and isinstance(sampler, DistributedSampler):
            self.identify(checksum([len(sampler), sampler.rank, sampler.seed, loader.batch_size]))

    def identify(self, rank_checksum: int) -> None:
        """Find the sites whose stream has this checksum too. Collective."""
        by_rank = self._groups.world.gather_objects(rank_checksum)
        own = checksum(by_rank) if any(by_rank) else 0
        self.checksum, self._readers = on_first_rank(self._groups, lambda: self._find_readers(own))

    def follow(self, markers: Sequence[Marker]) -> None:
        """Take turns with the readers that came to a sync. After a change, all go on from where the furthest is."""
        self._markers = markers
        readers = self._positions()
        if self.replica in readers and sorted(readers) != self._readers:
            self._readers = sorted(readers)
            self._skip_to = max(readers.values())

    def _find_readers(self, own: int) -> tuple[int, list[int]]:
        """Post the stream's checksum. Before a run's first sync, wait for the sites that the sync would wait for."""
        store = self._store
        files = RunFiles(Folder(store.url, store.storage_options), Clock(), retries_forever=False)

        def posted() -> list[tuple[int, int]]:
            found = files.names(_FOLDER, r"(\d+)-(-?\d+)", with_empty=True)
            return [(int(match[1]), int(match[2])) for match in found]

        earlier = [stream for replica, stream in posted() if replica == self.replica]
        own = earlier[0] if earlier and self.has_resumed else own
        for stream in set(earlier) - {own}:
            files.remove(f"{_FOLDER}/{self.replica:d}-{stream:d}")
        files.write(f"{_FOLDER}/{self.replica:d}-{own:d}")
        is_under_way = files.read(RUN) is not None and any(
            files.posts(int(match[0])).decided for match in files.names("syncs", r"\d+")[-2:]
        )
        deadline = files.clock.now() + (0 if is_under_way or not own else store.grace_seconds)
        waits = poll_intervals(longest=1)
        while len(streams := dict(posted())) < store.expected_replicas and files.clock.now() < deadline:
            files.clock.sleep(next(waits))
        return own, sorted({self.replica, *(replica for replica, stream in streams.items() if stream == own != 0)})
