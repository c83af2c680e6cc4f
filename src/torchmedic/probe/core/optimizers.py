"""The job's optimizers, and their gradients."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .modules import latest
from .own_code import Site, builder_of, own_lines
from .progress import progress
from .side_table import SideTable

SENTINELS_AMONG = 4
_SEARCH_LIBRARIES = ("optuna.", "hyperopt.", "ray.tune.", "skopt.", "sklearn.model_selection.")

end_listeners: list[Callable[[], object]] = []  # guarded hooks, for when an optimizer is freed


class OptimizerState:
    """What the probe remembers of one optimizer."""

    def __init__(self, optimizer: Any, built: Site | None) -> None:
        self.reference = weakref.ref(optimizer, _freed)
        self.built = built
        self.inner: bool | None = None  # it is stepped by another optimizer
        self.modules_before = latest.serial  # how many had been built
        self.passes = 0  # backward passes before its last step that had only finite losses
        self.sentinels: list[tuple[int, int]] = []
        self.offloaded = False  # its gradients are on the CPU, wherever the loss is
        self.lacks_backward = False  # its gradients do not come from `backward`
        self.model: int | None = None  # from its first step on
        self.first_step = self.last_step = -1  # the last is not kept up while it steps alone
        self.passes_before = -1  # of any model, before its own first
        self.shared_step = -1  # that of the last passes which it shared with another optimizer
        self.stack: list[tuple[str, int]] = []  # the user's lines that were running as it was built
        self.in_search = False  # a library for hyperparameter search was running too


def _freed(_reference: object, listeners: list[Callable[[], object]] = end_listeners) -> None:
    for listener in listeners:
        listener()


_known: SideTable[OptimizerState] = SideTable()
newest: OptimizerState | None = None
_oldest: OptimizerState | None = None
_first: list[OptimizerState] = []  # the first to step


def constructed(args: tuple[Any, ...], _: None) -> None:
    global newest
    _known.put(args[0], newest := OptimizerState(args[0], builder_of(args[0])))
    newest.stack = own_lines(sys._getframe(1))
    frames = traceback.walk_stack(sys._getframe(1))
    modules = (frame.f_globals.get("__name__") for frame, _ in frames)
    newest.in_search = any(str(module).startswith(_SEARCH_LIBRARIES) for module in modules)


def known(optimizer: Any) -> OptimizerState:
    found = _known.get(optimizer)
    if found is None:  # unpickled
        _known.put(optimizer, found := OptimizerState(optimizer, None))
    return found


def started(known: OptimizerState, step: int | None = None) -> OptimizerState:
    """Notes the optimizer's model and its first step, unless they are known."""
    if known.first_step < 0 and (optimizer := known.reference()) is not None:
        from .model_numbers import of_optimizer

        known.model = of_optimizer(optimizer)
        known.first_step = progress.steps if step is None else step
        _first[:] = _first or [known]
    return known


def awaited() -> OptimizerState | None:
    """The newest optimizer, if it has yet to take a step."""
    return newest if newest and newest.last_step < 0 and newest.reference() is not None else None


def follows_another(known: OptimizerState) -> bool:
    """Whether the process had finished training another model before this optimizer began."""
    return any(k.model != known.model and k.last_step < known.first_step for k in _first)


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
