"""The processes that `torchrun` starts. Alone, a process is a team of one."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed

from bicrcl.errors import BicrclError, CheckFailed
from bicrcl.progress import log

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # one process may be saving a run, or reading a slow disk


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    device: str = "cpu"

    @property
    def leads(self) -> bool:
        """The leader writes the files."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This process's rows of anything that all of them hold."""
        return slice(self.rank, None, self.size)

    def add_up(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _together():
                distributed.all_reduce(tensor)

    def wait(self) -> None:
        if self.size > 1:
            self.add_up(signal := torch.zeros(1, device=self.device))
            signal.item()

    def agree(self, digest: str) -> bool:
        """Whether every process has this hexadecimal digest."""
        ours = torch.tensor(list(bytes.fromhex(digest)), device=self.device)
        self.add_up(moments := torch.stack([ours, ours**2]))
        return bool((moments[0] ** 2 == self.size * moments[1]).all())

    def spread(
        self,
        batches: Sequence[list[T]],
        compute: Callable[[list[T]], Iterator[Tensor]],
        row: Tensor,
    ) -> Iterator[Tensor]:
        """Every batch's result, in order, in every process, though each computes only its share.

        `compute` yields a result for each batch's worth of its items. `row` is like one item's.
        """
        ours = compute([item for batch in batches[self.share] for item in batch])
        if self.size == 1:
            yield from ours
            return
        for start in range(0, len(batches), self.size):
            turn = batches[start : start + self.size]
            results = [
                next(ours).contiguous()
                if owner == self.rank
                else row.new_empty(len(batch), *row.shape)
                for owner, batch in enumerate(turn)
            ]
            with _together():
                for owner, result in enumerate(results):
                    distributed.broadcast(result, owner)
            yield from results
        next(ours, None)  # lets it close its progress bar


@contextlib.contextmanager
def joined(device: str) -> Iterator[Team]:
    """The team that the environment describes. Only its leader reports progress."""
    size = int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1
    if size == 1:
        yield Team()
        return
    gpu, level = device != "cpu" and torch.cuda.is_available(), log.level
    if gpu:
        local = int(os.environ.get("LOCAL_RANK", "0"))
        if local >= torch.cuda.device_count():
            raise BicrclError(
                "torchrun started more processes than there are GPUs; lower --nproc-per-node"
            )
        torch.cuda.set_device(local)
    if ours := not distributed.is_initialized():
        distributed.init_process_group("nccl" if gpu else "gloo", timeout=PATIENCE)
    team = Team(distributed.get_rank(), size, "cuda" if gpu else "cpu")
    log.setLevel(level if team.leads else logging.ERROR)
    try:
        yield team
    finally:
        log.setLevel(level)
        if ours:
            distributed.destroy_process_group()


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CheckFailed("another process of this training has stopped") from error
