"""Notices each model's first loss or gradient that is not finite.

A bad value in a backward pass is only a suspicion: a GradScaler or the script may skip that step.
It becomes a fault when an optimizer is about to step with it, or when no other steps are left.
"""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch._C._autograd import _get_sequence_nr as next_node
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import STOP
from ...core import device_values, events, optimizers
from ...core.backward_passes import MAX_PASSES, BackwardPass, BackwardPasses, Epoch
from ...core.loss_history import LossHistory
from ...core.optimizers import OptimizerState
from ...core.scheduler import TimeBudget
from ...core.session import Hook, current_session
from ...core.steps import StepCounter
from ...core.watcher import Watcher
from ...core.wrapper_importlib_bootstrap import calling_after

if TYPE_CHECKING:
    from ...core.own_code import Site
    from .alert import Alert
    from .discarded import Discarded
    from .incidents import Incidents
    from .skips import Skips

FULL_CHECK_STEPS = 32  # on a device, where the cost cannot be timed
STOPPED = 1  # the exit status
QUICK_STEP_SECONDS, CAREFUL_STEPS, COASTING_STEPS = 0.002, 1000, 127
MIN_STEPS_ALONE = 8  # before coasting, which takes every step for the same optimizer's
MIN_PASSES_WITHOUT_STEP = 4  # then, and at each doubling, the gradients are checked
MAX_OPTIMIZERS = 4  # that `--stop` checks after one pass: on a device, each is a wait
CLOSE_PASSES = 64  # after a skipped gradient, each of so many passes is checked
# So many autograd nodes after the last pass are worth a search of the heap when training ends.
MIN_DISCARDED_NODES, MIN_DISCARDED_SHARE = 32, 0.1
DEEPSPEED = "deepspeed.runtime.engine"

Args = tuple[Any, ...]
Then = Callable[[float], None]
_graph_task = torch._C._current_graph_task_id


class Sentry:
    def __init__(self) -> None:
        self.stops = bool(os.environ.get(STOP))
        self.gives_grace = True  # to a job that seems to handle a NaN by itself
        self.losses = LossHistory.current().losses
        self.passes = 0  # and batches that were skipped before their backward pass
        self.current: OptimizerState | None = None  # the optimizer that took the latest passes
        self.watcher: Watcher | None = None
        self.unscaled: tuple[int | None, torch.Tensor] | None = None
        self.guarded_check: Callable[[Any], None] = self.check
        self.yields_to: Callable[[], bool] = bool  # a replay, where that judges the step itself
        self._batch: list[BackwardPass] = []  # the passes since the last step
        self._stepped: list[BackwardPass] = []  # those of the last step
        self._suspects: list[tuple[BackwardPass, float]] = []
        self._incidents: Incidents | None = None
        self._skips: Skips | None = None
        self._discarded: Discarded | None = None
        self._coast = self._turn = self._closely_until = 0
        self._max_waiting = MIN_PASSES_WITHOUT_STEP
        self._node = 0  # the first autograd node after the last pass
        self._unused = (-1, 0, False)  # at the last unused batch: the pass, the node, a discard
        self._checked = (0.0, 0)  # the time and the step
        self._scaled, self._scale = False, math.inf
        self._gauge = device_values.AsyncScalarReader()
        self._on_host = True
        self._all = TimeBudget(free_seconds=0.015, share=0.001)
        self._sentinels = TimeBudget(free_seconds=0.02, share=0.005)

    @property
    def incidents(self) -> Incidents:
        if self._incidents is None:
            from .incidents import Incidents

            self._incidents = Incidents(self)
        return self._incidents

    @property
    def discarded(self) -> Discarded:
        if self._discarded is None:
            from .discarded import Discarded

            self._discarded = Discarded(self)
        return self._discarded

    def backward_done(self, args: Args, gradients: object) -> None:
        self._node = next_node()
        if BackwardPasses.current().fast_path is not None and not gradients:
            loss = args[0][0]
            plain = type(loss) is torch.Tensor and loss.is_cpu and not loss.ndim
            if plain and math.isfinite(value := loss.item()):
                self.losses.append((current_session().progress.steps, value))
                self.passes += 1
                self._coast -= 1
                if not self._coast:
                    BackwardPasses.current().leave_fast_path()
                return
            BackwardPasses.current().leave_fast_path(mid_pass=True)
        if gradients or len(args[0]) != 1 or _graph_task() != -1:
            return  # `autograd.grad`, or a checkpoint's inner pass
        if torch._C._len_torch_dispatch_stack():
            return  # something is tracing, and would record the probe's operations
        loss = args[0][0]
        if self.unscaled:
            (scaled, unscaled), self.unscaled = self.unscaled, None
            loss = unscaled if scaled in (None, id(loss)) else loss
        if not isinstance(loss, torch.Tensor):
            return
        self._on_host = type(loss) is torch.Tensor and loss.is_cpu
        if not self._on_host:
            loss = device_values.local(loss)
            self._on_host = self._can_read(loss)
            if not (self._on_host or device_values.can_watch(loss)):
                if loss.device.type not in ("cpu", "cuda", "meta"):
                    _note_unwatched(loss.device.type)
                return
        StepCounter.current().count_compiled_step()
        made, batch = BackwardPasses.current().finish(current_session().progress.steps), self._batch
        self.passes += 1
        if len(batch) < MAX_PASSES:
            batch.append(made)
        if loss.numel() != 1 or (self.passes == 1 and self._follow_deepspeed()):
            return
        if self._on_host:
            self._loss_is(made, self.passes, loss.item())
        else:
            self._gauge.collect()
            self._gauge.send(loss, functools.partial(self._loss_is, made, self.passes))
        if len(batch) >= self._max_waiting or self.passes < self._closely_until:
            self._check_without_step(made)

    def _can_read(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is torch.Tensor and (tensor.is_cpu or (self.stops and tensor.is_mps))

    def _loss_is(self, made: BackwardPass, number: int, value: float) -> None:
        if math.isfinite(value):
            self.losses.append((made.step, value))
            if self._incidents and self._incidents.open:
                self._incidents.loss_is_finite()
        else:
            self._suspects = [*self._suspects[-MAX_PASSES:], (made, value)]
            self.incidents.loss_is_not_finite(*self._suspects[0])
            self._skip(number, number, made, value)

    def _check_without_step(self, made: BackwardPass) -> None:
        """The job may be accumulating, or skipping each step for its gradients."""
        if len(self._batch) >= self._max_waiting:
            self._max_waiting *= 2
        known, number = self._training(), self.passes
        if self._scaled or known is None or (optimizer := known.reference()) is None:
            return

        def skipped(_peak: float) -> None:
            self._closely_until = number + CLOSE_PASSES
            self._skip(number, number, made, None)

        self.if_not_finite(optimizers.gradients(optimizer), skipped)

    def _training(self) -> OptimizerState | None:
        """The optimizer that the next step is expected of."""
        return optimizers.awaiting_first_step() or self.current

    def _skip(
        self,
        first: int,
        last: int,
        made: BackwardPass,
        loss: float | None,
        site: Site | None = None,
        **notes: Any,
    ) -> None:
        if self._incidents and self._incidents.open:
            return  # its cause is known
        if self._skips is None:
            from .skips import Skips

            known = (notes.get("estimated") and self.current) or self._training()
            self._skips = Skips(self, known and optimizers.started(known), first)
        self._skips.add(first, last, made, loss, site, **notes)

    def batch_unused(self, lane: Epoch) -> None:
        """Evaluation and reading ahead make no graph between two batches. A skipped batch does."""
        (number, node, again), now = self._unused, next_node()
        again = again and number == self.passes
        discards = number == self.passes and now > node
        if discards:
            self.discarded.batch_discarded(lane, node, is_first=not again)
        self._unused = self.passes, now, again or discards

    def skipped_before_backward(
        self,
        count: int,
        made: BackwardPass,
        loss: float,
        site: Site | None,
        estimated: bool = False,
    ) -> None:
        self.passes += count
        self._node = next_node()
        self.incidents.loss_is_not_finite(made, loss)
        notes = {"before_backward": True, "estimated": estimated}
        self._skip(self.passes - count + 1, self.passes, made, loss, site, **notes)

    def look_back(self) -> None:
        """Called when an optimizer is freed and at the end, while the last loss may still exist."""
        first, now = self._node, next_node()
        skipping = self._skips and self._skips.is_skipping
        known = self.current or optimizers.newest()
        if now <= first or known is None or skipping:
            return
        from .handling import leaves_at_nan

        may_leave = leaves_at_nan(known)
        if may_leave or now - first > max(MIN_DISCARDED_SHARE * now, MIN_DISCARDED_NODES):
            self._node = now
            self.discarded.look_back(first, may_leave)

    def stepping(self, optimizer: Any, args: Args, keywords: dict[str, Any]) -> Any:
        if BackwardPasses.current().fast_path is not None:
            return None
        if keywords or len(args) > 1:
            closure = args[1] if len(args) > 1 else keywords.get("closure")
            if callable(closure):  # the gradients do not exist yet
                if isinstance(optimizer, torch.optim.LBFGS):  # its line search tries bad points
                    self._take_passes(optimizer)
                    self._forget_skips()
                    return None
                followed = calling_after(closure, functools.partial(self.guarded_check, optimizer))
                if len(args) > 1:
                    return (args[0], followed, *args[2:]), keywords
                return args, {**keywords, "closure": followed}
            if keywords.get("grad_scaler") is not None:  # it skips by itself, as Apex's do
                self._take_passes(optimizer)
                return None
        self.check(optimizer)
        return None

    def _take_passes(self, optimizer: Any) -> tuple[OptimizerState, list[BackwardPass]]:
        known, batch = optimizers.state_of(optimizer), self._batch
        if batch:
            self._batch, self._stepped = [], batch
            if known is not self.current:
                self._take_turn(known, batch)
            LossHistory.current().rates.append((batch[0].step, optimizer.param_groups[0].get("lr")))
        return known, batch

    def _take_turn(self, known: OptimizerState, batch: list[BackwardPass]) -> None:
        step = self._turn = batch[0].step
        if self.current:
            self.current.last_step = step - 1
        if known.last_step < 0:
            optimizers.started(known, step).passes_before = self.passes - len(batch)
            skipping = self._skips and self._skips.known
            if self._skips and skipping and skipping.modules_before < known.modules_before:
                known.passes_before = self.passes - 1
                self._skips.finish(dropped=True)
                self._skips = None
        self.current, known.last_step = known, step
        LossHistory.current().turns.append((step, known.model))

    def check(self, optimizer: Any) -> None:
        if _graph_task() != -1:
            return  # it steps inside backward, perhaps on autograd's thread: the loss will tell
        if not (self._batch or self._add_unseen_pass(optimizer)):
            return
        known, batch = self._take_passes(optimizer)
        batch = batch or self._stepped
        if self._incidents and self._incidents.stepping(known):
            self._suspects.clear()
            return
        usual = known.passes
        if not self._suspects:
            known.passes = len(batch)
        if "found_inf" in optimizer.__dict__:  # a fused optimizer skips by itself
            return
        if self._on_host:
            self._check_on_host(optimizer, known, batch, usual)
            self._coast_if_quick(len(batch))
        elif known.offloaded:
            self._check_on_host(optimizer, known, batch, usual)
        else:
            self._check_on_device(optimizer, known, batch, usual)

    def _add_unseen_pass(self, optimizer: Any) -> bool:
        """For a step that follows no `backward`. Returns whether its gradients are to be checked.

        Megatron calls the autograd engine itself, and other jobs fill in `grad` by hand.
        """
        known, stepped = optimizers.state_of(optimizer), self._stepped
        if known is not self.current and stepped and known.shared_step != stepped[0].step:
            # A second optimizer for the same passes. By default the next loss speaks for it.
            known.shared_step, known.last_step = stepped[0].step, current_session().progress.steps
            few = current_session().progress.steps - stepped[0].step < MAX_OPTIMIZERS
            return (
                self.stops
                and few
                and optimizers.started(known).model != LossHistory.current().turns[-1][1]
            )
        if known.inner or (stepped and stepped[0].step == current_session().progress.steps):
            return False  # a part of the step that was just checked
        if known.last_step >= 0 and not known.lacks_backward and known is self.current:
            return False  # as in Lightning, which steps also after a batch that was skipped
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if all(parameter.grad is None for parameter in held) or device_values.is_capturing():
            return False
        if torch._C._len_torch_dispatch_stack():
            return False
        known.lacks_backward = True
        several = any(len(lane.waiting) > 1 for lane in BackwardPasses.current().fresh)
        made = BackwardPasses.current().finish(current_session().progress.steps)
        self._batch.append(made._replace(batches=[]) if several else made)
        self.passes += 1
        self._node, self._on_host = next_node(), False
        self._gauge.collect()
        return True

    def _coast_if_quick(self, passes_in_step: int) -> None:
        """In steps of a millisecond even the bookkeeping shows, so look at the loss alone."""
        now, step = perf_counter(), current_session().progress.steps
        (then, earlier), self._checked = self._checked, (now, step)
        quick = now - then < QUICK_STEP_SECONDS * (step - earlier)
        if not (quick and passes_in_step == 1 and step > CAREFUL_STEPS):
            return
        busy = self.stops or self._scaled or (self._incidents and self._incidents.open)
        settled = step > self._turn + MIN_STEPS_ALONE and self.passes >= self._closely_until
        if settled and not busy and BackwardPasses.current().enter_fast_path():
            self._coast = COASTING_STEPS

    def _check_on_host(
        self, optimizer: Any, known: OptimizerState, batch: list[BackwardPass], usual: int
    ) -> None:
        now = perf_counter()
        if self.stops or self._suspects or now >= self._all.due_at:
            gradients = optimizers.gradients(optimizer)
            finite = device_values.are_finite(gradients)
            known.sentinels = known.sentinels or optimizers.choose_sentinels(optimizer)
            self._all.spend(now)
        elif now >= self._sentinels.due_at:
            gradients = optimizers.sentinel_gradients(optimizer, known.sentinels)
            finite = device_values.are_finite(gradients)
            self._sentinels.spend(now)
        else:
            return
        if not finite:
            self._gauge.collect_last()  # with offloaded gradients, the loss is on its way
        if gradients and (self._suspects or not finite):
            self._gradients_are(known, batch, usual, False, 0.0 if finite else math.nan)
        self._suspects.clear()

    def _check_on_device(
        self, optimizer: Any, known: OptimizerState, batch: list[BackwardPass], usual: int
    ) -> None:
        if device_values.is_capturing():
            return None
        if self.stops or not known.sentinels or batch[0].step % FULL_CHECK_STEPS == 0:
            gradients = optimizers.gradients(optimizer)
            known.sentinels = optimizers.choose_sentinels(optimizer)
            if gradients and all(self._can_read(device_values.local(each)) for each in gradients):
                known.offloaded = True
                return self._check_on_host(optimizer, known, batch, usual)
        else:
            gradients = optimizers.sentinel_gradients(optimizer, known.sentinels)
        # Copying a large gradient's norm from the CPU would take that norm there in each step.
        watched = [each for each in gradients if device_values.can_watch(device_values.local(each))]
        peak = device_values.largest(watched)
        if peak is None:
            return None
        if not self.stops:
            judge = functools.partial(self._gradients_are, known, batch, usual, True)
            return self._gauge.send(peak, judge)
        value = peak.item()  # the one wait of this step; the losses have arrived after it
        self._gauge.collect()
        if not device_values.are_finite(
            [each for each in gradients if device_values.local(each).is_cpu]
        ):
            value = math.nan
        return self._gradients_are(known, batch, usual, False, value)

    def _gradients_are(
        self, known: OptimizerState, batch: list[BackwardPass], usual: int, late: bool, peak: float
    ) -> None:
        suspects = [pair for pair in self._suspects if any(pair[0] is made for made in batch)]
        if self._suspects:
            self._suspects = [pair for pair in self._suspects if pair[0].step > batch[-1].step]
        guilty, loss = ([suspects[0][0]], suspects[0][1]) if suspects else (batch, None)
        if not math.isfinite(peak):
            self.incidents.report("gradients", guilty, loss, known, late)
        # More passes than usual before a step: the script has thrown the bad one away.
        elif suspects and (suspects[-1][0] is batch[-1] or len(batch) <= usual):
            self._forget_skips()
            if not self.incidents.open:
                self.incidents.warn(guilty, loss, known, late)

    def _forget_skips(self) -> None:
        if self._skips:
            self._skips.forget()
            self._skips = None

    def if_not_finite(self, tensors: list[torch.Tensor], then: Then) -> None:
        self._measure(tensors, lambda value: None if math.isfinite(value) else then(value))

    def if_finite(self, tensors: list[torch.Tensor], then: Then) -> None:
        self._measure(tensors, lambda value: then(value) if math.isfinite(value) else None)

    def _measure(self, tensors: list[torch.Tensor], then: Then) -> None:
        """Hands on a number that is finite if they all are. From a device it comes later."""
        tensors = list(filter(device_values.has_values, map(device_values.local, tensors)))
        if tensors and all(map(self._can_read, tensors)):
            bad = (each for each in tensors if not device_values.are_finite([each]))
            then(next((abs(each.sum().item()) for each in bad), 0.0))
        elif (
            peak := device_values.largest(list(filter(device_values.can_watch, tensors)))
        ) is not None:
            self._gauge.send(peak, then)

    def scaled(self, args: Args, result: Any) -> None:
        if isinstance(result, torch.Tensor) and result is not args[1]:
            self._scaled = True
            self.unscaled = id(result), args[1].detach()

    def _follow_deepspeed(self) -> bool:
        """In fp16 its engine scales the loss by itself. Returns whether it may have done so."""
        engine = getattr(sys.modules.get(DEEPSPEED), "DeepSpeedEngine", None)
        if engine is None or self.watcher is None:
            return False

        def given(args: Args, keywords: dict[str, Any]) -> None:
            loss = args[1] if len(args) > 1 else keywords.get("loss")
            if isinstance(loss, torch.Tensor):
                self._scaled, self.unscaled = True, (None, loss.detach())

        self.watcher.wrap(engine, "backward", before=given)
        if hasattr(engine, "scale"):
            self.watcher.wrap(engine, "scale", after=self.scaled)
        return True

    def scale_updated(self, args: Args, _: object) -> None:
        batch, self._batch = self._batch or self._stepped, []  # what is left has been skipped
        scale = getattr(args[0], "_scale", None)
        if scale is None or not batch:
            return
        judge = functools.partial(self._scale_is, batch, self.passes)
        if scale.is_cpu:
            judge(scale.item())
        elif device_values.can_watch(scale):
            self._gauge.send(scale, judge)

    def _scale_is(self, batch: list[BackwardPass], number: int, scale: float) -> None:
        skipped, self._scale = scale < self._scale or not scale, scale
        bad = [pair for pair in self._suspects if any(pair[0] is made for made in batch)]
        self._suspects = [pair for pair in self._suspects if pair[0].step > batch[-1].step]
        # At a scale of 1 or more, a gradient may overflow for the scale alone.
        if skipped and (bad or scale < 1):
            made, loss = bad[0] if bad else (batch[-1], None)
            self._skip(number - len(batch) + 1, number, made, loss, scale=scale)

    def stop(self, alert: Alert) -> None:
        from ...postmortem.capsule.saving import wait_for_peers

        alert.save(stopped=True)
        current_session().writer.notify_supervisor()
        wait_for_peers()
        raise SystemExit(STOPPED)

    def drain(self) -> None:
        """At exit the last steps' readings may still be on their way."""
        self.stops = False
        self._gauge.collect_last()

    def finish(self) -> None:
        self.drain()
        self.look_back()
        if self._incidents:
            self._incidents.finish()
        self.drain()
        if self._skips:
            self._skips.finish()
        self._check_last_weights()

    def _check_last_weights(self) -> None:
        """No later loss speaks for the last steps. Infinity is left alone: it may be a mask."""
        optimizer = self.current and self.current.reference()
        held = optimizers.parameters(optimizer) if optimizer else []
        plain = (p.detach() for p in held if type(p) is torch.nn.Parameter and p.is_cpu)
        dense = (p for p in plain if p.is_floating_point() and device_values.has_values(p))
        if torch._C._len_torch_dispatch_stack():
            return
        if any(math.isnan(p.sum().item()) and p.isnan().any() for p in dense):
            last = BackwardPass(max(current_session().progress.steps - 1, 0), [], None)
            self.incidents.report("weights", [last], None, self.current, True)


@functools.cache
def _note_unwatched(device: str) -> None:
    unless = " without --stop" * (device == "mps")
    current_session().writer.gap(
        f"NaN is not looked for on {device}{unless}: each check would wait for the device"
    )


sentry = Sentry()


def install(watcher: Watcher) -> None:
    sentry.watcher, sentry.guarded_check = watcher, watcher.guard(sentry.check)
    watcher.wrap(torch.autograd, "_engine_run_backward", after=sentry.backward_done)
    watcher.keep(register_optimizer_step_pre_hook(watcher.guard(sentry.stepping)))
    wrap_scalers(watcher, "scale", after=sentry.scaled)
    wrap_scalers(watcher, "update", after=sentry.scale_updated)
    watcher.subscribe(events.batch_unused, sentry.batch_unused)
    watcher.at_end(sentry.finish)
    watcher.at_end(watcher.subscribe(events.optimizer_freed, sentry.look_back))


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
