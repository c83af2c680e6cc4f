"""Times some steps of the job, with one fix applied from outside or with none."""

from __future__ import annotations

import ctypes
import hashlib
from time import perf_counter
from typing import Any

import torch

from ...core import device_values, events, optimizers
from ...core.watcher import Watcher
from ...schema.timed_run import TIMED_RUN_FILE, TimedRun
from ..trial_end import finish
from . import patches


def install(watcher: Watcher) -> None:
    patches.apply(watcher, watcher.session.settings.plan["patch"])
    StepTimer(watcher)  # it subscribes last, and so sees a loader before a patch has changed it


class StepTimer:
    """It ends the job at step `most`, or from step `least` on with the first step of an epoch."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._progress = watcher, watcher.session.progress
        self._plan = watcher.session.settings.plan
        self._began: float | None = None
        self._ended = 0.0
        self._worker_starts: set[int] = set()  # the steps after which they happened
        self._weights: dict[int, torch.Tensor] = {}  # held, since the job may end early
        watcher.subscribe(events.iteration_starting, self._iteration_starting)
        watcher.after(1, self._stepped)
        watcher.at_end(self._save)

    def _iteration_starting(self, loader: Any) -> None:
        if loader.num_workers and self._began is not None:
            self._worker_starts.add(self._progress.steps)

    def _stepped(self) -> None:
        step, plan = self._progress.steps, self._plan
        is_new_epoch = step - 1 in self._worker_starts
        is_last = step >= plan["most"] or (step >= plan["least"] and is_new_epoch)
        if step == plan["warm_up"] or is_last:
            for optimizer in optimizers.living():
                self._weights.update({id(p): p for p in optimizers.parameters(optimizer)})
            device_values.wait_for(self._weights.values())
        self._ended = perf_counter()
        if step == plan["warm_up"]:
            self._began = self._ended
        if is_last:
            finish()
        self._watcher.after(1, self._stepped)

    def _save(self) -> None:
        if self._began is not None:
            last_step = self._progress.steps
            run = TimedRun(
                steps=last_step - self._plan["warm_up"],
                seconds=self._ended - self._began,
                last_step=last_step,
                restarts=sum(step < last_step for step in self._worker_starts),
                weights=_digest(list(self._weights.values())),
            )
            self._watcher.session.writer.save(TIMED_RUN_FILE, run)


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
