"""Weighs objects by device. Each storage and graph node counts once, for the first to hold it."""

from __future__ import annotations

import sys
from collections import Counter
from itertools import islice
from typing import Any

import torch

from . import graphs, objects
from .meters import HOST
from .objects import ATOMS, Kind, Kinds

# What the structures themselves take in main memory, measured on Linux with torch 2.13.
NODE_BYTES, TENSOR_BYTES, OBJECT_BYTES = 700, 400, 64
SAMPLES = 8  # the items of a longer container that stand for all of them
DEEPEST = 6

_storage = torch._C.TensorBase.untyped_storage


class Weight:
    __slots__ = ("bytes", "nodes", "saved")

    def __init__(self) -> None:
        self.bytes: Counter[str] = Counter()
        self.nodes = 0.0  # of autograd graphs
        self.saved = 0.0  # the bytes that those nodes keep for a backward pass

    def add(self, other: Weight, times: float = 1.0) -> Weight:
        for device, size in other.bytes.items():
            self.bytes[device] += round(size * times)
        self.nodes += other.nodes * times
        self.saved += other.saved * times
        return self

    @property
    def total(self) -> int:
        return sum(self.bytes.values())

    @property
    def device(self) -> str:
        """Where most of it is."""
        return max(self.bytes, key=self.bytes.__getitem__, default=HOST)


class Scales:
    def __init__(self, kinds: Kinds, most: int) -> None:
        """After `most` objects and nodes, everything weighs nothing."""
        self.left = most
        self._kinds = kinds
        self._objects: set[int] = set()
        self._storages: set[int] = set()
        self._nodes: set[graphs.Mark] = set()

    def weigh(self, thing: Any, depth: int = 0) -> Weight:
        weight = Weight()
        if id(thing) in self._objects or depth > DEEPEST or self.left <= 0:
            return weight
        self._objects.add(id(thing))
        self.left -= 1
        kind = self._kinds.of(thing)
        if id(type(thing)) in ATOMS:
            weight.bytes[HOST] = sys.getsizeof(thing)
        elif kind.form == "tensor":
            weight = self.data(thing)
            weight.bytes[HOST] += TENSOR_BYTES
            if head := graphs.head_of(thing):
                weight.add(self.graph(head)[0])
        elif kind.form == "array":
            weight = self._array(thing, kind, depth)
        elif kind.form == "container":
            weight = self._container(thing, kind, depth)
        elif kind.form in ("object", "function"):
            is_object = kind.form == "object"
            weight.bytes[HOST] = OBJECT_BYTES
            for _, part in (
                objects.attributes(thing, kind) if is_object else objects.enclosed(thing)
            ):
                weight.add(self.weigh(part, depth + 1))
        return weight

    def data(self, tensor: Any) -> Weight:
        """A tensor's whole storage: a slice keeps all of it alive."""
        weight = Weight()
        if self._kinds.of(tensor).form != "tensor":
            return self.weigh(tensor, DEEPEST - 1)
        try:
            storage = _storage(tensor)
            identity, size, device = storage._cdata, storage.nbytes(), str(storage.device)
        except (RuntimeError, ValueError):  # sparse, or lazy
            return weight
        if identity not in self._storages and device != "meta" and type(size) is int:
            self._storages.add(identity)
            weight.bytes[device] = size
        return weight

    def graph(self, head: Any, after: int = -1) -> tuple[Weight, int]:
        """Also returns the lowest sequence number that it got to."""
        weight, lowest = Weight(), head._sequence_nr()
        for node in islice(graphs.nodes(head, self._nodes, after), max(self.left // 2, 1)):
            weight.nodes += 1
            lowest = min(lowest, node._sequence_nr())
            for kept in graphs.saved(node):
                weight.add(self.data(kept))
        self.left -= int(weight.nodes)
        weight.saved = weight.total
        weight.bytes[HOST] += int(weight.nodes) * NODE_BYTES
        return weight, lowest

    def each_of(self, items: list[Any], depth: int = 0) -> tuple[Weight, Weight]:
        """The first item with all that they share, and what each further one adds."""
        opening, further, count = Weight(), Weight(), 0
        for item in items[:1]:
            opening = self.weigh(item, depth + 1)
        enough = self.left // 2
        for item in items[1:]:
            further.add(self.weigh(item, depth + 1))
            count += 1
            if self.left < enough:
                break
        return opening, Weight().add(further, 1 / max(count, 1))

    def _container(self, container: Any, kind: Kind, depth: int) -> Weight:
        count = objects.length(container, kind)
        if count > 2 * SAMPLES:
            opening, each = self.each_of(objects.last(container, kind, SAMPLES + 1), depth)
            weight = opening.add(each, count - 1)
        else:
            weight = Weight()
            for item in objects.first(container, kind, count):
                weight.add(self.weigh(item, depth + 1))
        weight.bytes[HOST] += kind.base.__sizeof__(container)
        return weight

    def _array(self, array: Any, kind: Kind, depth: int) -> Weight:
        base = kind.base.base.__get__(array)
        if base is not None:  # another array, a tensor, or a mapped file, which weighs nothing
            return self.weigh(base, depth)
        weight = Weight()
        weight.bytes[HOST] = kind.base.nbytes.__get__(array)
        return weight
