"""Notices mistakes in training that raise nothing. Each file in checks/ finds one kind."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ...core import events
from ...core.watcher import Watcher
from . import eval_calls
from .first_step import FirstStepWait
from .grad_scalers import GradScalers

if TYPE_CHECKING:
    from .inspector import Inspector

NO_SHAPES = "this torch gives no shapes in the autograd graph, so some silent bugs were not checked"


def install(watcher: Watcher) -> None:
    if watcher.session.settings.mode not in ("run", "check"):  # it would show in a few timed steps
        return
    eval_calls.install(watcher)
    watcher.subscribe(events.scaler_built, GradScalers.current().note_built)
    watcher.subscribe(events.optimizer_built, FirstStepWait(watcher).optimizer_built)
    _inspect_from_first_backward(watcher)


def _inspect_from_first_backward(watcher: Watcher) -> None:
    """Load the checks at the first backward pass, and show the inspector that one pass.

    A call that is under way keeps the subscribers that it began with. So these hear of the end
    of that pass, and the inspector's own subscriptions begin with the next.
    """

    @functools.cache
    def inspector() -> Inspector:
        from .inspector import Inspector

        return Inspector(watcher)

    def starting(call: events.BackwardCall) -> None:
        inspector().backward_starting(call)
        if not hasattr(vars(torch._C._functions)["AccumulateGrad"], "_input_metadata"):
            watcher.session.writer.gap(NO_SHAPES)
        for unsubscribe in subscriptions:
            unsubscribe()

    subscriptions = [
        watcher.subscribe(events.backward_starting, starting),
        watcher.subscribe(events.backward_finished, lambda *_: inspector().backward_finished()),
        watcher.subscribe(events.backward_failed, lambda: inspector().backward_failed()),
    ]
