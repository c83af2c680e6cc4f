"""Notes the line that builds each module: by the time it fails, that line is off the stack."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any, TypeVar

import torch

from .own_code import Site, builder_of
from .side_table import SideTable
from .watcher import Watcher

T = TypeVar("T")
_nn = torch.nn
_WEIGHTED = (_nn.Linear, _nn.modules.conv._ConvNd, _nn.Embedding, _nn.RNNBase)


class Roll(SideTable[T]):
    def subjects(self) -> list[Any]:
        references: list[Any] = [reference for reference, _ in list(self._notes.values())]
        return [subject for reference in references if (subject := reference()) is not None]


class Latest:
    serial = 0
    weighted: tuple[Site | None, str] = (None, "")  # the last layer with weights, and its class


built: Roll[Site | None] = Roll()
copies: Roll[None] = Roll()  # deep-copied or unpickled
serials: SideTable[int] = SideTable()  # the order of construction, from 1
recent: deque[weakref.ref[Any]] = deque(maxlen=4096)  # until `models` has searched them
latest = Latest()


def install(watcher: Watcher) -> None:
    watcher.wrap(torch.nn.Module, "__init__", after=_constructed)
    watcher.wrap(torch.nn.Module, "__setstate__", after=_copied)


def _constructed(args: tuple[Any, ...], _: None) -> None:
    built.put(args[0], site := builder_of(args[0]))
    recent.append(weakref.ref(args[0]))
    latest.serial += 1
    serials.put(args[0], latest.serial)
    if isinstance(args[0], _WEIGHTED):
        latest.weighted = site, type(args[0]).__name__


def _copied(args: tuple[Any, ...], _: None) -> None:
    copies.put(args[0], None)
    recent.append(weakref.ref(args[0]))
