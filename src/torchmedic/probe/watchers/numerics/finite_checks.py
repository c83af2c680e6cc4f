"""Tests tensors for NaN and infinity: at once on the CPU, and without a wait on a device."""

from __future__ import annotations

import math

import torch

from ...core import device_values
from ...core.device_values import AsyncScalarReader, Callback
from ...core.settings import ProbeSettings


class FiniteChecks(AsyncScalarReader):
    def __init__(self, settings: ProbeSettings) -> None:
        super().__init__()
        self._settings = settings

    def can_read(self, tensor: torch.Tensor) -> bool:
        """MPS has no queued copy, so it is read only under `--stop`, which may wait."""
        plain = type(tensor) is torch.Tensor
        return plain and (tensor.is_cpu or (self._settings.stop and tensor.is_mps))

    def if_not_finite(self, tensors: list[torch.Tensor], then: Callback) -> None:
        self._measure(tensors, lambda value: None if math.isfinite(value) else then(value))

    def if_finite(self, tensors: list[torch.Tensor], then: Callback) -> None:
        self._measure(tensors, lambda value: then(value) if math.isfinite(value) else None)

    def _measure(self, tensors: list[torch.Tensor], then: Callback) -> None:
        """Call `then` with a number that is finite if they all are. A device's comes later."""
        tensors = list(filter(device_values.has_values, map(device_values.local, tensors)))
        if tensors and all(map(self.can_read, tensors)):
            bad = (each for each in tensors if not device_values.are_finite([each]))
            return then(next((abs(each.sum().item()) for each in bad), 0.0))
        peak = device_values.max_norm(list(filter(device_values.can_read_async, tensors)))
        return None if peak is None else self.send(peak, then)
