"""The job's optimizers, and their gradients."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .ownership import Site, builder_of
from .side_table import SideTable
from .watchers.layers import latest

SENTINELS_AMONG = 4


class Known:
    """What the probe remembers of one optimizer."""

    __slots__ = ("built", "inner", "modules_before", "passes", "reference", "sentinels")

    def __init__(self, optimizer: Any, built: Site | None) -> None:
        self.reference = weakref.ref(optimizer)
        self.built = built
        self.inner: bool | None = None  # it is stepped by another optimizer
        self.modules_before = latest.serial  # how many had been built
        self.passes = 0  # backward passes before its previous step
        self.sentinels: list[tuple[int, int]] = []


_known: SideTable[Known] = SideTable()
newest: Known | None = None
_oldest: Known | None = None


def constructed(args: tuple[Any, ...], _: None) -> None:
    global newest
    _known.put(args[0], newest := Known(args[0], builder_of(args[0])))


def known(optimizer: Any) -> Known:
    found = _known.get(optimizer)
    if found is None:  # unpickled
        _known.put(optimizer, found := Known(optimizer, None))
    return found


def living() -> list[Any]:
    """In the order in which they were made."""
    found = (each.reference() for each in _known.notes())
    return [optimizer for optimizer in found if hasattr(optimizer, "param_groups")]


def oldest() -> Any:
    """The first of `living`, without going through all of them each time."""
    global _oldest
    if _oldest is None or _oldest.reference() is None:
        _oldest = next(map(known, living()), None)
    return _oldest and _oldest.reference()


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients(optimizer: Any) -> list[torch.Tensor]:
    return [grad for parameter in parameters(optimizer) if (grad := parameter.grad) is not None]


def choose_sentinels(optimizer: Any) -> list[tuple[int, int]]:
    """A NaN flows back to the first layers, so one small gradient there speaks for most."""
    chosen = []
    for number, group in enumerate(optimizer.param_groups):
        trained = [(p.numel(), at) for at, p in enumerate(group["params"]) if p.grad is not None]
        if trained:
            chosen.append((number, min(trained[:SENTINELS_AMONG])[1]))
    return chosen[:SENTINELS_AMONG]


def sentinel_gradients(optimizer: Any, sentinels: list[tuple[int, int]]) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    try:
        found = [groups[group]["params"][at].grad for group, at in sentinels]
    except IndexError:  # the job has rearranged its groups
        return []
    return [gradient for gradient in found if gradient is not None]
