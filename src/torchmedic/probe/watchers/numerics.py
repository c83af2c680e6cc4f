"""Notices the first loss or gradient that is not finite.

A bad value in a backward pass is only a suspicion: a GradScaler or the script may skip that step.
It becomes a fault when an optimizer is about to step with it.
"""

from __future__ import annotations

import functools
import math
import os
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import STOP, gauge, optimizers
from ..allowance import Allowance
from ..passes import MOST_PASSES, Pass, passes
from ..progress import progress
from ..watcher import Hook, Watcher, calling_after
from . import steps

HISTORY = 256
FULL_CHECK_STEPS = 32  # on a device, where the cost cannot be timed
LOWEST_SCALE = 2.0**-10  # from the default of 65536 that is 26 skipped steps in a row
STOPPED = 1  # the exit status
MOST_DISMISSED = 8
QUICK_STEP_SECONDS, CAREFUL_STEPS, COASTING_STEPS = 0.002, 1000, 127

Args = tuple[Any, ...]


class Sentry:
    def __init__(self) -> None:
        self.stops = bool(os.environ.get(STOP))
        self.losses: deque[tuple[int, float]] = deque(maxlen=HISTORY)
        self.rates: deque[tuple[int, Any]] = deque(maxlen=HISTORY)
        self.unscaled: tuple[int, torch.Tensor] | None = None
        self.guarded_check: Callable[[Any], None] = self.check
        self.yields_to: Callable[[], bool] = bool  # a replay's tracer, while that is at work
        self._batch: list[Pass] = []  # the passes since the last step
        self._suspects: list[tuple[Pass, float]] = []
        self._dismissed = self._coast = 0
        self._checked = (0.0, 0)  # the time and the step
        self._scaled = False
        self._gauge = gauge.Gauge()
        self._on_host = True
        self._warned = self._convicted = False
        self._all = Allowance(free_seconds=0.015, share=0.001)
        self._sentinels = Allowance(free_seconds=0.02, share=0.005)

    def backward_done(self, args: Args, gradients: object) -> None:
        if passes.coasting is not None and not gradients:
            loss = args[0][0]
            plain = type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim
            if plain and math.isfinite(value := loss.item()):
                self.losses.append((progress.steps, value))
                self._coast -= 1
                if not self._coast:
                    passes.stop_coasting()
                return
            passes.stop_coasting(mid_pass=True)
        if gradients or len(args[0]) != 1 or torch._C._current_graph_task_id() != -1:
            return  # `autograd.grad`, or a checkpoint's inner pass
        if torch._C._len_torch_dispatch_stack():
            return  # something is tracing, and would record the probe's operations
        loss = args[0][0]
        if self.unscaled:
            loss, self.unscaled = self.unscaled[1] if self.unscaled[0] == id(loss) else loss, None
        if not isinstance(loss, torch.Tensor):
            return
        self._on_host = type(loss) is torch.Tensor and loss.is_cpu
        if not self._on_host:
            loss = gauge.local(loss)
            self._on_host = type(loss) is torch.Tensor and (
                loss.is_cpu or (self.stops and loss.is_mps)
            )
            if not (self._on_host or gauge.can_watch(loss)):
                return
        steps.count_unhooked()
        made = passes.finish(progress.steps)
        if len(self._batch) < MOST_PASSES:
            self._batch.append(made)
        if self._convicted or loss.numel() != 1:
            return
        if self._on_host:
            self._loss_is(made, loss.item())
        else:
            self._gauge.collect()
            self._gauge.send(loss, functools.partial(self._loss_is, made))

    def _loss_is(self, made: Pass, value: float) -> None:
        if math.isfinite(value):
            self.losses.append((made.step, value))
        elif not self._convicted:
            self._suspects = [*self._suspects[-MOST_PASSES:], (made, value)]
            if self._on_host:
                self._look_at_weights(made, value)

    def _look_at_weights(self, made: Pass, value: float) -> None:
        """They may have been spoiled by the optimizer itself, or by a step that no hook saw."""
        if self._dismissed < MOST_DISMISSED or self._dismissed % FULL_CHECK_STEPS == 0:
            from ..capsule.weights import trained_tensors

            if not gauge.are_finite([tensor.detach() for tensor in trained_tensors()]):
                first, its_value = self._suspects[0]
                self._convict("weights", [first], its_value, None)
        self._dismissed += 1

    def stepping(self, optimizer: Any, args: Args, keywords: dict[str, Any]) -> Any:
        if passes.coasting is not None:
            return None
        if keywords or len(args) > 1:
            closure = args[1] if len(args) > 1 else keywords.get("closure")
            if callable(closure):  # the gradients do not exist yet
                if isinstance(optimizer, torch.optim.LBFGS):  # its line search tries bad points
                    return None
                followed = calling_after(closure, functools.partial(self.guarded_check, optimizer))
                if len(args) > 1:
                    return (args[0], followed, *args[2:]), keywords
                return args, {**keywords, "closure": followed}
            if keywords.get("grad_scaler") is not None:  # it skips by itself, as Apex's do
                self._suspects.clear()
                return None
        self.check(optimizer)
        return None

    def check(self, optimizer: Any) -> None:
        batch = self._batch
        if not batch:
            return
        self._batch = []
        if self._convicted:
            return
        known = optimizers.known(optimizer)
        usual, known.passes = known.passes, len(batch)
        self.rates.append((batch[0].step, optimizer.param_groups[0].get("lr")))
        if "found_inf" in optimizer.__dict__:  # a fused optimizer skips by itself
            self._suspects.clear()
        elif self._on_host:
            self._check_on_host(optimizer, known, batch, usual)
            self._coast_if_quick(len(batch))
        else:
            self._check_on_device(optimizer, known, batch, usual)

    def _coast_if_quick(self, passes_in_step: int) -> None:
        """In steps of a millisecond even the bookkeeping shows, so look at the loss alone."""
        now, step = perf_counter(), progress.steps
        (then, earlier), self._checked = self._checked, (now, step)
        quick = now - then < QUICK_STEP_SECONDS * (step - earlier)
        plain = passes_in_step == 1 and not (self.stops or self._scaled)
        if quick and plain and step > CAREFUL_STEPS and passes.start_coasting():
            self._coast = COASTING_STEPS

    def _check_on_host(self, optimizer: Any, known: Any, batch: list[Pass], usual: int) -> None:
        now = perf_counter()
        if self.stops or self._suspects or now >= self._all.due_at:
            gradients = optimizers.gradients(optimizer)
            finite = gauge.are_finite(gradients)
            known.sentinels = known.sentinels or optimizers.choose_sentinels(optimizer)
            self._all.spend(now)
            if gradients:
                self._gradients_are(optimizer, batch, usual, 0.0 if finite else math.nan)
            self._suspects.clear()
        elif now >= self._sentinels.due_at:
            finite = gauge.are_finite(optimizers.sentinel_gradients(optimizer, known.sentinels))
            self._sentinels.spend(now)
            if not finite:
                self._gradients_are(optimizer, batch, usual, math.nan)

    def _check_on_device(self, optimizer: Any, known: Any, batch: list[Pass], usual: int) -> None:
        if gauge.is_capturing():
            return
        if self.stops or not known.sentinels or batch[0].step % FULL_CHECK_STEPS == 0:
            gradients = optimizers.gradients(optimizer)
            known.sentinels = optimizers.choose_sentinels(optimizer)
        else:
            gradients = optimizers.sentinel_gradients(optimizer, known.sentinels)
        peak = gauge.largest(gradients)
        if peak is None or not gauge.can_watch(peak):
            return

        def judge(value: float) -> None:
            # The last step's reading stays unread, and must not keep the model on the device.
            self._gradients_are(known.reference(), batch, usual, value)

        if self.stops:
            value = peak.item()  # the one wait of this step; the losses have arrived after it
            self._gauge.collect()
            judge(value)
        else:
            self._gauge.send(peak, judge)

    def _gradients_are(self, optimizer: Any, batch: list[Pass], usual: int, peak: float) -> None:
        suspects = [pair for pair in self._suspects if any(pair[0] is made for made in batch)]
        if self._convicted or (math.isfinite(peak) and not suspects):
            return
        guilty, loss = ([suspects[0][0]], suspects[0][1]) if suspects else (batch, None)
        if not math.isfinite(peak):
            self._convict("gradients", guilty, loss, optimizer)
        # More passes than usual before a step: the script has thrown the bad one away.
        elif not self._warned and (guilty[0] is batch[-1] or len(batch) <= usual):
            self._warned = True
            self._report("loss", guilty, loss, optimizer)

    def scaled(self, args: Args, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result is not args[1]:
            self._scaled = True
            self.unscaled = id(result), args[1].detach()

    def scale_updated(self, args: Args, _: object) -> None:
        batch, self._batch = self._batch, []  # what is left belongs to a step that was skipped
        scale = getattr(args[0], "_scale", None)
        if scale is None or self._convicted:
            return
        judge = functools.partial(self._scale_is, batch or list(passes.recent)[-1:])
        if scale.is_cpu:
            judge(scale.item())
            self._suspects.clear()
        elif gauge.can_watch(scale):
            self._gauge.send(scale, judge)

    def _scale_is(self, batch: list[Pass], scale: float) -> None:
        if scale <= LOWEST_SCALE and batch and not self._convicted:
            loss = next((value for made, value in self._suspects if made is batch[-1]), None)
            self._convict("scale", batch, loss, None)

    def _convict(self, what: str, guilty: list[Pass], loss: float | None, optimizer: Any) -> None:
        if self.yields_to():
            return
        self._convicted = True
        try:
            self._report(what, guilty, loss, optimizer)
        finally:
            if self.stops:
                self._convicted = False  # should the job catch this, its next step is stopped too
                raise SystemExit(STOPPED)

    def _report(self, what: str, guilty: list[Pass], loss: float | None, optimizer: Any) -> None:
        from ..capsule.alert import raise_alert

        late = not (self._on_host or self.stops)
        raise_alert(what, guilty, loss, optimizer, self, late)

    def drain(self) -> None:
        """At exit the last steps' readings may still be on their way."""
        self._gauge.collect_last()


sentry = Sentry()


def install(watcher: Watcher) -> None:
    sentry.guarded_check = watcher.guard(sentry.check)
    watcher.wrap(torch.autograd, "_engine_run_backward", after=sentry.backward_done)
    watcher.keep(register_optimizer_step_pre_hook(watcher.guard(sentry.stepping)))
    wrap_scalers(watcher, "scale", after=sentry.scaled)
    wrap_scalers(watcher, "update", after=sentry.scale_updated)
    watcher.at_end(sentry.drain)


def wrap_scalers(watcher: Watcher, name: str, **hooks: Hook) -> None:
    """FSDP's ShardedGradScaler has methods of its own, which do not call GradScaler's."""
    base = torch.amp.GradScaler
    wrapped: set[type] = {base}

    def built(args: Args, _: None) -> None:
        owner = next(kind for kind in type(args[0]).__mro__ if name in vars(kind))
        if owner not in wrapped:
            wrapped.add(owner)
            watcher.wrap(owner, name, **hooks)

    watcher.wrap(base, name, **hooks)
    watcher.wrap(base, "__init__", after=built)
