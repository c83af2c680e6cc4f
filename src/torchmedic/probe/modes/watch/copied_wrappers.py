"""Puts the originals back where others have copied a wrapper, as dynamo does `Module.__init__`."""

from __future__ import annotations

import gc
import sys
from types import CellType, ModuleType
from typing import Any

from ...core.watcher import wrappers


def restore_originals() -> None:
    """The heap is searched only if a wrapper has outlived its removal."""
    left = tuple(wrappers)
    if not left:
        return
    originals = {id(each): _original(each) for each in left}
    modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType)
    namespaces = {id(vars(module)) for module in modules}
    for holder in gc.get_referrers(*left):
        if type(holder) is CellType:
            holder.cell_contents = originals[id(holder.cell_contents)]
        elif id(holder) in namespaces:
            held = [(name, id(value)) for name, value in holder.items()]
            holder.update({name: originals[at] for name, at in held if at in originals})


def _original(wrapper: Any) -> Any:
    while any(wrapper is each for each in wrappers):
        wrapper = wrapper.__wrapped__
    return wrapper
