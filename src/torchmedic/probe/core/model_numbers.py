"""Numbers the models that this process trains, from 0. Facts carry the number as `Origin.model`.

Optimizers that share a trainable parameter train one model, also if one is gone before the next
is built. No weak reference to a parameter is made: `torch.utils.swap_tensors` would refuse it.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from . import modules, optimizers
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

    def __init__(self, module: torch.nn.Module, name: str, key: int) -> None:
        self.module = weakref.ref(module)
        self.name = name
        self.entry = _entries.get(key)


_entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()  # by `id`
_of_optimizers: SideTable[tuple[int, list[_Entry]]] = SideTable()
_of_modules: SideTable[list[_Slot]] = SideTable()
_slots: weakref.WeakValueDictionary[int, _Slot] = weakref.WeakValueDictionary()  # by `id`
_searches = itertools.count()
_numbers = itertools.count()


def of_optimizer(optimizer: Any) -> int:
    """The first call for an optimizer goes through its parameters. Later ones are a look-up."""
    known = _of_optimizers.get(optimizer)
    if known is None:
        _of_optimizers.put(optimizer, known := _register(optimizer))
    return known[0]


def of_parameter(parameter: torch.Tensor) -> int | None:
    """None if no optimizer trains it. To find that out, all optimizers are searched."""
    if entry := _entries.get(id(parameter)):
        return entry.model
    for optimizer in optimizers.living():
        if any(held is parameter for held in optimizers.parameters(optimizer)):
            return of_optimizer(optimizer)
    return None


def _register(optimizer: Any) -> tuple[int, list[_Entry]]:
    held = optimizers.parameters(optimizer)
    # The trials of a sweep may share a frozen backbone.
    trained = {id(parameter) for parameter in held if parameter.requires_grad}
    entries = {key: entry for key in trained if (entry := _entries.get(key))}
    model = min(entry.model for entry in entries.values()) if entries else next(_numbers)
    new = {key: _Entry(model) for key in trained - entries.keys()}
    _entries.update(new)
    entries.update(new)
    _attach_to_modules(new)
    return model, list(entries.values())


def _attach_to_modules(entries: dict[int, _Entry]) -> None:
    """New modules are searched first, so that thousands of models take linear time."""
    if not all(map(_slot_of, entries)):
        overflowed = len(modules.recent) == modules.recent.maxlen
        while modules.recent:
            _index(modules.recent.pop()())
        if not all(map(_slot_of, entries)) and (overflowed or next(_searches) < MAX_SEARCHES):
            for module in (*modules.copies.subjects(), *modules.built.subjects()):
                _index(module)
    for key, entry in entries.items():
        if slot := _slot_of(key):
            slot.entry = entry


def _index(module: torch.nn.Module | None) -> None:
    if module is not None and (held := vars(module).get("_parameters")):
        slots = {id(p): _Slot(module, name, id(p)) for name, p in held.items() if p is not None}
        _of_modules.put(module, list(slots.values()))
        _slots.update(slots)


def _slot_of(key: int) -> _Slot | None:
    slot = _slots.get(key)
    held = vars(module)["_parameters"] if slot and (module := slot.module()) is not None else {}
    # ZeRO-3's own look-up would gather the weight. A scripted module's is not a dict.
    found = slot and dict.get(held if isinstance(held, dict) else dict(held.items()), slot.name)
    return slot if id(found) == key else None
