"""Which samples of a map-style dataset are read, and in which batches."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from ...introspect import source
from .loaders import samplers_of

GOLDEN_RATIO = 0.618  # steps of this share of a circle spread out most evenly
MAX_EPOCHS = 4  # of a sampler that has no end


@dataclass
class SampleOrder:
    """Without `listed`, the batches are worked out, so a billion samples take no memory."""

    indices: Sequence[Any] = ()
    size: int | None = None  # None without batching
    stride: int = 1  # more mixes the batches as a shuffle would, and spreads a partial scan
    fills_last_batch: bool = False  # the job never sees a short batch
    listed: list[Any] | None = None
    parts: int = 1  # the ranks that share the dataset out
    has_all_parts: bool = False  # it holds the other ranks' parts too
    total: int | None = None  # samples in this part
    ends_in_one: int | None = None  # the samples in an epoch, if its last batch has only one

    def __len__(self) -> int:
        if self.listed is not None:
            return len(self.listed)
        return math.ceil(len(self.indices) / (self.size or 1))

    def batch(self, number: int) -> tuple[Any, int]:
        """What the fetcher is given, and how many samples of that are read for the first time."""
        if self.listed is not None:
            batch: tuple[Any, int] = self.listed[number]
            return batch
        indices, length, stride, size = self.indices, len(self.indices), self.stride, self.size or 1
        start = number * size
        new = min(size, length - start)
        end = start + (size if self.fills_last_batch else new)
        places = range(start * stride, end * stride, stride)
        if type(indices) is range and (indices.start, indices.step) == (0, 1):
            chosen = [place % length for place in places]
        else:
            chosen = [indices[place % length] for place in places]
        return chosen if self.size else chosen[0], new


def order_of(loader: Any, all_parts: bool, deadline: float) -> SampleOrder:
    """With `all_parts` it covers the other ranks' shares too."""
    chain = samplers_of(loader)
    batcher = next((each for each in chain if type(each) is data.BatchSampler), None)
    drawn = _drawn_by(chain[-1])
    if drawn is None or (batcher is None) != (loader.batch_sampler is None):
        return _one_epoch_of(loader, deadline)
    (indices, shuffled), (part, parts) = drawn, (0, 1) if all_parts else _share(chain)
    size, drops = (None, False) if batcher is None else (batcher.batch_size, batcher.drop_last)
    order = SampleOrder(indices[part::parts], size, parts=parts)
    length, order.has_all_parts = len(order.indices), all_parts and _share(chain)[1] > 1
    if size and drops and not shuffled:
        order.indices = order.indices[: length - length % size]
    elif shuffled:
        candidates = itertools.count(max(1, int(length * GOLDEN_RATIO)))
        order.stride = next(each for each in candidates if math.gcd(each, length) == 1)
        order.fills_last_batch = drops
    order.total = len(order.indices)
    evened = any(source.stored(each).get("even_batches") for each in chain)
    if size and size > 1 and not (drops or evened):
        epoch = len(chain[-1])
        order.ends_in_one = epoch if epoch % size == 1 else None
    return order


def _drawn_by(sampler: Any) -> tuple[Sequence[Any], bool] | None:
    """Every index that a stock sampler can give, and whether it shuffles them."""
    kind = type(sampler)
    if kind is data.SequentialSampler:
        return range(len(sampler)), False
    if kind is data.RandomSampler or kind.__name__ == "SeedableRandomSampler":
        return range(len(sampler.data_source)), True
    if kind is data.SubsetRandomSampler:
        held = sampler.indices
        return held.tolist() if hasattr(held, "tolist") else list(held), True
    if kind is data.WeightedRandomSampler:
        return torch.nonzero(sampler.weights).flatten().tolist(), True
    if getattr(kind, "__iter__", None) is data.DistributedSampler.__iter__:
        return range(len(sampler.dataset)), bool(sampler.shuffle)
    return None


def _share(chain: list[Any]) -> tuple[int, int]:
    for held in map(source.stored, chain):
        for part, parts in (("rank", "num_replicas"), ("process_index", "num_processes")):
            if type(held.get(part)) is int and type(held.get(parts)) is int:
                return held[part], held[parts]
    return 0, 1


def _one_epoch_of(loader: Any, deadline: float) -> SampleOrder:
    """A sampler of the job's own may leave samples out or group them, so take one epoch of it."""
    batched = loader.batch_sampler is not None
    sampler = loader.batch_sampler if batched else loader.sampler
    length = len(loader.dataset) if hasattr(type(loader.dataset), "__len__") else None
    _, parts = _share(samplers_of(loader))
    order = SampleOrder(parts=parts)
    order.listed, seen, drawn, sizes = [], set[Any](), 0, []
    for given in sampler:
        many = batched or type(given) is list
        given = list(given) if many else given
        before = len(seen)
        seen.update(map(_identity, given if many else [given]))
        if len(seen) > before:
            order.listed.append((given, len(seen) - before))
        sizes.append(len(given) if many else 1)
        drawn += sizes[-1]
        if drawn > MAX_EPOCHS * (length or math.inf) or time.monotonic() > deadline:
            order.total = length and max(length // parts, len(seen))
            return order
    order.total = len(seen)
    order.ends_in_one = drawn if 1 in sizes and max(sizes) > 1 else None
    return order


def _identity(index: Any) -> Any:
    return index if type(index) in (int, str) else repr(index)
