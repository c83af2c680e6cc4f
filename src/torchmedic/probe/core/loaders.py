"""Pairs each batch that a DataLoader delivers with the indices that it was made from.

This rests on the private methods of torch's loader iterators and fetchers.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from _thread import get_ident
from collections import deque
from typing import Any

from torch import Tensor, strided
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from . import crash_stacks, events, integration, sample_cursor
from .backward_passes import BackwardPasses, Epoch
from .events import Args
from .loader_state import LoaderState
from .own_code import Site, builder_of
from .probe_frames import calling_frame
from .recent_batches import MAX_HELD_BYTES, RecentBatches, flat_bytes
from .session import SessionState, current_session
from .side_table import SideTable
from .watcher import Watcher

LOADERS_KEPT = 8  # training, validation and a few more; older ones' worker files are removed
LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")


def install(watcher: Watcher) -> None:
    Loaders.current().install(watcher)


class Loaders(SessionState):
    def __init__(self) -> None:
        self.recent: deque[LoaderState] = deque()
        # By iterator or, without workers, by fetcher too: that sees indices and batch in one call.
        self._epochs: SideTable[Epoch] = SideTable()
        self.epoch_of = self._epochs.get
        self._session, self._passes = current_session(), BackwardPasses.current()
        self._built: SideTable[Site | None] = SideTable()
        self._awaiting_fetcher: dict[int, Any] = {}  # by thread, a weak reference to an iterator
        self._ordinals = itertools.count()
        self._abandoned: list[LoaderState] = []  # an error may have ended their loops
        self._iterator_classes: list[type] = [dataloader._SingleProcessDataLoaderIter]

    def state_of(self, iterator: object) -> LoaderState | None:
        epoch = self.epoch_of(iterator)
        return epoch.loader if epoch else None

    def built(self) -> list[tuple[Any, Site | None]]:
        """The DataLoaders that still exist, each with the line that built it."""
        return self._built.items()

    def release_datasets(self) -> None:
        """The error that ended their loops is examined, and the job may need their memory."""
        for loader in self._abandoned:
            loader.release()

    def install(self, watcher: Watcher) -> None:
        self._watcher = watcher
        watcher.subscribe(events.loader_built, self._note_built)
        watcher.wrap(dataloader.DataLoader, "check_worker_number_rationality", after=self._checked)
        watcher.subscribe(events.iterator_built, self._iterator_built)
        watcher.subscribe(events.fetcher_built, self._fetcher_built)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            watcher.wrap(fetcher, "fetch", after=self._fetched, failed=self._not_fetched)
        self._iterator_classes.append(dataloader._MultiProcessingDataLoaderIter)
        self._follow_workers(dataloader._MultiProcessingDataLoaderIter)

    def _follow_workers(self, kind: type) -> None:
        wrap = self._watcher.wrap
        wrap(kind, "_reset", before=self._restarting, after=self._restarted)
        wrap(kind, "_next_index", after=self._indices_sent)
        wrap(kind, "_process_data", before=self._received)
        wrap(kind, "_next_data", after=self._delivered, failed=self._not_fetched)

    def _note_built(self, loader: Any) -> None:
        self._built.put(loader, builder_of(loader))

    def _checked(self, args: Args, _: None) -> None:
        """torchdata's constructor does not call torch's, but it does call this check."""
        if (caller := calling_frame()) and caller.f_code.co_name == "__init__":
            self._note_built(args[0])

    def _iterator_built(self, iterator: Any, data_loader: Any) -> None:
        session, loader = self._session, LoaderState(data_loader, self._built.get(data_loader))
        if not isinstance(iterator, tuple(self._iterator_classes)):  # such as torchdata's
            self._iterator_classes.append(kind := type(iterator))
            if loader.workers and not hasattr(kind, "_process_data"):
                name = type(data_loader).__name__
                session.writer.gap(f"the batches of {name} cannot be tied to samples")
            elif loader.workers:
                self._follow_workers(kind)
            session.publish(events.iterator_class_seen, kind)
        libraries = integration.active()
        loader.has_keys = any(each.has_sample_keys for each in libraries)
        loader.may_read_ahead = any(each.reads_ahead for each in libraries)
        freed = self._watcher.finalizer(functools.partial(self._iterator_freed, loader))
        loader.iterator = weakref.ref(iterator, freed)
        self._epochs.put(iterator, Epoch(loader, -1 if loader.workers else next(self._ordinals)))
        if not loader.workers:
            self._awaiting_fetcher[get_ident()] = loader.iterator
        self._remember(loader)
        session.publish(events.epoch_started, loader)

    def _remember(self, loader: LoaderState) -> None:
        self._session.progress.rank()
        self._end_abandoned()
        self.recent.append(loader)
        for old in [old for old in list(self.recent)[:-LOADERS_KEPT] if old.iterator is None]:
            self.recent.remove(old)
            for pid in old.pids:
                self._session.writer.remove(sample_cursor.STATUS_FILE, pid)
                self._session.writer.remove(crash_stacks.CRASH, pid)

    def _iterator_freed(self, loader: LoaderState, _: object) -> None:
        loader.iterator_gone()
        if loader.is_held:
            self._abandoned.append(loader)
        else:
            self._end(loader)

    def _end(self, loader: LoaderState) -> None:
        self._session.progress.events += 1
        if not loader.ended:
            self._session.publish(events.epoch_ended, loader)
        loader.ended = True
        self._passes.leave_fast_path()
        loader.release()
        RecentBatches.current().release_held()

    def _end_abandoned(self) -> None:
        while self._abandoned:
            self._end(self._abandoned.pop())

    def _fetcher_built(self, fetcher: Any) -> None:
        """An iterator without workers makes its fetcher last thing in its constructor."""
        reference = self._awaiting_fetcher.pop(get_ident(), None)
        iterator = reference and reference()
        if epoch := self.epoch_of(iterator):
            self._epochs.put(fetcher, epoch)
            epoch.loader.sampling = iterator._sampler_iter
            epoch.fetcher = None if epoch.loader.iterable else weakref.ref(fetcher)

    def _fetched(self, args: Args, data: Any) -> None:
        passes = self._passes
        if args[0] is passes.fast_path:
            size = 0  # `flat_bytes`, without its call for the usual batch
            for item in data if type(data) is list else (data,):
                size += (
                    item.nbytes
                    if type(item) is Tensor and item.layout is strided
                    else flat_bytes(item)
                )
            if size <= MAX_HELD_BYTES:
                passes.latest = args[1], data
                passes.unrecorded += 1
                return
        if epoch := self.epoch_of(args[0]):
            self._record(epoch, None if epoch.loader.iterable else _own_copy(args[1]), data)

    def _delivered(self, args: Args, data: Any) -> None:
        if epoch := self.epoch_of(args[0]):
            self._record(epoch, epoch.loader.ordered.get(None), data)

    def _record(self, epoch: Epoch, indices: Any, data: Any) -> None:
        session, passes, loader, keys = self._session, self._passes, epoch.loader, None
        session.progress.events += 1
        if self._abandoned:
            self._end_abandoned()
        if loader.iterable:
            keys = sample_cursor.keys_of_latest(loader, epoch.count.get(loader.worker, 0))
        passes.leave_fast_path()
        if passes.fresh:
            session.publish(events.batch_unused, passes.fresh[-1])
        epoch.record(indices, data, keys)
        passes.save_rng()
        session.publish(events.batch_recorded, epoch, indices, data)

    def _not_fetched(self, args: Args, error: BaseException) -> None:
        if loader := self.state_of(args[0]):
            if isinstance(error, StopIteration):
                self._end(loader)
            elif not loader.workers:
                loader.ordered[None] = args[1]

    def _restarting(self, args: Args, _: object) -> None:
        if loader := self.state_of(args[0]):
            if loader.pids:  # persistent workers begin another epoch
                self._session.publish(events.epoch_started, loader)
            loader.ordered.clear()
            loader.ended = False
            self._epochs.put(args[0], Epoch(loader, next(self._ordinals)))

    def _restarted(self, args: Args, _: None) -> None:
        if loader := self.state_of(args[0]):
            loader.pids = [worker.pid for worker in args[0]._workers]

    def _indices_sent(self, args: Args, indices: Any) -> None:
        loader = self.state_of(args[0])
        if loader and not loader.iterable:
            loader.ordered[args[0]._send_idx] = _own_copy(indices)

    def _received(self, args: Args, _: object) -> None:
        iterator = args[0]
        if loader := self.state_of(iterator):
            loader.worker = args[2] if len(args) > 2 else None
            if len(args) <= 2 and loader.iterable and (caller := calling_frame()):
                loader.worker = caller.f_locals.get("worker_id")  # an older torch does not pass it
            # Batches may arrive out of order: this one is the task that is no longer awaited.
            for task in loader.ordered:
                if task is not None and task not in iterator._task_info:
                    loader.ordered[None] = loader.ordered.pop(task)
                    break


def _own_copy(indices: Any) -> Any:
    """A batch sampler may fill the same list again."""
    return indices[:] if type(indices) is list else indices
