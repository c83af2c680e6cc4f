"""What the training loader means for the choice of steps to time."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from time import perf_counter
from typing import Any

from torch.utils.data import dataloader

from ...core.side_table import SideTable
from ...core.watcher import Watcher

MAX_DRAINING_STEPS = 16
RESTART_SHARE = 0.05  # of an epoch; a quicker restart of the workers is not worth the wait
LONGEST_EPOCH_STEPS, LONGEST_EPOCH_SECONDS = 100, 30.0


@dataclasses.dataclass
class Loading:
    """One loader with workers."""

    ahead: int  # batches that they prepare in advance
    length: int | None
    restarts: bool
    start_seconds: float = 0.0  # from `iter` to the first batch
    started: float | None = None
    batches: int = 0


class Loaders:
    def __init__(self) -> None:
        self._all: list[Loading] = []
        self._known: SideTable[Loading] = SideTable()  # by loader and by iterator

    def install(self, watcher: Watcher) -> None:
        several = dataloader._MultiProcessingDataLoaderIter
        watcher.wrap(several, "__init__", before=self._starting)
        watcher.wrap(several, "_next_data", after=self._delivered)

    def count_anew(self) -> None:
        for loading in self._all:
            loading.batches = 0

    def steps_to_drain(self, steps: int) -> int:
        """After a pause the workers are ahead, and even a slow loader seems to cost nothing."""
        loading = self._training(steps)
        if loading is None:
            return 0
        return min(math.ceil(loading.ahead * steps / loading.batches), MAX_DRAINING_STEPS)

    def short_epoch(self, steps: int, step_seconds: float) -> int:
        """The steps of an epoch, if it is so short that starting the workers again matters."""
        loading = self._training(steps)
        if loading is None or not (loading.restarts and loading.length):
            return 0
        length = math.ceil(loading.length / max(round(loading.batches / steps), 1))
        seconds = length * step_seconds + loading.start_seconds
        is_short = length <= LONGEST_EPOCH_STEPS and seconds <= LONGEST_EPOCH_SECONDS
        return length if is_short and loading.start_seconds >= RESTART_SHARE * seconds else 0

    def _training(self, steps: int) -> Loading | None:
        """The first that kept up with the steps since `count_anew`; the loop may read ahead."""
        return next((each for each in self._all if each.batches >= max(steps // 2, 1)), None)

    def _starting(self, args: tuple[Any, ...], _: object) -> None:
        iterator, loader = args[:2]
        loading = self._known.get(loader)
        if loading is None:
            length = None
            with contextlib.suppress(Exception):  # an iterable dataset need not have one
                length = len(loader)
            ahead = loader.num_workers * (loader.prefetch_factor or 2)
            loading = Loading(ahead, length, not loader.persistent_workers)
            self._all.append(loading)
            self._known.put(loader, loading)
        loading.started = perf_counter()
        self._known.put(iterator, loading)

    def _delivered(self, args: tuple[Any, ...], _: object) -> None:
        if loading := self._known.get(args[0]):
            loading.batches += 1
            if loading.started is not None:
                loading.start_seconds, loading.started = perf_counter() - loading.started, None
