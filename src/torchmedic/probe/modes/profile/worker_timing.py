"""Times the loaders' workers, which decide how many steps must pass or be timed."""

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
class WorkerTiming:
    """What is known of one loader that has workers."""

    ahead: int  # batches that they prepare in advance
    length: int | None
    restarts: bool
    start_seconds: float = 0.0  # from `iter` to the first batch
    started: float | None = None
    batches: int = 0


class WorkerTimings:
    def __init__(self) -> None:
        self._all: list[WorkerTiming] = []
        self._known: SideTable[WorkerTiming] = SideTable()  # by loader and by iterator

    def install(self, watcher: Watcher) -> None:
        iterator_class = dataloader._MultiProcessingDataLoaderIter
        watcher.wrap(iterator_class, "__init__", before=self._starting)
        watcher.wrap(iterator_class, "_next_data", after=self._batch_arrived)

    def reset_counts(self) -> None:
        for timing in self._all:
            timing.batches = 0

    def steps_to_drain(self, steps: int) -> int:
        """After a pause the workers are ahead, and even a slow loader seems to cost nothing."""
        timing = self._training(steps)
        if timing is None:
            return 0
        return min(math.ceil(timing.ahead * steps / timing.batches), MAX_DRAINING_STEPS)

    def short_epoch(self, steps: int, step_seconds: float) -> int:
        """The steps of an epoch, if it is so short that starting the workers again matters."""
        timing = self._training(steps)
        if timing is None or not (timing.restarts and timing.length):
            return 0
        length = math.ceil(timing.length / max(round(timing.batches / steps), 1))
        seconds = length * step_seconds + timing.start_seconds
        is_short = length <= LONGEST_EPOCH_STEPS and seconds <= LONGEST_EPOCH_SECONDS
        return length if is_short and timing.start_seconds >= RESTART_SHARE * seconds else 0

    def _training(self, steps: int) -> WorkerTiming | None:
        """The first loader that kept up with the steps since `reset_counts`. It may read ahead."""
        return next((each for each in self._all if each.batches >= max(steps // 2, 1)), None)

    def _starting(self, args: tuple[Any, ...], _: object) -> None:
        iterator, loader = args[:2]
        timing = self._known.get(loader)
        if timing is None:
            length = None
            with contextlib.suppress(Exception):  # an iterable dataset need not have one
                length = len(loader)
            ahead = loader.num_workers * (loader.prefetch_factor or 2)
            timing = WorkerTiming(ahead, length, not loader.persistent_workers)
            self._all.append(timing)
            self._known.put(loader, timing)
        timing.started = perf_counter()
        self._known.put(iterator, timing)

    def _batch_arrived(self, args: tuple[Any, ...], _: object) -> None:
        if timing := self._known.get(args[0]):
            timing.batches += 1
            if timing.started is not None:
                timing.start_seconds, timing.started = perf_counter() - timing.started, None
