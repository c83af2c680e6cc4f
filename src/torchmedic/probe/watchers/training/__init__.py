"""Notices mistakes in training that raise nothing. Each file in checks/ finds one kind."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...core import events
from ...core.watcher import Watcher
from . import eval_calls
from .first_step import FirstStepWait
from .grad_scalers import GradScalers

if TYPE_CHECKING:
    from .inspector import Inspector


def install(watcher: Watcher) -> None:
    if watcher.session.settings.mode not in ("run", "check"):  # it would show in a few timed steps
        return
    eval_calls.install(watcher)
    watcher.subscribe(events.scaler_built, GradScalers.current().note_built)
    watcher.subscribe(events.optimizer_built, FirstStepWait(watcher).optimizer_built)
    _FirstBackward(watcher)


class _FirstBackward:
    """Loads the checks at the first backward pass, and shows the inspector that one pass.

    A call that is under way keeps the subscribers that it began with. So this hears of the end
    of that pass, and the inspector's own subscriptions begin with the next.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._inspector: Inspector | None = None
        self._subscriptions = [
            watcher.subscribe(events.backward_starting, self._starting),
            watcher.subscribe(events.backward_finished, self._finished),
            watcher.subscribe(events.backward_failed, self._failed),
        ]

    def _starting(self, call: events.BackwardCall) -> None:
        from .inspector import Inspector

        self._inspector = self._inspector or Inspector(self._watcher)
        for unsubscribe in self._subscriptions:
            unsubscribe()
        self._inspector.backward_starting(call)

    def _finished(self, *_: object) -> None:
        if self._inspector:
            self._inspector.backward_finished()

    def _failed(self) -> None:
        if self._inspector:
            self._inspector.backward_failed()
