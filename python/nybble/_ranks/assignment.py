"""What a follower is told to do."""

from collections.abc import Callable
from dataclasses import dataclass

from nybble import _core


@dataclass(frozen=True)
class Assignment:
    rank: int
    ranks: int
    socket: int  # the descriptor, in the follower
    gpu: int | None
    nccl_library: str
    open_model: Callable[..., _core.Model]  # takes `rank`
    options: _core.EngineOptions

    def run(self) -> None:
        """Raises when the group ends."""
        if self.gpu is not None:
            _core.use_gpu(self.gpu)
        group = _core.Group(self.rank, self.ranks, [self.socket], self.nccl_library)
        _core.follow(self.open_model(rank=self.rank), self.options, group)
