"""A record of operations that can be run again on other values, without the job's code.

Tensors are recorded as views of storages, so views and in-place operations need no special care.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map

Override = tuple[torch.Tensor, torch.Tensor]  # a tensor that the step began with, and a new value
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class View(NamedTuple):
    storage: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Slot:
    """A view in place of a tensor. It is no tuple, so that pytree leaves it whole."""

    __slots__ = ("view",)

    def __init__(self, view: View) -> None:
        self.view = view


class Entry(NamedTuple):
    operation: Any
    arguments: Any  # (args, kwargs), with slots for tensors
    results: list[View | None]
    written: list[View]

    def reads(self) -> Iterator[View]:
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


def _on(storage: Any, view: View) -> torch.Tensor:
    blank = torch.empty(0, dtype=view.dtype, device=storage.device)
    return blank.set_(storage, view.offset, view.shape, view.strides)


class Tape:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._made: dict[int, StorageWeakRef] = {}  # a weak reference keeps the address unique
        self._given: dict[int, Any] = {}  # storages from before the tape, as they were then
        self._saved: set[int] = set()

    def view(self, tensor: torch.Tensor) -> View:
        key = storage_of(tensor)
        if key not in self._made:
            self._made[key] = StorageWeakRef(tensor.untyped_storage())
        return View(
            key, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype
        )

    def slots(self, arguments: Any, written: Iterable[torch.Tensor] = ()) -> Any:
        """Call before the operation runs."""

        def slot(thing: Any) -> Any:
            if not is_dense(thing):
                return thing
            if storage_of(thing) not in self._made:
                self._given[storage_of(thing)] = thing.untyped_storage()
            return Slot(self.view(thing))

        recorded = tree_map(slot, arguments)
        for tensor in written:
            key = storage_of(tensor)
            if key in self._given and key not in self._saved and type(tensor) in _PLAIN:
                self._saved.add(key)
                self._given[key] = self._given[key].clone()
        return recorded

    def add(self, operation: Any, arguments: Any, result: Any, written: list[torch.Tensor]) -> int:
        results = [self.view(leaf) if is_dense(leaf) else None for leaf in tree_leaves(result)]
        self.entries.append(Entry(operation, arguments, results, [self.view(t) for t in written]))
        return len(self.entries) - 1

    def run(
        self, upto: int, overrides: Iterable[Override] = (), wanted: Any = ()
    ) -> tuple[Any, Any]:
        """Run the entries before `upto`. Returns that entry's arguments, and `wanted` filled in."""
        storages = dict(self._given)
        own: set[int] = set()

        def writable(key: int) -> Any:
            if key in self._given and key not in own:
                own.add(key)
                storages[key] = storages[key].clone()
            return storages[key]

        def filled(tree: Any) -> Any:
            return tree_map(
                lambda x: _on(storages[x.view.storage], x.view) if isinstance(x, Slot) else x, tree
            )

        for tensor, value in overrides:
            if storage_of(tensor) in self._given:
                _on(writable(storage_of(tensor)), self.view(tensor)).copy_(value)
        kept = {leaf.view.storage for leaf in tree_leaves(wanted) if isinstance(leaf, Slot)}
        last_use = {v.storage: n for n, e in enumerate(self.entries[: upto + 1]) for v in e.reads()}
        for number, entry in enumerate(self.entries[:upto]):
            for view in entry.written:
                writable(view.storage)
            args, kwargs = filled(entry.arguments)
            for made, result in zip(
                entry.results, tree_leaves(entry.operation(*args, **kwargs)), strict=False
            ):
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
