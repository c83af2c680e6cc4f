"""Pairs each batch that a DataLoader delivers with the indices that it was made from.

This rests on the private methods of torch's loader iterators and fetchers.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from _thread import get_ident
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from . import crash_stacks, journal, sample_cursor
from .backward_passes import Epoch, passes
from .loader_state import LoaderState
from .own_code import Site, builder_of
from .progress import progress
from .recent_batches import MAX_HELD_BYTES, flat_bytes, ring
from .side_table import SideTable
from .watcher import Watcher

FEEDS_KEPT = 8  # training, validation and a few more; older ones' worker files are removed
LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")

Args = tuple[Any, ...]
_built: SideTable[Site | None] = SideTable()
# By iterator or, without workers, by fetcher too: that sees indices and batch in one call.
_lanes: SideTable[Epoch] = SideTable()
_awaiting_fetcher: dict[int, Any] = {}  # by thread, a weak reference to an iterator
_ordinals = itertools.count()
_abandoned: list[LoaderState] = []
recent_feeds: deque[LoaderState] = deque()
lane_of = _lanes.get
epoch_listeners: list[Callable[[LoaderState], object]] = []  # guarded hooks
end_listeners: list[Callable[[LoaderState], object]] = []
class_listeners: list[Callable[[Any], object]] = []  # told of each library's own iterator class


def feed_of(iterator: object) -> LoaderState | None:
    lane = lane_of(iterator)
    return lane.feed if lane else None


def install(watcher: Watcher) -> None:
    alone = dataloader._SingleProcessDataLoaderIter
    several = dataloader._MultiProcessingDataLoaderIter
    followed: list[type] = [alone, several]

    def started(args: Args, _: None) -> None:
        iterator, loader = args[:2]
        feed = LoaderState(loader, _built.get(loader))
        if not isinstance(iterator, tuple(followed)):  # such as torchdata's, on the same base
            kind = type(iterator)
            followed.append(kind)
            if feed.workers and not hasattr(kind, "_process_data"):
                journal.gap(f"the batches of {type(loader).__name__} cannot be tied to samples")
            elif feed.workers:
                follow_workers(kind)
            for listener in class_listeners:
                listener(kind)
        feed.iterator = weakref.ref(iterator, watcher.finalizer(functools.partial(_gone, feed)))
        _lanes.put(iterator, Epoch(feed, -1 if feed.workers else next(_ordinals)))
        if not feed.workers:
            _awaiting_fetcher[get_ident()] = feed.iterator
        _remember(feed)
        _announce(feed)

    def follow_workers(kind: type) -> None:
        watcher.wrap(kind, "_reset", before=_restarting, after=_restarted)
        watcher.wrap(kind, "_next_index", after=_ordered)
        watcher.wrap(kind, "_process_data", before=_received)
        watcher.wrap(kind, "_next_data", after=_delivered, failed=_not_fetched)

    watcher.wrap(dataloader.DataLoader, "__init__", after=_constructed)
    watcher.wrap(dataloader.DataLoader, "check_worker_number_rationality", after=_workers_checked)
    watcher.wrap(dataloader._BaseDataLoaderIter, "__init__", after=started)
    watcher.wrap(fetch._BaseDatasetFetcher, "__init__", after=_fetcher_made)
    watcher.wrap(fetch._MapDatasetFetcher, "fetch", after=_fetched, failed=_not_fetched)
    watcher.wrap(fetch._IterableDatasetFetcher, "fetch", after=_fetched, failed=_not_fetched)
    follow_workers(several)


def _constructed(args: Args, _: None) -> None:
    _built.put(args[0], builder_of(args[0]))


def _workers_checked(args: Args, _: None) -> None:
    """torchdata's constructor does not call torch's, but it does call this check."""
    if sys._getframe(2).f_code.co_name == "__init__":
        _constructed(args, None)


def _announce(feed: LoaderState) -> None:
    for listener in epoch_listeners:
        listener(feed)


def _remember(feed: LoaderState) -> None:
    progress.rank()
    _release_abandoned()
    recent_feeds.append(feed)
    for old in [old for old in list(recent_feeds)[:-FEEDS_KEPT] if old.iterator is None]:
        recent_feeds.remove(old)
        for pid in old.pids:
            journal.remove(sample_cursor.TRAIL, pid)
            journal.remove(crash_stacks.CRASH, pid)


def _gone(feed: LoaderState, _: object) -> None:
    feed.iterator_gone()
    if feed.is_held:
        _abandoned.append(feed)
    else:
        _end(feed)


def _end(feed: LoaderState) -> None:
    progress.events += 1
    for listener in () if feed.ended else end_listeners:
        listener(feed)
    feed.ended = True
    passes.stop_coasting()
    feed.release()
    ring.let_go()


def release_datasets() -> None:
    """The error that ended their loops is examined, and the job may need their memory."""
    for feed in _abandoned:
        feed.release()


def _release_abandoned() -> None:
    while _abandoned:
        _end(_abandoned.pop())


def _fetcher_made(args: Args, _: None) -> None:
    """An iterator without workers makes its fetcher last thing in its constructor."""
    reference = _awaiting_fetcher.pop(get_ident(), None)
    iterator = reference and reference()
    if lane := lane_of(iterator):
        _lanes.put(args[0], lane)
        lane.feed.sampling = iterator._sampler_iter
        lane.fetcher = None if lane.feed.iterable else weakref.ref(args[0])


def _fetched(args: Args, data: Any) -> None:
    if args[0] is passes.coasting and flat_bytes(data) <= MAX_HELD_BYTES:
        passes.latest = args[1], data
        passes.skipped += 1
    elif lane := lane_of(args[0]):
        progress.events += 1
        if _abandoned:
            _release_abandoned()
        if lane.feed.iterable:
            lane.deliver(None, data, sample_cursor.keys_of_latest(lane.feed, 0))
        else:
            lane.deliver(_own_copy(args[1]), data)


def _not_fetched(args: Args, error: BaseException) -> None:
    if feed := feed_of(args[0]):
        if isinstance(error, StopIteration):
            _end(feed)
        elif not feed.workers:
            feed.ordered[None] = args[1]


def _own_copy(indices: Any) -> Any:
    """A batch sampler may fill the same list again."""
    return indices[:] if type(indices) is list else indices


def _restarting(args: Args, _: object) -> None:
    if feed := feed_of(args[0]):
        if feed.pids:  # persistent workers begin another epoch
            _announce(feed)
        feed.ordered.clear()
        feed.ended = False
        _lanes.put(args[0], Epoch(feed, next(_ordinals)))


def _restarted(args: Args, _: None) -> None:
    if feed := feed_of(args[0]):
        feed.pids = [worker.pid for worker in args[0]._workers]


def _ordered(args: Args, indices: Any) -> None:
    feed = feed_of(args[0])
    if feed and not feed.iterable:
        feed.ordered[args[0]._send_idx] = _own_copy(indices)


def _received(args: Args, _: object) -> None:
    iterator = args[0]
    if feed := feed_of(iterator):
        feed.worker = args[2] if len(args) > 2 else None  # torch before 2.6 does not say
        # Batches may arrive out of order: this one is the task that is no longer awaited.
        for task in feed.ordered:
            if task is not None and task not in iterator._task_info:
                feed.ordered[None] = feed.ordered.pop(task)
                break


def _delivered(args: Args, data: Any) -> None:
    if lane := lane_of(args[0]):
        progress.events += 1
        _release_abandoned()
        feed = lane.feed
        keys = (
            sample_cursor.keys_of_latest(feed, lane.count.get(feed.worker, 0))
            if feed.iterable
            else None
        )
        lane.deliver(feed.ordered.get(None), data, keys)
