"""Numbers the models that this process trains, from 0. Facts carry the number as `Origin.model`.

Optimizers that share a trainable parameter train one model, also if one is gone before the next
is built. No weak reference to a parameter is made: `torch.utils.swap_tensors` would refuse it.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from .modules import Modules
from .session import SessionState
from .side_table import SideTable

MAX_SEARCHES = 16  # through all modules; a parameter may be in none


class _Entry:
    """A parameter's model. It lasts as long as the optimizer or a module that holds it."""

    __slots__ = ("__weakref__", "model")

    def __init__(self, model: int) -> None:
        self.model = model


class _Slot:
    """Where a module holds a parameter. It lasts as long as the module."""

    __slots__ = ("__weakref__", "entry", "module", "name")

    def __init__(self, module: torch.nn.Module, name: str, entry: _Entry | None) -> None:
        self.module = weakref.ref(module)
        self.name = name
        self.entry = entry


def model_of(optimizer: Any) -> int:
    """The first call for an optimizer goes through its parameters. Later ones are a look-up."""
    numbers = ModelNumbers.current()
    known = numbers.of_optimizers.get(optimizer)
    if known is None:
        numbers.of_optimizers.put(optimizer, known := numbers.register(optimizer))
    return known[0]


class ModelNumbers(SessionState):
    def __init__(self) -> None:
        self.of_optimizers: SideTable[tuple[int, list[_Entry]]] = SideTable()
        self._of_modules: SideTable[list[_Slot]] = SideTable()
        # Both by the parameter's `id`.
        self._entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()
        self._slots: weakref.WeakValueDictionary[int, _Slot] = weakref.WeakValueDictionary()
        self._searches, self._numbers = itertools.count(), itertools.count()

    def register(self, optimizer: Any) -> tuple[int, list[_Entry]]:
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        # The trials of a sweep may share a frozen backbone.
        trained = {id(parameter) for parameter in held if parameter.requires_grad}
        entries = {key: entry for key in trained if (entry := self._entries.get(key))}
        model = min(entry.model for entry in entries.values()) if entries else next(self._numbers)
        new = {key: _Entry(model) for key in trained - entries.keys()}
        self._entries.update(new)
        self._attach_to_modules(new)
        return model, [*entries.values(), *new.values()]

    def _attach_to_modules(self, entries: dict[int, _Entry]) -> None:
        """New modules are searched first, so that thousands of models take linear time."""
        if not all(map(self._slot_of, entries)):
            modules = Modules.current()
            overflowed = len(modules.unindexed) == modules.unindexed.maxlen
            while modules.unindexed:
                self._index(modules.unindexed.pop()())
            is_missing = not all(map(self._slot_of, entries))
            if is_missing and (overflowed or next(self._searches) < MAX_SEARCHES):
                for module in (*modules.copies.subjects(), *modules.built.subjects()):
                    self._index(module)
        for key, entry in entries.items():
            if slot := self._slot_of(key):
                slot.entry = entry

    def _index(self, module: torch.nn.Module | None) -> None:
        if module is not None and (held := vars(module).get("_parameters")):
            names = {id(p): name for name, p in held.items() if p is not None}
            slots = {key: _Slot(module, names[key], self._entries.get(key)) for key in names}
            self._of_modules.put(module, list(slots.values()))
            self._slots.update(slots)

    def _slot_of(self, key: int) -> _Slot | None:
        slot = self._slots.get(key)
        held = vars(module)["_parameters"] if slot and (module := slot.module()) is not None else {}
        # ZeRO-3's own look-up would gather the weight. A scripted module's is not a dict.
        found = slot and dict.get(held if isinstance(held, dict) else dict(held.items()), slot.name)
        return slot if id(found) == key else None
