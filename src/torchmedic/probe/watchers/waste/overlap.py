"""Tells whether a device still has work when a batch arrives. Then the wait for it cost nothing."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info

from ...core import device_values, optimizers
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.watcher import Watcher
from . import stack
from .reads import FIRST_CHECK
from .tally import Tally

MIN_SHARE = 0.15  # of the samples in a loader; half of what is ever reported
ASKED_STEPS = 16  # in a row: with several workers, only one batch of each round is waited for
HIDDEN_SHARE, MIN_SECONDS = 0.9, 0.05


class Overlap:
    def __init__(self, watcher: Watcher, tally: Tally) -> None:
        self._watcher, self._tally = watcher, tally
        self._unwrap: Callable[[], object] = bool
        self._device: torch.device | None = None
        self._began = self._waited = self._hidden = 0.0
        call_after(FIRST_CHECK, watcher.guard(self._check))

    @property
    def hides_loading(self) -> bool:
        return self._hidden >= max(HIDDEN_SHARE * self._waited, MIN_SECONDS)

    def _check(self) -> None:
        loading = self._tally.total(stack.LOADING) + self._tally.total(stack.AWAITING)
        self._device = _device() if loading > MIN_SHARE * self._tally.of("seconds") else None
        if self._device is None:
            return self._rest()
        iterator = dataloader._BaseDataLoaderIter
        hooks = {"before": self._asked, "after": self._arrived}
        self._unwrap = self._watcher.wrap(iterator, "__next__", **hooks)
        return call_after(ASKED_STEPS, self._watcher.guard(self._rest))

    def _rest(self) -> None:
        self._unwrap()
        call_after(current_session().progress.steps, self._watcher.guard(self._check))

    def _asked(self, *_: object) -> None:
        self._began = perf_counter()

    def _arrived(self, *_: object) -> None:
        seconds = perf_counter() - self._began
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
