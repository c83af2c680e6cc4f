"""Numbers the models that this process trains, from 0. Facts carry the number as `Origin.model`.

Optimizers that share a trainable parameter train one model, also if one is gone before the next
is built. No weak reference to a parameter is made: `torch.utils.swap_tensors` would refuse it.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from . import optimizers
from .side_table import SideTable
from .watchers import layers


class _Entry:
    """A parameter's model. It lasts as long as the optimizer or a module that holds it."""

    __slots__ = ("__weakref__", "model")

    def __init__(self, model: int) -> None:
        self.model = model


_entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()  # by `id`
_of_optimizers: SideTable[tuple[int, list[_Entry]]] = SideTable()
_of_modules: SideTable[list[_Entry]] = SideTable()
_owners: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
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
    if any((owner := _owners.get(key)) is None or key not in _keys(owner) for key in entries):
        modules = [*layers.copies.subjects(), *layers.built.subjects()]
        _owners.clear()
        _owners.update({key: module for module in modules for key in _keys(module)})
    for module in {id(m): m for key in entries if (m := _owners.get(key)) is not None}.values():
        _of_modules.put(module, [entry for key in _keys(module) if (entry := _entries.get(key))])


def _keys(module: torch.nn.Module) -> list[int]:
    return [id(each) for each in vars(module).get("_parameters", {}).values() if each is not None]
