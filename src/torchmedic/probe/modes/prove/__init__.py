"""Times some steps of the job, with one fix applied from outside or with none."""

from __future__ import annotations

import ctypes
import hashlib
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import dataloader

from ...core import device_values, optimizers
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.watcher import Watcher
from ..trial import finish
from . import patches


def install(watcher: Watcher) -> None:
    lap = Lap(watcher)
    patches.apply(watcher, current_session().settings.plan["patch"])
    # Wrapped last, so it sees a loader before a patch has changed it.
    watcher.wrap(dataloader.DataLoader, "__iter__", before=lap.epoch_begins)
    watcher.at_end(lap.save)


class Lap:
    """It ends at step `most`, or from step `least` on with the first step of an epoch."""

    def __init__(self, watcher: Watcher) -> None:
        self._hook = watcher.guard(self._stepped)
        self._began: float | None = None
        self._ended = 0.0
        self._restarts: set[int] = set()
        self._weights: dict[int, torch.Tensor] = {}  # held, since the job may end before the lap
        call_after(1, self._hook)

    def epoch_begins(self, args: tuple[Any, ...], _: object) -> None:
        if args[0].num_workers and self._began is not None:
            self._restarts.add(current_session().progress.steps)

    def _stepped(self) -> None:
        step, course = current_session().progress.steps, current_session().settings.plan
        new_epoch = step - 1 in self._restarts
        last = step >= course["most"] or (step >= course["least"] and new_epoch)
        if step == course["warm_up"] or last:
            for optimizer in optimizers.living():
                self._weights.update({id(p): p for p in optimizers.parameters(optimizer)})
            device_values.wait_for(self._weights.values())
        self._ended = perf_counter()
        if step == course["warm_up"]:
            self._began = self._ended
        if last:
            finish()
        call_after(1, self._hook)

    def save(self) -> None:
        if self._began is not None:
            lap = {
                "steps": current_session().progress.steps
                - current_session().settings.plan["warm_up"],
                "seconds": self._ended - self._began,
                "last_step": current_session().progress.steps,
                "restarts": sum(step < current_session().progress.steps for step in self._restarts),
                "weights": _digest(list(self._weights.values())),
            }
            current_session().writer.save("lap", lap)


def _digest(weights: list[torch.Tensor]) -> str | None:
    digest = hashlib.sha256()
    try:
        for weight in weights:
            values = device_values.local(weight.detach()).cpu().contiguous()
            if type(values) is not torch.Tensor:
                return None
            if size := values.numel() * values.element_size():
                digest.update(memoryview((ctypes.c_char * size).from_address(values.data_ptr())))
    except (RuntimeError, TypeError):  # meta, sparse or quantized
        return None
    return digest.hexdigest()[:32] if weights else None
