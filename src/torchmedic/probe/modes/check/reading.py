"""One reader's walk through its share of a dataset."""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate
from torch.utils.data._utils import fetch

from ...core import sample_cursor as keyed
from ...postmortem import fetching
from ...postmortem.stack import Stack
from .inspection import Event, Inspector
from .orders import Order

REPORT_SECONDS = 0.25
BATCH, ROW = 0, 1  # in a reader's cursor
NO_ROW = -1  # several samples are being loaded at once, or collated

Tell = Callable[[int, int, list[Event]], None]  # the next batch, the samples read, what was found


@dataclass
class Walk:
    dataset: Any
    inspector: Inspector
    order: Order | None  # None for a stream
    size: int | None  # a stream's batch size
    drop_last: bool
    collate: Callable[[Any], Any]
    batched: bool
    reader: int = 0
    readers: int = 1
    start: int = 0  # the first batch that has not been reported
    careful: set[int] = field(default_factory=set)  # batches to load a sample at a time
    skipped: set[tuple[int, int]] = field(default_factory=set)  # batches and rows that are fatal

    def go(self, cursor: Any, tell: Tell, stops: Callable[[], bool]) -> bool:
        """Returns whether it came to the end."""
        batches = self._stream(cursor) if self.order is None else self._indexed(self.order, cursor)
        read, upcoming, due = 0, self.start, time.monotonic() + REPORT_SECONDS
        try:
            for upcoming, new in batches:
                read += new
                if time.monotonic() > due:
                    read, told = 0, read
                    tell(upcoming, told, self.inspector.drain())
                    due = time.monotonic() + REPORT_SECONDS
                    if stops():
                        return False
        finally:
            tell(upcoming, read, self.inspector.drain())
        return True

    def _indexed(self, order: Order, cursor: Any) -> Iterator[tuple[int, int]]:
        one_by_one = keyed.loads_one_by_one(self.dataset)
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
                    self.inspector.samples(names, samples, _reloader(self._load, names))
            yield number + self.readers, new

    def _loaded(
        self, number: int, indices: list[Any], cursor: Any, one_by_one: bool
    ) -> tuple[list[Any], Any]:
        dataset = self.dataset
        if number not in self.careful:
            try:
                if not one_by_one and getattr(dataset, "__getitems__", None):
                    loaded = dataset.__getitems__(indices)
                    if type(loaded) is list:
                        return indices, loaded
                    self.inspector.batch(indices, self.collate(loaded))
                    return [], []
                return indices, [dataset[index] for cursor[ROW], index in enumerate(indices)]
            except Exception as error:
                if cursor[ROW] != NO_ROW and self._attempt(indices[cursor[ROW]], quiet=True):
                    self.inspector.failed(indices[cursor[ROW]], error, again=False)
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

    def _attempt(self, index: Any, quiet: bool = False) -> list[Any]:
        """The sample in a list, or an empty one."""
        try:
            return [self._load(index)]
        except Exception as error:
            again = [] if quiet else self._attempt(index, quiet=True)
            if not quiet:
                self.inspector.failed(index, error, again=not again)
            return again

    def _test_whole(self, index: Any) -> None:
        """Without batching the dataset makes the batches, from an index or a list of them."""
        for loaded in self._attempt(index):
            self._test_converted(index, index if type(index) is list else [index], loaded)

    def _test_converted(self, name: Any, rows: list[Any], loaded: Any) -> None:
        try:
            batch = self.collate(loaded)
        except Exception as error:
            self.inspector.failed(name, error, again=None)
        else:
            self.inspector.batch(rows, batch)

    def _stream(self, cursor: Any) -> Iterator[tuple[int, int]]:
        """Through torch's fetcher, which the probe follows for webdataset's keys."""
        size, first = self.size or 1, 0
        try:
            fetcher = fetch._IterableDatasetFetcher(
                self.dataset, self.batched, _same, self.drop_last
            )
        except Exception as error:
            self.inspector.failed(None, error, again=None)
            return self.inspector.note("broke_off")
        for number in itertools.count():
            cursor[BATCH], cursor[ROW] = number, NO_ROW
            try:
                loaded = fetcher.fetch([None] * size)
            except StopIteration:
                return None
            except Exception as error:
                seen = fetching.observe(error, Stack(error)) or {}
                row = seen.get("row") or 0
                self.inspector.failed(seen.get("key") or self._place(first + row), error, None)
                self.inspector.note("broke_off")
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
            self.inspector.note("lone", number * (self.size or 1) + 1)
        # They cannot be read again, and a collate function may take them apart.
        kept = loaded
        if self.collate is not default_collate:
            kept = [each.copy() if type(each) in (dict, list) else each for each in loaded]
        self.inspector.samples(names, loaded, lambda row: copy.copy(kept[row]))

    def _names(self, loaded: list[Any], first: int) -> list[Any]:
        keys: Any = keyed.keys_just_read()
        if not keys and type(loaded[0]) is dict and "__key__" in loaded[0]:
            keys = [each.get("__key__") for each in loaded]
            keys = keys[0] if type(keys[0]) is list else keys
        if keys and (len(keys) == len(loaded) or not self.batched):
            return list(keys)
        places = range(first, first + len(loaded))
        return list(places if self.readers == 1 else map(self._place, places))

    def _place(self, number: int) -> int | str:
        return number if self.readers == 1 else f"worker {self.reader} #{number}"


def _same(samples: Any) -> Any:
    return samples


def _reloader(load: Callable[[Any], Any], names: list[Any]) -> Callable[[int], Any]:
    return lambda row: load(names[row])
