"""One reader's walk through its share of a dataset."""

from __future__ import annotations

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils import fetch

from ...core.sample_cursor import SampleCursors, loads_one_by_one
from ...postmortem.fetch_state import fetch_state
from ...postmortem.stack import Stack
from .batch_tests import BatchTester
from .results import ScanResults, Update
from .sample_order import SampleOrder

REPORT_SECONDS = 0.25
BATCH, ROW = 0, 1  # in a reader's cursor
NO_ROW = -1  # several samples are being loaded at once, or collated

Report = Callable[[int, int, list[Update]], None]  # the next batch, the samples read, the findings


@dataclass
class DatasetWalk:
    dataset: Any
    tester: BatchTester
    order: SampleOrder | None  # None for a stream
    size: int | None  # a stream's batch size
    drop_last: bool
    collate: Callable[[Any], Any]
    batched: bool
    reader: int = 0
    readers: int = 1
    start: int = 0  # the first batch that has not been reported
    one_at_a_time: set[int] = field(default_factory=set)  # batches that have killed a reader
    skipped: set[tuple[int, int]] = field(default_factory=set)  # batches and rows that are fatal

    def run(self, cursor: Any, report: Report, should_stop: Callable[[], bool]) -> bool:
        """Returns whether it came to the end."""
        batches = self._stream(cursor) if self.order is None else self._indexed(self.order, cursor)
        read, upcoming, due = 0, self.start, time.monotonic() + REPORT_SECONDS
        try:
            for upcoming, new in batches:
                read += new
                if time.monotonic() > due:
                    read, reported = 0, read
                    report(upcoming, reported, self.tester.take_updates())
                    due = time.monotonic() + REPORT_SECONDS
                    if should_stop():
                        return False
        finally:
            report(upcoming, read, self.tester.take_updates())
        return True

    def _indexed(self, order: SampleOrder, cursor: Any) -> Iterator[tuple[int, int]]:
        one_by_one = loads_one_by_one(self.dataset)
        for number in range(self.start, len(order), self.readers):
            given, new = order.batch(number)
            cursor[BATCH], cursor[ROW] = number, NO_ROW
            if (number, NO_ROW) in self.skipped:
                new = 0
            elif not self.batched:
                cursor[ROW] = 0
                if (number, 0) not in self.skipped:
                    self._test_whole(given)
            else:
                names, samples = self._loaded(number, given, cursor, one_by_one)
                cursor[ROW] = NO_ROW
                if samples:
                    self.tester.test_samples(names, samples, functools.partial(self._reload, names))
            yield number + self.readers, new

    def _loaded(
        self, number: int, indices: list[Any], cursor: Any, one_by_one: bool
    ) -> tuple[list[Any], Any]:
        dataset = self.dataset
        if number not in self.one_at_a_time:
            try:
                if not one_by_one and getattr(dataset, "__getitems__", None):
                    loaded = dataset.__getitems__(indices)
                    if type(loaded) is list:
                        return indices, loaded
                    self.tester.test_batch(indices, self.collate(loaded))
                    return [], []
                return indices, [dataset[index] for cursor[ROW], index in enumerate(indices)]
            except Exception as error:
                if cursor[ROW] != NO_ROW and self._attempt(indices[cursor[ROW]], quiet=True):
                    self.tester.failed(indices[cursor[ROW]], error, again=False)
        names, samples = [], []
        for cursor[ROW], index in enumerate(indices):
            if (number, cursor[ROW]) not in self.skipped and (loaded := self._attempt(index)):
                names.append(index)
                samples += loaded
        return names, samples

    def _load(self, index: Any) -> Any:
        if self.batched and (several := getattr(self.dataset, "__getitems__", None)):
            return several([index])[0]
        return self.dataset[index]

    def _reload(self, names: list[Any], row: int) -> Any:
        return self._load(names[row])

    def _attempt(self, index: Any, quiet: bool = False) -> list[Any]:
        """Returns the sample in a list, or an empty list if it fails to load."""
        try:
            return [self._load(index)]
        except Exception as error:
            again = [] if quiet else self._attempt(index, quiet=True)
            if not quiet:
                self.tester.failed(index, error, again=not again)
            return again

    def _test_whole(self, index: Any) -> None:
        """Without batching the dataset makes the batches, from an index or a list of them."""
        for loaded in self._attempt(index):
            self._test_converted(index, index if type(index) is list else [index], loaded)

    def _test_converted(self, name: Any, rows: list[Any], loaded: Any) -> None:
        try:
            batch = self.collate(loaded)
        except Exception as error:
            self.tester.failed(name, error, again=None)
        else:
            self.tester.test_batch(rows, batch)

    def _stream(self, cursor: Any) -> Iterator[tuple[int, int]]:
        """Reads through torch's fetcher, which the probe follows for webdataset's keys."""
        size, first = self.size or 1, 0
        given = self.dataset, self.batched, lambda samples: samples, self.drop_last
        try:
            fetcher = fetch._IterableDatasetFetcher(*given)
        except Exception as error:
            self.tester.failed(None, error, again=None)
            return self.tester.note(ScanResults.set_broke_off)
        for number in itertools.count():
            cursor[BATCH], cursor[ROW] = number, NO_ROW
            try:
                loaded = fetcher.fetch([None] * size)
            except StopIteration:
                return None
            except Exception as error:
                state = fetch_state(error, Stack(error))
                row, key = (state.row or 0, state.key) if state else (0, None)
                self.tester.failed(key or self._stream_name(first + row), error, None)
                self.tester.note(ScanResults.set_broke_off)
                yield number, row
                return None
            names = self._names(loaded if self.batched else [loaded], first)
            if self.batched:
                self._test_streamed(names, loaded, number)
            else:
                self._test_converted(names[0], names, loaded)
            first += len(names)
            yield number + 1, len(names)
        return None

    def _test_streamed(self, names: list[Any], loaded: list[Any], number: int) -> None:
        if len(loaded) == 1 < (self.size or 1):
            self.tester.note(ScanResults.set_ends_in_one, number * (self.size or 1) + 1)
        # They cannot be read again, and a collate function may take them apart.
        kept = loaded
        if self.collate is not default_collate:
            kept = [each.copy() if type(each) in (dict, list) else each for each in loaded]
        self.tester.test_samples(names, loaded, lambda row: copy.copy(kept[row]))

    def _names(self, loaded: list[Any], first: int) -> list[Any]:
        keys: Any = SampleCursors.current().keys
        if not keys and type(loaded[0]) is dict and "__key__" in loaded[0]:
            keys = [each.get("__key__") for each in loaded]
            keys = keys[0] if type(keys[0]) is list else keys
        if keys and (len(keys) == len(loaded) or not self.batched):
            return list(keys)
        places = range(first, first + len(loaded))
        return list(places if self.readers == 1 else map(self._stream_name, places))

    def _stream_name(self, number: int) -> int | str:
        return number if self.readers == 1 else f"worker {self.reader} #{number}"
