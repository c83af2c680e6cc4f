"""Which steps are warm-up, which are recorded and which are timed.

Recording slows a step of small operators by half or more, so the steps are then timed without it.
"""

from __future__ import annotations

import contextlib
import math
import os
import statistics
from _thread import get_ident
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import dataloader

from ...core import device_values, optimizers
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.stack_sampler import SamplingPause
from ...core.watcher import Watcher
from ..trial import finish
from . import shares, trace
from .attribution import Attribution
from .clock import DATA, FORWARD, Clock
from .loaders import Loaders
from .recording import RAW_TRACE, Recording

WARM_UP_STEPS = 2  # the first compiles and makes the optimizer's state; DDP regroups in the second
EVENT_SECONDS, NEGLIGIBLE = 5e-6, 0.01  # where recording costs a step less, its own time will do
EPOCHS = 2  # that are timed, where the workers start again for each
ENOUGH_TIMED = 3
STAGE, RESULT = "stage", "profile"
OWN_PROFILER = (
    "the job runs a profiler of its own, so torchmedic stepped aside and made no trace and no "
    "memory timeline; the times include that profiler's cost. "
    "`torchmedic.memory_timeline(prof, path)` draws the timeline from it"
)


class Session:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._wanted = int(current_session().settings.plan["steps"])
        self._clock, self._loaders = Clock(watcher), Loaders()
        self._recording: Recording | None = None
        self._schedule = self._stages()
        self._steps = 0
        self._step: shares.Step = {}  # the one that has just ended
        self._recorded: list[shares.Step] = []
        self._timed: list[shares.Step] = []
        self._job_profiles = self._starting = self._complete = self._reported = False

    def install(self) -> None:
        watcher = self._watcher
        self._clock.install()
        self._loaders.install(watcher)
        watcher.wrap(torch.autograd, "backward", after=self._backward_ended)
        watcher.wrap(dataloader._BaseDataLoaderIter, "__next__", after=self._batch_loaded)
        for name in ("_prepare_profiler", "_enable_profiler"):
            watcher.wrap(torch.autograd.profiler, name, before=self._step_aside)
        self._counted = watcher.guard(self._optimizer_stepped)
        call_after(1, self._counted)
        watcher.at_end(self._report)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=watcher.guard(self._forked))

    def _stages(self) -> Iterator[None]:
        """It starts at the end of the first step, and each `yield` lets one more run."""
        yield from [None] * (WARM_UP_STEPS - 1)
        _announce(f"recording {_steps(self._wanted)}")
        self._loaders.count_anew()
        recording = self._recording = Recording(self._clock)
        guard, pause = recording.watcher.guard, SamplingPause.current()
        self._starting = pause.active = True
        guard(recording.start)(not self._job_profiles)
        self._starting = False
        self._clock.lap()
        for _ in range(self._wanted):
            yield
            pause.steps += pause.active
            if recording.on:
                self._recorded.append(self._step)
                guard(recording.step_ended)()
                self._clock.lap()
            pause.active = recording.on and not self._is_undisturbed(recording)
        self._stop_recording()
        pause.active = False
        settling, timed = _agreed(self._steps_to_time(recording))
        for kind in recording.models:
            self._clock.follow(kind, "__call__", FORWARD)
        if timed:
            whole = ", which are whole epochs" * (timed != self._wanted)
            _announce(f"timing {_steps(timed)} without the profiler{whole}")
        yield from [None] * settling
        _synchronize()
        self._clock.lap()
        for _ in range(timed):
            yield
            self._timed.append(self._step)
        if timed:  # the work that was queued is part of them
            _synchronize()
            self._timed[-1]["other"] += sum(self._clock.lap().values())
        self._complete = True
        self._report()
        finish()

    def _steps_to_time(self, recording: Recording) -> tuple[int, int]:
        """How many to let pass after the pause, and how many to time."""
        working = min((sum(step.values()) - step[DATA] for step in self._recorded), default=0)
        loading = statistics.median([step[DATA] for step in self._recorded] or [0])
        if epoch := self._loaders.short_epoch(self._wanted, working + loading):
            return 1, epoch * max(EPOCHS, math.ceil(self._wanted / epoch))
        ahead = self._loaders.steps_to_drain(self._wanted)
        # On a device the recorded steps begin with an empty queue, and end with a full one.
        is_whole = len(self._recorded) == self._wanted and not _on_devices()
        if is_whole and self._is_undisturbed(recording) and not ahead:
            return 0, 0
        return 1 + ahead, self._wanted

    def _is_undisturbed(self, recording: Recording) -> bool:
        seconds = sum(sum(step.values()) for step in self._recorded)
        return recording.tracer.events * EVENT_SECONDS < NEGLIGIBLE * seconds

    def _optimizer_stepped(self) -> None:
        call_after(1, self._counted)
        self._step_ended()

    def _step_ended(self) -> None:
        self._steps += 1
        self._step = self._clock.lap()
        if not self._reported:
            next(self._schedule, None)

    def _backward_ended(self, *_: object) -> None:
        if get_ident() != self._clock.thread:
            return
        if self._recording and self._recording.on:
            self._recording.watcher.guard(self._recording.gradients_made)()
        if (
            not current_session().progress.steps and not optimizers.living()
        ):  # the loop updates its weights by hand
            self._step_ended()

    def _batch_loaded(self, _: object, batch: object) -> None:
        if self._recording and self._recording.on:
            self._recording.watcher.guard(self._recording.batch_loaded)(batch)

    def _step_aside(self, *_: object) -> None:
        if not (self._starting or self._job_profiles):
            self._job_profiles = True
            if not (self._recording and self._recording.results):
                current_session().writer.gap(OWN_PROFILER)
            if self._recording:
                self._recording.drop_profiler()

    def _forked(self) -> None:
        if self._recording:
            self._reported = True
            self._recording.leave_in_child()

    def _stop_recording(self) -> None:
        if self._recording and self._recording.on:
            try:
                self._recording.stop()
            except Exception as error:
                self._recording.watcher.fail(error)

    def _report(self) -> None:
        if self._reported or not self._steps:
            return
        self._reported = True
        current_session().finish()  # what follows is no part of the job
        self._stop_recording()
        _announce("writing the results")
        is_timed = len(self._timed) >= min(self._wanted, ENOUGH_TIMED)
        steps = self._timed if is_timed else self._recorded
        result: dict[str, Any] = {
            "rank": current_session().progress.rank(),
            "wanted": self._wanted,
            "taken": self._steps,
            "recorded": len(self._recorded),
            "slowed": not (is_timed or self._complete),
        }
        recording = self._recording if self._recording and self._recording.watcher.enabled else None
        found = recording.watcher.guard(_memory_and_trace)(recording, result) if recording else None
        if steps:
            moved, backward = (found.moved, found.backward) if found else ({}, {})
            result["timing"] = shares.timing(steps, recording, moved, backward)
        current_session().writer.remove(RAW_TRACE)
        current_session().writer.save(RESULT, result)


def _memory_and_trace(recording: Recording, result: dict[str, Any]) -> Attribution | None:
    if recording.results is None:
        return None
    found = Attribution(recording)
    bounds = [bound + recording.offset for bound in recording.bounds]
    result["memory"] = [
        ledger.as_record(bounds[0], found.end, bounds[:-1] or bounds) for ledger in found.ledgers
    ]
    trace.save(recording, found.tree, WARM_UP_STEPS)
    return found


def _agreed(steps: tuple[int, int]) -> tuple[int, int]:
    """The first rank's choice, for a rank that stopped alone would hang the others."""
    if current_session().progress.world() > 1:
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):
            store = torch.distributed.distributed_c10d._get_default_store()
            chosen = store.compare_set("torchmedic/profile", "", f"{steps[0]} {steps[1]}")
            settling, timed = map(int, chosen.split())
            return settling, timed
    return steps


def _on_devices() -> list[torch.Tensor]:
    held = (p for optimizer in optimizers.living() for p in optimizers.parameters(optimizer))
    return [weight for weight in held if not weight.is_cpu]


def _synchronize() -> None:
    with contextlib.suppress(RuntimeError):  # the job's next call will raise that itself
        if weights := _on_devices():
            device_values.wait_for(weights)
        elif torch.cuda.is_initialized() and not device_values.is_capturing():
            torch.cuda.synchronize()


def _announce(stage: str) -> None:
    current_session().writer.save(STAGE, stage)


def _steps(number: int) -> str:
    return f"{number:,} step{'s' * (number != 1)}"
