"""Records operations so that they can be run again on other values, without the job's code.

Tensors are recorded as views of storages, so views and in-place operations need no special care.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

Override = tuple[torch.Tensor, torch.Tensor]  # a tensor that the step began with, and a new value
RERUN_ERRORS = (RuntimeError, IndexError, KeyError, TypeError)  # not every tape can be run again
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class StorageView(NamedTuple):
    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Slot:
    """Stands for a recorded tensor. It is no tuple, so that pytree leaves it whole."""

    __slots__ = ("view",)

    def __init__(self, view: StorageView) -> None:
        self.view = view


class TapeEntry(NamedTuple):
    operation: Any
    arguments: Any  # (args, kwargs), with slots for tensors
    results: list[StorageView | None]
    written: list[StorageView]

    def reads(self) -> Iterator[StorageView]:
        return (leaf.view for leaf in tree_leaves(self.arguments) if isinstance(leaf, Slot))


def is_dense(thing: object) -> bool:
    if not isinstance(thing, torch.Tensor) or hasattr(thing, "_local_tensor"):
        return False
    # Neither has values. Flex attention traces its functions on fake tensors.
    if torch.nn.parameter.is_lazy(thing) or is_fake(thing):
        return False
    return thing.layout == torch.strided and not (thing.is_nested or thing.is_meta)


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensor_on(storage: Any, view: StorageView) -> torch.Tensor:
    blank = torch.empty(0, dtype=view.dtype, device=storage.device)
    return blank.set_(storage, view.offset, view.shape, view.strides)


class Tape:
    def __init__(self) -> None:
        self.entries: list[TapeEntry] = []
        self._made: dict[int, StorageWeakRef] = {}  # a weak reference keeps the address unique
        self._inputs: dict[int, Any] = {}  # storages from before the tape, as they were then
        self._copied: set[int] = set()  # those of them that were copied before a write

    def view(self, tensor: torch.Tensor) -> StorageView:
        key = storage_of(tensor)
        if key not in self._made:
            self._made[key] = StorageWeakRef(tensor.untyped_storage())
        offset, shape = int(tensor.storage_offset()), tuple(tensor.shape)
        return StorageView(key, offset, shape, tensor.stride(), tensor.dtype)

    def slots(self, arguments: Any, written: Iterable[torch.Tensor] = ()) -> Any:
        """Return the arguments with slots for tensors. Call it before the operation runs."""

        def slot(thing: Any) -> Any:
            if not is_dense(thing):
                return thing
            if storage_of(thing) not in self._made:
                self._inputs[storage_of(thing)] = thing.untyped_storage()
            return Slot(self.view(thing))

        recorded = tree_map(slot, arguments)
        for tensor in written:
            key = storage_of(tensor)
            if key in self._inputs and key not in self._copied and type(tensor) in _PLAIN:
                self._copied.add(key)
                self._inputs[key] = self._inputs[key].clone()
        return recorded

    def add(self, operation: Any, arguments: Any, result: Any, written: list[torch.Tensor]) -> int:
        results = [self.view(leaf) if is_dense(leaf) else None for leaf in tree_leaves(result)]
        self.entries.append(TapeEntry(operation, arguments, results, list(map(self.view, written))))
        return len(self.entries) - 1

    def run(
        self, upto: int, overrides: Iterable[Override] = (), wanted: Any = ()
    ) -> tuple[Any, Any]:
        """Run the entries before `upto`. Return that entry's arguments, and `wanted` filled in."""
        storages = dict(self._inputs)
        cloned: set[int] = set()

        def writable(key: int) -> Any:
            if key in self._inputs and key not in cloned:
                cloned.add(key)
                storages[key] = storages[key].clone()
            return storages[key]

        def filled(tree: Any) -> Any:
            return tree_map_only(Slot, lambda x: _tensor_on(storages[x.view.storage], x.view), tree)

        for tensor, value in overrides:
            if storage_of(tensor) in self._inputs:
                _tensor_on(writable(storage_of(tensor)), self.view(tensor)).copy_(value)
        kept = {leaf.view.storage for leaf in tree_leaves(wanted) if isinstance(leaf, Slot)}
        last_use = {v.storage: n for n, e in enumerate(self.entries[: upto + 1]) for v in e.reads()}
        for number, entry in enumerate(self.entries[:upto]):
            for view in entry.written:
                writable(view.storage)
            args, kwargs = filled(entry.arguments)
            results = tree_leaves(entry.operation(*args, **kwargs))
            for made, result in zip(entry.results, results, strict=False):
                if made and made.storage not in storages:
                    if (tuple(result.shape), result.stride()) != (made.shape, made.strides):
                        raise RuntimeError("a shape depends on the values")
                    storages[made.storage] = result.untyped_storage()
            for view in entry.reads():
                if last_use[view.storage] == number and view.storage not in kept:
                    storages.pop(view.storage, None)
        for view in self.entries[upto].written:
            writable(view.storage)
        return filled(self.entries[upto].arguments), filled(wanted)
