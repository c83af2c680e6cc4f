"""Tells whether a device still has work when a batch arrives. Then the wait for it cost nothing."""

from __future__ import annotations

from time import perf_counter
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ...core import device_values, events, optimizers
from ...core.scheduler import Backoff
from ...core.watcher import Watcher
from ...introspect.stack_activity import AWAITING_WORKERS, LOADING
from .totals import Totals

CHECK_STEPS = Backoff(4)
MIN_LOADING_SHARE = 0.15  # of the samples; half of what is ever reported
TIMED_STEPS = 16  # in a row: with several workers, only one batch of each round is waited for
MIN_HIDDEN_SHARE, MIN_HIDDEN_SECONDS = 0.9, 0.05


class LoadingOverlap:
    def __init__(self, watcher: Watcher, totals: Totals) -> None:
        self._watcher, self._totals = watcher, totals
        self._device: torch.device | None = None
        self._requested_at = self._waited = self._hidden = 0.0
        self._check_later()

    @property
    def hides_loading(self) -> bool:
        return self._hidden >= max(MIN_HIDDEN_SHARE * self._waited, MIN_HIDDEN_SECONDS)

    def _check_later(self) -> None:
        steps = CHECK_STEPS.gap(self._watcher.session.progress.steps)
        self._watcher.after(int(steps), self._check)

    def _check(self) -> None:
        watcher, totals = self._watcher, self._totals
        loading = totals.total(LOADING) + totals.total(AWAITING_WORKERS)
        self._device = _device() if loading > MIN_LOADING_SHARE * totals.of("seconds") else None
        if self._device is None:
            return self._check_later()
        watcher.after(TIMED_STEPS, watcher.subscribe(events.batch_requested, self._requested))
        watcher.after(TIMED_STEPS, watcher.subscribe(events.batch_returned, self._returned))
        return watcher.after(TIMED_STEPS, self._check_later)

    def _requested(self, _iterator: object) -> None:
        self._requested_at = perf_counter()

    def _returned(self, _iterator: object, _batch: object) -> None:
        seconds = perf_counter() - self._requested_at
        # A forked worker inherits this hook, and its dataset may have a loader of its own.
        if self._device and not (get_worker_info() or device_values.is_capturing()):
            backend: Any = getattr(torch, self._device.type)
            self._waited += seconds
            self._hidden += 0.0 if backend.current_stream(self._device).query() else seconds


def _device() -> torch.device | None:
    """The one that trains, if it can be asked without a wait whether it has work."""
    held = (p for optimizer in optimizers.living() for p in optimizers.parameters(optimizer))
    with torch._C.DisableTorchFunction():
        device = next((weight.device for weight in held if not weight.is_cpu), None)
    return device if device and hasattr(getattr(torch, device.type, 0), "current_stream") else None
