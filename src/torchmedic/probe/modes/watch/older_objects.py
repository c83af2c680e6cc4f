"""Shows the watchers the models, optimizers and loaders that are older than this session."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, dataloader

from ...core import device_values, events, optimizers
from ...core.own_code import OwnCode, Site
from ...core.session import Session
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ...introspect.heap import instances

KINDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    DataLoader,
    DistributedSampler,
    torch.amp.GradScaler,
)
WEIGHTS_CHECKED = 4  # a NaN flows back to the first layers


class CarriedOver(NamedTuple):
    """What one session hands to the next in the same process."""

    builders: SideTable[Site | None]
    states: dict[type, Any]


def introduce(watcher: Watcher, earlier: CarriedOver | None) -> None:
    """Without an earlier session, the heap is searched."""
    session, own = watcher.session, OwnCode.current()
    own.builders = earlier.builders if earlier else _on_the_heap()
    hooks = list(session.constructor_hooks)
    own.adopting = True
    try:
        for thing in own.builders.subjects():
            # One whose constructor failed lacks the attributes that a watcher reads.
            with contextlib.suppress(Exception):
                _call_constructor_hooks(thing, hooks)
    finally:
        own.adopting = False
    # No watcher asks which line made these, so they would not be handed on.
    put = own.builders.put
    for event in (events.module_copied, events.scaler_built):
        watcher.subscribe(event, lambda thing: put(thing, None))


def carried_over(session: Session) -> CarriedOver:
    states = {kind: state for kind, state in session.states.items() if state.carried_over}
    return CarriedOver(OwnCode.current().builders or SideTable(), states)


def _call_constructor_hooks(thing: Any, hooks: list[tuple[Any, Any]]) -> None:
    if not isinstance(thing, KINDS) or _has_nan_weights(thing):
        return
    persistent = vars(thing).get("_iterator") if isinstance(thing, DataLoader) else None
    for owner, hook in hooks:
        if isinstance(thing, owner) and issubclass(owner, KINDS):
            hook((thing,), None)
    for owner, hook in hooks if persistent else ():
        if owner is dataloader._BaseDataLoaderIter:
            hook((persistent, thing), None)


def _has_nan_weights(thing: Any) -> bool:
    """An earlier attempt's optimizer, whose NaNs would be taken for this one's."""
    if not isinstance(thing, torch.optim.Optimizer):
        return False
    trained = [weight for weight in optimizers.parameters(thing) if weight.requires_grad]
    return not device_values.are_finite([weight.detach() for weight in trained[:WEIGHTS_CHECKED]])


def _on_the_heap() -> SideTable[Site | None]:
    """Modules first: the true order is unknown, and none may seem younger than its optimizer."""
    found: SideTable[Site | None] = SideTable()
    for things in instances(*KINDS):
        for thing in things:
            found.put(thing, None)
    return found
