"""Estimates objects' sizes by device. A storage or graph node counts for its first holder only."""

from __future__ import annotations

import sys
from collections import Counter
from itertools import islice
from typing import Any

import torch

from ...schema.memory import HOST
from . import autograd_nodes, objects
from .objects import SCALAR_TYPE_IDS, TypeInfo, TypeInfoCache

# What the structures themselves take in main memory, measured on Linux with torch 2.13.
NODE_BYTES, TENSOR_BYTES, OBJECT_BYTES = 700, 400, 64
SAMPLED_ITEMS = 8  # the items of a longer container that stand for all of them
MAX_DEPTH = 6

_storage = torch._C.TensorBase.untyped_storage


class Size:
    __slots__ = ("bytes", "nodes", "saved")

    def __init__(self) -> None:
        self.bytes: Counter[str] = Counter()
        self.nodes = 0.0  # of autograd graphs
        self.saved = 0.0  # the bytes that those nodes keep for a backward pass

    def add(self, other: Size, times: float = 1.0) -> Size:
        for device, nbytes in other.bytes.items():
            self.bytes[device] += round(nbytes * times)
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


class SizeEstimator:
    def __init__(self, types: TypeInfoCache, max_objects: int) -> None:
        """After `max_objects` objects and nodes, every further size is zero."""
        self.remaining = max_objects
        self._types = types
        self._objects: set[int] = set()
        self._storages: set[int] = set()
        self._nodes: set[autograd_nodes.NodeId] = set()

    def measure(self, value: Any, depth: int = 0) -> Size:
        size = Size()
        if id(value) in self._objects or depth > MAX_DEPTH or self.remaining <= 0:
            return size
        self._objects.add(id(value))
        self.remaining -= 1
        kind = self._types.of(value)
        if id(type(value)) in SCALAR_TYPE_IDS:
            size.bytes[HOST] = sys.getsizeof(value)
        elif kind.form == "tensor":
            size = self.storage(value)
            size.bytes[HOST] += TENSOR_BYTES
            if head := autograd_nodes.grad_fn_of(value):
                size.add(self.graph(head)[0])
        elif kind.form == "array":
            base = kind.base.base.__get__(value)
            if base is not None:  # another array, a tensor, or a mapped file, which counts as empty
                return self.measure(base, depth)
            size.bytes[HOST] = kind.base.nbytes.__get__(value)
        elif kind.form == "container":
            size = self._container(value, kind, depth)
        elif kind.form in ("object", "function"):
            is_object = kind.form == "object"
            parts = objects.attributes(value, kind) if is_object else objects.enclosed(value)
            size.bytes[HOST] = OBJECT_BYTES
            for _, part in parts:
                size.add(self.measure(part, depth + 1))
        return size

    def storage(self, tensor: Any) -> Size:
        """A tensor's whole storage: a slice keeps all of it alive."""
        size = Size()
        if self._types.of(tensor).form != "tensor":
            return self.measure(tensor, MAX_DEPTH - 1)
        try:
            untyped = _storage(tensor)
            identity, nbytes, device = untyped._cdata, untyped.nbytes(), str(untyped.device)
        except (RuntimeError, ValueError):  # sparse, or lazy
            return size
        if identity not in self._storages and device != "meta" and type(nbytes) is int:
            self._storages.add(identity)
            size.bytes[device] = nbytes
        return size

    def graph(self, head: Any, after: int = -1) -> tuple[Size, int]:
        """The size of a graph, and the lowest sequence number that was reached in it."""
        size, lowest = Size(), head._sequence_nr()
        nodes = autograd_nodes.nodes(head, self._nodes, after)
        for node in islice(nodes, max(self.remaining // 2, 1)):
            size.nodes += 1
            lowest = min(lowest, node._sequence_nr())
            for kept in autograd_nodes.saved_tensors(node):
                size.add(self.storage(kept))
        self.remaining -= int(size.nodes)
        size.saved = size.total
        size.bytes[HOST] += int(size.nodes) * NODE_BYTES
        return size, lowest

    def first_and_each(self, items: list[Any], depth: int = 0) -> tuple[Size, Size]:
        """The size of the first item with all that they share, and what each further one adds."""
        first = self.measure(items[0], depth + 1) if items else Size()
        further, count, enough = Size(), 0, self.remaining // 2
        for item in items[1:]:
            further.add(self.measure(item, depth + 1))
            count += 1
            if self.remaining < enough:
                break
        return first, Size().add(further, 1 / max(count, 1))

    def _container(self, container: Any, kind: TypeInfo, depth: int) -> Size:
        count = objects.length(container, kind)
        if count > 2 * SAMPLED_ITEMS:
            newest = objects.last(container, kind, SAMPLED_ITEMS + 1)
            first, each = self.first_and_each(newest, depth)
            size = first.add(each, count - 1)
        else:
            size = Size()
            for item in objects.first(container, kind, count):
                size.add(self.measure(item, depth + 1))
        size.bytes[HOST] += kind.base.__sizeof__(container)
        return size
