"""Maps ranks to their positions: replica, pipeline stage, data rank and tensor rank."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["replica", "stage", "data", "tensor"]


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, but is {value!r}.")


class Position(NamedTuple):
    replica: int
    stage: int
    data: int
    tensor: int


@dataclass(frozen=True, kw_only=True)
class Topology:
    """Maps a rank to (replica, pipeline stage, data rank, tensor rank). The replica is the outermost axis."""

    world_size: int
    ranks_per_replica: int = 1
    stages: int = 1
    tensor_size: int = 1

    def __post_init__(self) -> None:
        for name in ("world_size", "ranks_per_replica", "stages", "tensor_size"):
            check_count(name, getattr(self, name))
        if self.world_size % self.ranks_per_replica:
            raise ValueError(
                f"A world size of {self.world_size} (devices x nodes) can't be split into replicas of "
                f"{self.ranks_per_replica} ranks ({self.stages} pipeline stages, tensor size {self.tensor_size}). "
                f"Set `ranks_per_replica` to a divisor of {self.world_size}, or change the number of devices."
            )
        if self.ranks_per_replica % (self.stages * self.tensor_size):
            raise ValueError(
                f"A replica of {self.ranks_per_replica} ranks can't hold {self.stages} pipeline stages of tensor size "
                f"{self.tensor_size}. Make `ranks_per_replica` a multiple of {self.stages * self.tensor_size}."
            )

    @property
    def replicas(self) -> int:
        return self.world_size // self.ranks_per_replica

    @property
    def data_size(self) -> int:
        """The number of data ranks in one replica."""
        return self.ranks_per_replica // (self.stages * self.tensor_size)

    def position(self, rank: int) -> Position:
        rest, tensor = divmod(rank, self.tensor_size)
        rest, data = divmod(rest, self.data_size)
        return Position(*divmod(rest, self.stages), data, tensor)

    def rank(self, position: Position) -> int:
        replica, stage, data, tensor = position
        return ((replica * self.stages + stage) * self.data_size + data) * self.tensor_size + tensor

    @property
    def stage_leaders(self) -> list[int]:
        """The first rank of each stage of the first replica."""
        return [self.rank(Position(0, stage, 0, 0)) for stage in range(self.stages)]

    def data_shard(self, rank: int) -> tuple[int, int]:
        """Return (index, count) of the data shard that `rank` reads. A pipeline or tensor group shares one shard."""
        position = self.position(rank)
        return position.replica * self.data_size + position.data, self.replicas * self.data_size

    def partition(self, axes: Collection[Axis], stages: Sequence[int] | None = None) -> list[tuple[int, ...]]:
        """Return the sets of ranks that differ only along `axes`. With `stages`, only those stages' ranks count."""
        sets: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world_size):
            position = self.position(rank)
            if stages is None or position.stage in stages:
                fixed = tuple(value for axis, value in position._asdict().items() if axis not in axes)
                sets.setdefault(fixed, []).append(rank)
        return [tuple(ranks) for ranks in sets.values()]
