"""Brings a few numbers from any device to the host, without waiting for it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core import device_values
from .saved_tensors import has_no_hook
from .tensors import is_readable


def readable(tensor: Any) -> torch.Tensor | None:
    """This rank's values, if there are any and they can be read without a wait."""
    found = getattr(tensor, "_local_tensor", tensor) if isinstance(tensor, torch.Tensor) else None
    if found is None or not is_readable(found) or not found.numel() or found.is_complex():
        return None
    if found.is_floating_point() and not device_values.has_values(found.detach()):
        return None
    return found.detach() if found.is_cpu or device_values.can_read_async(found) else None


def rounded(value: float) -> float:
    return float(f"{value:.5g}")


class Readings:
    def __init__(self) -> None:
        self._reader = device_values.AsyncScalarReader()
        self.collect, self.collect_last = self._reader.collect, self._reader.collect_last

    def read(self, values: Sequence[torch.Tensor], then: Callable[[list[float]], object]) -> None:
        """Call `then` with these scalars, now or in a later `collect`, if they are all finite."""
        arrived: list[float] = []

        def add(value: float) -> None:
            arrived.append(value)
            if len(arrived) == len(values) and all(map(math.isfinite, arrived)):
                then(arrived)

        on_host = all(value.is_cpu for value in values)
        for value in values:
            add(value.item()) if on_host else self._reader.send(value, add)


def saved(node: Any, name: str) -> torch.Tensor | None:
    """What an autograd node keeps for the backward pass.

    It is None where unpacking it would run the job's hooks, as under checkpointing.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        if has_no_hook(getattr(node, f"_raw_saved_{name}")):
            return readable(getattr(node, f"_saved_{name}"))
    return None
