"""Notes the line that builds each module: by the time it fails, that line is off the stack."""

from __future__ import annotations

import weakref
from collections import deque
from typing import Any

from torch import nn

from . import events
from .own_code import Site, builder_of
from .session import SessionState
from .side_table import SideTable
from .watcher import Watcher

_WEIGHTED = (nn.Linear, nn.modules.conv._ConvNd, nn.Embedding, nn.RNNBase)


class Modules(SessionState):
    def __init__(self) -> None:
        self.built: SideTable[Site | None] = SideTable()
        self.copies: SideTable[None] = SideTable()  # deep-copied or unpickled
        self.serials: SideTable[int] = SideTable()  # the order of construction, from 1
        self.count = 0  # of those that were built
        self.last_weighted: tuple[Site | None, str] = (None, "")  # its line and its class
        self.unindexed: deque[weakref.ref[Any]] = deque(maxlen=4096)  # by `model_numbers`

    def living(self) -> list[Any]:
        return [*self.built.subjects(), *self.copies.subjects()]

    def note_built(self, module: nn.Module) -> None:
        self.built.put(module, site := builder_of(module))
        self.unindexed.append(weakref.ref(module))
        self.count += 1
        self.serials.put(module, self.count)
        if isinstance(module, _WEIGHTED):
            self.last_weighted = site, type(module).__name__

    def note_copied(self, module: nn.Module) -> None:
        self.copies.put(module, None)
        self.unindexed.append(weakref.ref(module))


def install(watcher: Watcher) -> None:
    watcher.subscribe(events.module_built, Modules.current().note_built)
    watcher.subscribe(events.module_copied, Modules.current().note_copied)
