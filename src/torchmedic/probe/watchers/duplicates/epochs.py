"""Digests the first batches of a loader's first epochs, and then leaves the loader alone."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import replace
from time import thread_time
from typing import Any

import torch

from ...core import events
from ...core.backward_passes import BackwardPasses, Epoch
from ...core.fact_file import FactFile
from ...core.loader_state import LoaderState
from ...core.loaders import Loaders
from ...core.own_code import Site, frame_at
from ...core.recent_batches import MAX_BATCHES
from ...core.session import Session, Undo
from ...core.watcher import Watcher
from ...introspect import datasets, source
from ...schema.base import Origin
from ...schema.decoding import from_json
from ...schema.duplicates import EpochStart, GeneratorDraws, WorkerSamples
from . import DRAWS, DRAWS_WANTED, digests

EPOCHS_PER_LOADER, MAX_EPOCHS = 2, 12
MAX_WORKERS = 4  # that are compared
EARLY_BATCHES = 3  # from each worker; by then it has recorded its generators
# Enough to see two workers overlap in a stream that each shuffles, up to about 60,000 samples.
MAX_ROWS, DIGEST_SECONDS = 1024, 0.05
MIN_ROWS = 96  # whatever they cost
ALARMING_ROWS = 16  # if so many are equal in all workers, the supervisor is notified


class ObservedEpoch:
    def __init__(self, session: Session, epoch: Epoch, loader: Any, name: int, number: int) -> None:
        self.epoch, self.dataset_id = epoch, id(loader.dataset)
        state = self.loader = epoch.loader
        self._writer = session.writer
        self._workers = range(min(max(state.workers, 1), MAX_WORKERS))
        self._rows: dict[int, list[tuple[int, int]]] = {worker: [] for worker in self._workers}
        self._first_indices: dict[int, int] = {}  # a digest for each worker
        self._draws: dict[int, tuple[GeneratorDraws, ...]] = {}
        self._seconds = 0.0
        self._reads_rows = state.iterable and (state.workers > 1 or session.progress.world() > 1)
        self.fact = EpochStart(
            loader=datasets.loader_record(state, datasets.first_index(state)),
            name=name,
            epoch=number,
            initialiser=frame_at(_site_of(loader.worker_init_fn)),
            may_split=loader.worker_init_fn is not None or _may_ask_for_worker(loader.dataset),
            origin=Origin(step=session.progress.steps),
        )

    def add_batch(self, indices: Any, data: Any) -> None:
        started, keys = thread_time(), self.epoch.waiting[-1].keys
        trains = self.epoch in BackwardPasses.current().epochs and torch.is_grad_enabled()
        if trains and not self.fact.trained:
            self.fact = replace(self.fact, trained=True)
        worker = self.loader.worker if self.loader.workers else 0  # torch before 2.6 does not say
        if worker is None or worker not in self._workers:
            return
        if type(indices) in (list, int):
            self._first_indices.setdefault(worker, zlib.crc32(repr(indices).encode()))
        if self._wants_rows(worker):
            batched = self.loader.batched or bool(keys)
            self._rows[worker] += digests.of_rows({"keys": keys} if keys else data, batched)
            self._seconds += thread_time() - started

    def _wants_rows(self, worker: int) -> bool:
        limit = MAX_ROWS if self._seconds < DIGEST_SECONDS else MIN_ROWS
        return self._reads_rows and len(self._rows[worker]) < limit

    @property
    def is_early(self) -> bool:
        return sum(self.epoch.count.values()) < EARLY_BATCHES * max(self.loader.workers, 1)

    @property
    def has_enough(self) -> bool:
        batches = sum(self.epoch.count.values())
        if self.is_early or not (self.fact.trained or batches > MAX_BATCHES):
            return False
        return batches > MAX_ROWS * MAX_WORKERS or not any(map(self._wants_rows, self._workers))

    def update_fact(self) -> None:
        for worker, pid in enumerate(self.loader.pids):
            if worker in self._workers and (text := self._writer.read(DRAWS, pid)):
                self._draws[worker] = from_json(WorkerSamples, text.decode()).draws
            self._writer.remove(DRAWS, pid)
        self.fact = replace(self.fact, readers=tuple(map(self._samples_of, self._workers)))

    def _samples_of(self, worker: int) -> WorkerSamples:
        batches = self.epoch.count.get(worker if self.loader.workers else None, 0)
        return WorkerSamples(
            worker=worker,
            samples=batches * (self.loader.batch_size or 1),
            rows=tuple(whole for whole, _ in self._rows[worker]),
            marks=tuple(labels for _, labels in self._rows[worker]),
            indices=self._first_indices.get(worker),
            draws=self._draws.get(worker, ()),
        )

    def looks_repeated(self) -> bool:
        first, *others = (rows[:ALARMING_ROWS] for rows in self._rows.values())
        if others and len(set(first)) == ALARMING_ROWS and all(each == first for each in others):
            return True
        states = Counter((each.name, each.after) for own in self._draws.values() for each in own)
        may_augment = self.fact.trained and not self.loader.iterable
        return may_augment and max(states.values(), default=0) > 1


class FirstEpochs:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._writer = watcher, watcher.session.writer
        self._file = FactFile(EpochStart)
        self._facts: dict[tuple[int, int], EpochStart | None] = {}  # by name and number
        self._open: dict[Epoch, ObservedEpoch] = {}  # while its batches are read
        self._streams: list[ObservedEpoch] = []  # until they end
        self._names: dict[tuple[Site | None, str, int], int] = {}
        self._epochs_of_name: Counter[int] = Counter()
        self._unsubscribe: Undo | None = None
        self._notified = False
        watcher.subscribe(events.epoch_ended, self._epoch_ended)
        watcher.at_end(self._finish)

    def iteration_starting(self, loader: Any) -> None:
        for observed in list(self._open.values()):
            if observed.loader.ended or observed.dataset_id == id(loader.dataset):
                self._close(observed)
        if loader.num_workers and len(self._facts) < MAX_EPOCHS and self._may_be_observed(loader):
            self._writer.save(DRAWS_WANTED, True)

    def _may_be_observed(self, loader: Any) -> bool:
        dataset = type(loader.dataset).__name__, id(loader.dataset)
        counts = [self._epochs_of_name[n] for key, n in self._names.items() if key[1:] == dataset]
        return min(counts, default=0) < EPOCHS_PER_LOADER

    def iteration_started(self, loader: Any, iterator: object) -> None:
        if (epoch := Loaders.current().epoch_of(iterator)) and len(self._facts) < MAX_EPOCHS:
            self._observe(loader, epoch)
        self._stop_reading_if_idle()

    def _observe(self, loader: Any, epoch: Epoch) -> None:
        # Not by loader: a job may build a new one over the same data in each epoch.
        key = epoch.loader.built, type(loader.dataset).__name__, id(loader.dataset)
        name = self._names.setdefault(key, len(self._names))
        number = self._epochs_of_name[name]
        if number >= (EPOCHS_PER_LOADER if epoch.loader.workers else 1):
            return
        self._epochs_of_name[name] += 1
        self._facts[name, number] = None
        self._open[epoch] = ObservedEpoch(self._watcher.session, epoch, loader, name, number)
        if epoch.loader.iterable:
            self._streams.append(self._open[epoch])
        if self._unsubscribe is None:
            self._unsubscribe = self._watcher.subscribe(events.batch_recorded, self._batch_recorded)

    def _batch_recorded(self, epoch: Epoch, indices: Any, data: Any) -> None:
        if (observed := self._open.get(epoch)) is None:
            return
        before = observed.fact
        observed.add_batch(indices, data)
        if observed.has_enough:
            self._close(observed)
        elif not observed.is_early and (not before.readers or observed.fact is not before):
            self._write(observed)

    def _epoch_ended(self, loader: LoaderState) -> None:
        for observed in [each for each in self._streams if each.loader is loader]:
            self._streams.remove(observed)
            # The iterator of a loop that was left early is gone by now.
            observed.fact = replace(observed.fact, exhausted=loader.iterator is not None)
            self._close(observed)

    def _finish(self) -> None:
        for observed in list(self._open.values()):
            self._close(observed)
        self._stop_reading_if_idle()

    def _close(self, observed: ObservedEpoch) -> None:
        self._open.pop(observed.epoch, None)
        self._stop_reading_if_idle()
        self._write(observed)

    def _stop_reading_if_idle(self) -> None:
        if not self._open:
            self._writer.remove(DRAWS_WANTED)
            if self._unsubscribe:
                self._unsubscribe()
                self._unsubscribe = None

    def _write(self, observed: ObservedEpoch) -> None:
        observed.update_fact()
        fact = self._facts[observed.fact.name, observed.fact.epoch] = observed.fact
        if any(each.rows or each.draws for each in fact.readers):
            self._file.write(filter(None, self._facts.values()))
            if not self._notified and observed.looks_repeated():
                self._notified = True
                self._writer.notify_supervisor()


def _site_of(function: Any) -> Site | None:
    while type(function).__name__ == "partial":
        function = function.func
    return source.defined_at(function)


def _may_ask_for_worker(dataset: Any) -> bool:
    """Whether its methods mention a worker, or it is iterated by a library's code."""
    own = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    codes = [getattr(each, "__code__", None) for kind in own for each in vars(kind).values()]
    names = (name for code in codes if code for name in code.co_names)
    is_the_jobs = _site_of(getattr(type(dataset), "__iter__", None)) is not None
    return not is_the_jobs or any("worker" in name for name in names)
