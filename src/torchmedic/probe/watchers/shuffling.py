"""Notices a DistributedSampler that gives the same batches in one epoch after another."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.utils.data import DistributedSampler

from ..core import events, integration, optimizers
from ..core.backward_passes import BackwardPasses, Epoch
from ..core.fact_file import FactFile
from ..core.loaders import Loaders
from ..core.own_code import Site, builder_of, frame_at, site_of
from ..core.side_table import SideTable
from ..core.watcher import Watcher

if TYPE_CHECKING:
    from ..schema.replicas import RepeatedOrder

MAX_SAMPLERS = 8
MIN_BATCHES = 2  # within one batch the order does not matter
MAX_STEPS_PER_BATCH = 3  # a loader that is read more seldom is for evaluation


def install(watcher: Watcher) -> None:
    watcher.wrap(DistributedSampler, "__init__", after=ShuffleCheck(watcher).sampler_built)


class ShuffledEpoch(NamedTuple):
    epoch: Epoch
    first_step: int
    loop: Site | None
    order: tuple[object, ...]  # all that decides it, beginning with the sampler's `epoch`

    def was_trained_on(self, step: int) -> bool:
        passes, batches = BackwardPasses.current(), sum(self.epoch.count.values())
        used = [batch.loader for each in list(passes.recent) for batch in each.batches if batch]
        return (
            batches >= MIN_BATCHES
            and 0 < step - self.first_step <= MAX_STEPS_PER_BATCH * batches
            and (self.epoch in passes.epochs or self.epoch.loader in used)
        )


class SamplerEpochs:
    """One sampler's epochs. Only those that were trained on count: evaluation needs no shuffle."""

    def __init__(self, built: Site | None) -> None:
        self.built = built
        self._open: ShuffledEpoch | None = None
        self._previous_order: tuple[object, ...] = ()
        self._dataset: Callable[[], object] | None = None
        self._fact: RepeatedOrder | None = None

    def begin(self, sampler: Any, epoch: Epoch, step: int) -> None:
        if self._dataset and self._dataset() is None:  # another dataset has taken its address
            self._previous_order = ()
        with contextlib.suppress(TypeError):  # a list
            self._dataset = weakref.ref(sampler.dataset)
        # A new optimizer, as in cross-validation, may well start from the same order.
        order = sampler.epoch, sampler.seed, sampler.rank, sampler.total_size, optimizers.newest()
        self._open = ShuffledEpoch(epoch, step, site_of(sys._getframe()), order)

    def end(self, step: int) -> RepeatedOrder | None:
        """Return a fact if the epoch that has ended repeated the one before."""
        ended, self._open = self._open, None
        if ended is None or not ended.was_trained_on(step):
            return None
        previous, self._previous_order = self._previous_order, ended.order
        if previous != ended.order:
            return None
        from ..schema.replicas import RepeatedOrder

        fact = self._fact or RepeatedOrder(
            built=frame_at(self.built),
            loop=frame_at(ended.loop),
            epoch=number if type(number := ended.order[0]) is int else None,
            step=ended.first_step,
            epochs=1,
        )
        self._fact = replace(fact, epochs=fact.epochs + 1)
        return self._fact


class ShuffleCheck:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._progress = watcher, watcher.session.progress
        self._built: SideTable[Site | None] = SideTable()
        self._samplers: dict[tuple[Site | None, int], SamplerEpochs] = {}
        self._facts: dict[Site | None, RepeatedOrder] = {}  # by the sampler's line
        self._file: FactFile[RepeatedOrder] | None = None
        self._subscribed = False

    def sampler_built(self, args: tuple[Any, ...], _: None) -> None:
        self._built.put(args[0], builder_of(args[0]))
        if not self._subscribed:
            self._subscribed = True
            self._watcher.subscribe(events.iteration_started, self._iteration_started)
            self._watcher.at_end(self._finish)

    def _iteration_started(self, loader: Any, iterator: object) -> None:
        sampler, epoch = _shuffling_sampler(loader), Loaders.current().epoch_of(iterator)
        if sampler is None or epoch is None or not torch.is_grad_enabled():
            return
        # Not by sampler: a job may build a new one over the same data in each epoch.
        built = self._built.get(sampler)
        key = built, id(sampler.dataset)
        epochs = self._samplers[key] = self._samplers.pop(key, SamplerEpochs(built))
        if len(self._samplers) > MAX_SAMPLERS:
            del self._samplers[next(iter(self._samplers))]
        self._end_epoch(epochs)
        epochs.begin(sampler, epoch, self._progress.steps)

    def _finish(self) -> None:
        for epochs in self._samplers.values():
            self._end_epoch(epochs)

    def _end_epoch(self, epochs: SamplerEpochs) -> None:
        if fact := epochs.end(self._progress.steps):
            self._facts[epochs.built] = fact
            self._file = self._file or FactFile(type(fact))
            self._file.write(self._facts.values())


def _shuffling_sampler(loader: Any) -> Any:
    """Return the loader's DistributedSampler, if that shuffles and alone decides the order."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while type(sampler).__module__ in integration.sampler_modules():
        sampler = vars(sampler).get("batch_sampler", vars(sampler).get("sampler"))
    is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return sampler if is_stock and sampler.shuffle else None
