"""Looks at the first batches of a loader's first epochs, and then leaves the loader alone."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from time import thread_time
from typing import Any

import torch

from ...core import events
from ...core.backward_passes import BackwardPasses, Epoch
from ...core.loaders import Loaders
from ...core.own_code import Site, frame_at
from ...core.recent_batches import MAX_BATCHES
from ...core.session import current_session
from ...core.sheet import Sheet
from ...core.watcher import Watcher
from ...introspect import datasets, source
from ...postmortem import Record
from . import digests
from .files import DRAWS, WANTED

EPOCHS = 2  # of each loader
MAX_RECORDS = 12
WORKERS = 4  # that are compared
EARLY_BATCHES = 3  # from each; by then a worker has written its note
# Enough to see two workers overlap in a stream that each shuffles, up to about 60,000 samples.
MAX_ROWS, DIGEST_SECONDS = 1024, 0.05
FEWEST_ROWS = 96  # whatever they cost
TELLING_ROWS = 16  # equal in two workers; worth waking the supervisor for


class EpochRecord:
    def __init__(self, lane: Epoch, loader: Any, name: int, number: int) -> None:
        feed = lane.loader
        self.lane = lane
        self.dataset = id(loader.dataset)
        self._rows: dict[int, list[tuple[int, int]]] = {}
        self._first: dict[int, int] = {}  # a digest of each worker's first indices
        self._draws: dict[int, list[Record]] = {}
        self._seconds = 0.0
        self._reads_rows = feed.iterable and (
            feed.workers > 1 or current_session().progress.world() > 1
        )
        self._workers = range(min(max(feed.workers, 1), WORKERS))
        self.record: Record = {
            "loader": datasets.loader_record(feed, datasets.first_index(feed)),
            "name": name,
            "epoch": number,
            "initialiser": frame_at(_site_of(loader.worker_init_fn)),
            "may_split": loader.worker_init_fn is not None or _asks_for_worker(loader.dataset),
            "trained": False,
            "origin": {"step": current_session().progress.steps},
        }

    def delivered(self, indices: Any, data: Any, keys: list[str] | None) -> None:
        feed, started = self.lane.loader, thread_time()
        self.record["trained"] |= (
            self.lane in BackwardPasses.current().epochs and torch.is_grad_enabled()
        )
        worker = feed.worker if feed.workers else 0  # torch before 2.6 does not say
        if worker is None or worker not in self._workers:
            return
        if type(indices) in (list, int):
            self._first.setdefault(worker, zlib.crc32(repr(indices).encode()))
        if self._wants_rows(worker):
            rows = digests.of_rows({"keys": keys} if keys else data, feed.batched or bool(keys))
            self._rows.setdefault(worker, []).extend(rows)
            self._seconds += thread_time() - started

    def _wants_rows(self, worker: int) -> bool:
        if not self._reads_rows or len(self._rows.get(worker, ())) >= MAX_ROWS:
            return False
        few = len(self._rows.get(worker, ())) < FEWEST_ROWS
        return self._seconds < DIGEST_SECONDS or few

    def _count(self, worker: int) -> int:
        return self.lane.count.get(worker if self.lane.loader.workers else None, 0)

    @property
    def is_early(self) -> bool:
        dealt = sum(self.lane.count.values())
        return dealt < EARLY_BATCHES * max(self.lane.loader.workers, 1)

    @property
    def has_enough(self) -> bool:
        dealt = sum(self.lane.count.values())
        if self.is_early or not (self.record["trained"] or dealt > MAX_BATCHES):
            return False
        return dealt > MAX_ROWS * WORKERS or not any(map(self._wants_rows, self._workers))

    def gather(self) -> None:
        for worker, pid in enumerate(self.lane.loader.pids):
            if worker in self._workers and (note := current_session().writer.read(DRAWS, pid)):
                self._draws[worker] = json.loads(note)
            current_session().writer.remove(DRAWS, pid)
        size = self.lane.loader.batch_size or 1
        self.record["readers"] = [
            {
                "worker": worker,
                "samples": self._count(worker) * size,
                "rows": [whole for whole, _ in self._rows.get(worker, ())],
                "marks": [mark for _, mark in self._rows.get(worker, ())],
                "indices": self._first.get(worker),
                "draws": self._draws.get(worker, []),
            }
            for worker in self._workers
        ]

    def looks_repeated(self) -> bool:
        firsts = [tuple(self._rows.get(worker, ())[:TELLING_ROWS]) for worker in self._workers]
        starts = Counter((d["name"], d["after"]) for told in self._draws.values() for d in told)
        same_rows = (
            len(firsts) > 1 and len(set(firsts)) == 1 and len(set(firsts[0])) == TELLING_ROWS
        )
        augments = self.record["trained"] and not self.lane.loader.iterable
        return same_rows or (augments and max(starts.values(), default=0) > 1)


class Epochs:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._open: dict[int, EpochRecord] = {}  # by lane, while its batches are looked at
        self._records: list[Record] = []
        self._names: dict[tuple[Site | None, str, int], int] = {}
        self._begun: Counter[int] = Counter()
        self._sheet: Sheet | None = None
        self._rang = False
        watcher.subscribe(events.batch_recorded, self._delivered)
        watcher.at_end(self._ending)

    def _name(self, loader: Any, built: Site | None) -> int:
        """Not by loader: a job may build a new one over the same data in each epoch."""
        key = built, type(loader.dataset).__name__, id(loader.dataset)
        return self._names.setdefault(key, len(self._names))

    def beginning(self, loader: Any) -> None:
        for epoch in list(self._open.values()):
            if epoch.lane.loader.ended or epoch.dataset == id(loader.dataset):
                self._close(epoch)
        if loader.num_workers and len(self._records) < MAX_RECORDS and self._may_be_new(loader):
            current_session().writer.save(WANTED, True)

    def _may_be_new(self, loader: Any) -> bool:
        data = type(loader.dataset).__name__, id(loader.dataset)
        names = [name for key, name in self._names.items() if key[1:] == data]
        return not names or any(self._begun[name] < EPOCHS for name in names)

    def began(self, loader: Any, iterator: object) -> None:
        if (lane := Loaders.current().epoch_of(iterator)) and len(self._records) < MAX_RECORDS:
            self._observe(loader, lane)
        if not self._open:
            current_session().writer.remove(WANTED)

    def _observe(self, loader: Any, lane: Epoch) -> None:
        name = self._name(loader, lane.loader.built)
        number = self._begun[name]
        if number >= (EPOCHS if lane.loader.workers else 1):
            return
        self._begun[name] += 1
        epoch = self._open[id(lane)] = EpochRecord(lane, loader, name, number)
        self._records.append(epoch.record)
        if lane.loader.iterable:
            self._watcher.wrap(lane.loader, "release", before=lambda *_: self._stream_ended(epoch))

    def _delivered(self, lane: Epoch, indices: Any, data: Any) -> None:
        if (epoch := self._open.get(id(lane))) is None:
            return
        was_early, was_trained = "readers" not in epoch.record, epoch.record["trained"]
        epoch.delivered(indices, data, lane.waiting[-1].keys)
        if epoch.has_enough:
            self._close(epoch)
        elif not epoch.is_early and (was_early or was_trained != epoch.record["trained"]):
            self._write(epoch)

    def _stream_ended(self, epoch: EpochRecord) -> None:
        vars(epoch.lane.loader).pop("release", None)
        epoch.record["exhausted"] = epoch.lane.loader.iterator is not None  # else it was left
        self._close(epoch)

    def _ending(self) -> None:
        for epoch in list(self._open.values()):
            self._close(epoch)
        current_session().writer.remove(WANTED)

    def _close(self, epoch: EpochRecord) -> None:
        self._open.pop(id(epoch.lane), None)
        if not self._open:
            current_session().writer.remove(WANTED)
        self._write(epoch)

    def _write(self, epoch: EpochRecord) -> None:
        epoch.gather()
        if not any(each["rows"] or each["draws"] for each in epoch.record["readers"]):
            return
        self._sheet = self._sheet or Sheet("epochs")
        self._sheet.write([record for record in self._records if "readers" in record])
        if not self._rang and epoch.looks_repeated():
            self._rang = True
            current_session().writer.notify_supervisor()


def _site_of(function: Any) -> Site | None:
    while type(function).__name__ == "partial":
        function = function.func
    return source.defined_at(function)


def _asks_for_worker(dataset: Any) -> bool:
    """Or may do so through code that is not its own class's."""
    own = [kind for kind in type(dataset).__mro__ if not kind.__module__.startswith("torch.")]
    codes = [getattr(each, "__code__", None) for kind in own for each in vars(kind).values()]
    names = (name for code in codes if code for name in code.co_names)
    is_the_jobs = _site_of(getattr(type(dataset), "__iter__", None)) is not None
    return not is_the_jobs or any("worker" in name for name in names)
