"""Shows the watchers the models, optimizers and loaders that are older than this probe."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, dataloader

from ...core import device_values, optimizers
from ...core.own_code import OwnCode
from ...core.session import SessionState
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ...introspect.heap import instances

Notes = list[tuple[weakref.ref[object], Any]]
Heirlooms = dict[str, Notes]

KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    DataLoader,
    DistributedSampler,
    torch.amp.GradScaler,
)
WEIGHTS_CHECKED = 4  # a NaN flows back to the first layers


def adopt(watcher: Watcher, heirlooms: Heirlooms | None) -> None:
    """`heirlooms` are the previous probe's. Without one, the heap is searched."""
    own = OwnCode.current()
    own.builders = SideTable()
    found = _on_the_heap() if heirlooms is None else heirlooms["births"]
    hooks = list(watcher.session.constructor_hooks)
    own.adopting = True
    try:
        for thing, site in _living(found):
            own.builders.put(thing, site)
            # One whose constructor failed lacks the attributes that a watcher reads.
            with contextlib.suppress(Exception):
                _introduce(thing, hooks)
    finally:
        own.adopting = False
    for name, table in _lasting_tables().items():
        for thing, note in _living(heirlooms.get(name, []) if heirlooms else []):
            table.put(thing, note)
    # No watcher asks which line made these, so they would not be handed on.
    watcher.wrap(torch.nn.Module, "__setstate__", after=_note)
    watcher.wrap(torch.amp.GradScaler, "__init__", after=_note)


def bequeath() -> Heirlooms:
    tables = {"births": OwnCode.current().builders or SideTable(), **_lasting_tables()}
    return {name: list(vars(table)["_notes"].values()) for name, table in tables.items()}


def _lasting_tables() -> dict[str, SideTable[Any]]:
    states = (kind.current() for kind in SessionState.__subclasses__() if kind.carried_over)
    return {f"{type(s).__name__}.{name}": table for s in states for name, table in vars(s).items()}


def _living(notes: Notes) -> Iterator[tuple[object, Any]]:
    return ((thing, note) for reference, note in notes if (thing := reference()) is not None)


def _note(args: tuple[Any, ...], _: None) -> None:
    if builders := OwnCode.current().builders:
        builders.put(args[0], None)


def _introduce(thing: Any, hooks: list[tuple[Any, Any]]) -> None:
    if not isinstance(thing, KINDS) or _is_spoiled(thing):
        return
    persistent = vars(thing).get("_iterator") if isinstance(thing, DataLoader) else None
    for owner, hook in hooks:
        if isinstance(thing, owner) and issubclass(owner, KINDS):
            hook((thing,), None)
    for owner, hook in hooks if persistent else ():
        if owner is dataloader._BaseDataLoaderIter:
            hook((persistent, thing), None)


def _is_spoiled(thing: Any) -> bool:
    """An earlier attempt's optimizer, whose NaNs would be taken for this one's."""
    if not isinstance(thing, torch.optim.Optimizer):
        return False
    trained = [weight for weight in optimizers.parameters(thing) if weight.requires_grad]
    return not device_values.are_finite([weight.detach() for weight in trained[:WEIGHTS_CHECKED]])


def _on_the_heap() -> Notes:
    """Modules first: the true order is unknown, and none may seem younger than its optimizer."""
    found = {id(thing): thing for things in instances(*KINDS) for thing in things}
    return [(weakref.ref(thing), None) for thing in found.values()]
