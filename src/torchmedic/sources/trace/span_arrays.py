"""Stores time intervals in arrays: a large trace has millions, and a tuple takes 100 bytes."""

from __future__ import annotations

import heapq
import operator
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from itertools import accumulate, islice
from math import inf

Span = tuple[float, float]


class SpanList:
    """A list of spans that may nest, each with an integer tag."""

    def __init__(self) -> None:
        self.starts, self.ends, self.tags = array("d"), array("d"), array("q")

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[tuple[float, float, int]]:
        return zip(self.starts, self.ends, self.tags, strict=True)

    def add(self, start: float, end: float, tag: int) -> None:
        self.starts.append(start)
        self.ends.append(end)
        self.tags.append(tag)

    def spans(self) -> Iterator[Span]:
        return zip(self.starts, self.ends, strict=True)

    def sort(self) -> None:
        """Sorts by start, parents before their children. The queries below rely on this order."""
        if self._is_sorted():
            return
        order = sorted(range(len(self)), key=self.ends.__getitem__, reverse=True)
        order.sort(key=self.starts.__getitem__)
        self.starts = array("d", map(self.starts.__getitem__, order))
        self.ends = array("d", map(self.ends.__getitem__, order))
        self.tags = array("q", map(self.tags.__getitem__, order))

    def _is_sorted(self) -> bool:
        keys = zip(self.starts, map(operator.neg, self.ends), strict=True)
        later = zip(self.starts, map(operator.neg, self.ends), strict=True)
        return all(map(operator.le, keys, islice(later, 1, None)))

    @cached_property
    def parents(self) -> array[int]:
        parents, ends = array("i"), self.ends
        for index, start in enumerate(self.starts):
            parent = index - 1
            while parent >= 0 and ends[parent] <= start:
                parent = parents[parent]
            parents.append(parent)
        return parents

    def innermost(self, moment: float) -> int:
        """Returns the index of the shortest span around the moment, or -1."""
        index = bisect_right(self.starts, moment) - 1
        while index >= 0 and self.ends[index] <= moment:
            index = self.parents[index]
        return index

    def around(self, moment: float) -> list[int]:
        """Returns the indices of the spans around the moment, the innermost first."""
        found, index = [], self.innermost(moment)
        while index >= 0:
            found.append(index)
            index = self.parents[index]
        return found

    def count(self, start: float, end: float) -> int:
        return bisect_right(self.starts, end) - bisect_right(self.starts, start)


class SpanUnion:
    """The union of some spans. Each source must be sorted by start."""

    def __init__(self, *sources: Iterable[Span], bridging: float = 0.0) -> None:
        self.starts, self.ends = starts, ends = array("d"), array("d")
        reach = -inf
        for start, end in sources[0] if len(sources) == 1 else heapq.merge(*sources):
            if start > reach + bridging:
                starts.append(start)
                ends.append(reach := end)
            elif end > reach:
                ends[-1] = reach = end
        self._before = array("d", accumulate(map(operator.sub, ends, starts), initial=0.0))

    def __iter__(self) -> Iterator[Span]:
        return zip(self.starts, self.ends, strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def __contains__(self, moment: float) -> bool:
        index = bisect_right(self.starts, moment) - 1
        return index >= 0 and moment <= self.ends[index]

    def at_or_after(self, moment: float) -> Span:
        """Returns the span around the moment, or else the next one, or else (inf, inf)."""
        index = bisect_right(self.ends, moment)
        return (self.starts[index], self.ends[index]) if index < len(self) else (inf, inf)

    def within(self, start: float, end: float) -> float:
        return self._until(end) - self._until(start)

    def _until(self, moment: float) -> float:
        index = bisect_right(self.starts, moment)
        return self._before[index] - max(self.ends[index - 1] - moment, 0.0) if index else 0.0

    def gaps(self) -> Iterator[Span]:
        return zip(self.ends, islice(self.starts, 1, None), strict=False)

    def without(self, other: SpanUnion) -> SpanUnion:
        if not other:
            return self
        return SpanUnion(piece for span in self for piece in other._outside(*span))

    def _outside(self, start: float, end: float) -> Iterator[Span]:
        index = bisect_right(self.ends, start)
        while index < len(self.starts) and self.starts[index] < end:
            if self.starts[index] > start:
                yield start, self.starts[index]
            start = self.ends[index]
            index += 1
        if start < end:
            yield start, end


def divided(layers: dict[str, SpanUnion], rest: str, steps: list[Span]) -> list[dict[str, float]]:
    """Returns each step's seconds by layer. A moment belongs to the first layer that covers it."""
    parts: list[dict[str, float]] = [{} for _ in steps]
    earlier: list[SpanUnion] = []
    for name, layer in layers.items():
        own = reduce(SpanUnion.without, earlier, layer)
        earlier.append(layer)
        for part, step in zip(parts, steps, strict=True):
            part[name] = max(own.within(*step), 0.0) / 1e6
    for part, (start, end) in zip(parts, steps, strict=True):
        part[rest] = max((end - start) / 1e6 - sum(part.values()), 0.0)
    return parts
