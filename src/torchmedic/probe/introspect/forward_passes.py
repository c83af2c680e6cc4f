"""Shows a few of the job's forward passes to watchers: the calls of its models and of its losses.

A pass is followed on the first steps, after that within a time budget, and when an evaluation may
begin. Nothing is patched, and nothing runs between two passes that are followed. Subscribers are
called without gradients or autocast, and must not keep the job's tensors or models.
"""

from __future__ import annotations

import inspect
import weakref
from collections import Counter, UserDict
from collections.abc import Hashable
from threading import get_ident
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple, ParamSpec

import torch
from torch.nn import Module, functional

from ..core import device_values, events
from ..core.batch_fields import MAX_DEPTH, MAX_ITEMS
from ..core.loader_state import LoaderState
from ..core.own_code import Site, own_lines, site_of
from ..core.probe_frames import calling_frame, is_ours
from ..core.scheduler import Backoff
from ..core.session import Event, SessionState, Undo, job_thread, watchers_installed
from ..core.watcher import Watcher
from .frame_tracer import MODULE_CALL, FrameTracer
from .module_tree import children, own_parameters
from .saved_tensors import watch_for_hooks
from .tensors import is_readable

P = ParamSpec("P")
FIRST_PASSES = 8  # of training, whatever they cost
MAX_TRAININGS = 8  # that get them: a new optimizer begins one, as in a sweep
# Each line that calls `eval()`, and each loader's start and end, gets its first passes too.
FIRST_OF_OCCASION, MAX_OCCASIONS = 2, 24
TRAINING_PASSES = Backoff(first=1, growth=0.125)  # in steps
ROUND_STEPS = (20, 50, 100, 200, 500, 1000)  # an evaluation may follow with no other sign
MAX_CALLS = 16  # of models in one pass: a recurrence or a simulator makes thousands
MAX_EVALUATED = 3  # calls of one model in a pass without gradients
MAX_IDLE_CALLS = 6000  # of Python functions outside any model; Lightning makes 2,000 in a step
SAMPLED_CALLS = 100  # one in so many is asked whether it is the probe's own
CALLS_PER_BATCH = 20  # what a batch counts for, where a loop over a loader calls nothing
MAX_COPIED_BYTES = 1 << 20  # of each input
SECONDS_PER_EVENT = 3e-6  # what following adds to each call, with its return

_LOSS_NAMES = (
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "ctc_loss"),
)
_LOSSES = {inspect.unwrap(getattr(functional, name)).__code__ for name in _LOSS_NAMES}
_EMBEDDING = inspect.unwrap(functional.embedding).__code__


class ModelCall(NamedTuple):
    """A call of a module that has parameters, made from outside any other such module.

    The job may free its inputs once the call has returned. So in `LossCall.calls` and `pass_ended`
    a call that is over has copies: large tensors are on the meta device, unknown objects are None.
    """

    model: Module
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    site: Site | None
    with_gradients: bool


class LossCall(NamedTuple):
    """A call of one of the losses in `torch.nn.functional`, by the job or inside its model."""

    name: str  # "cross_entropy"
    arguments: dict[str, Any]  # by name, with the defaults: input, target, ignore_index...
    result: Any
    site: Site | None
    with_gradients: bool
    calls: tuple[ModelCall, ...]  # of this pass so far; the last one may still be running


class EmbeddingCall(NamedTuple):
    """A look-up in an embedding table: the ids as the model reads them, after any shift."""

    ids: Any
    padding_idx: int | None
    with_gradients: bool
    calls: tuple[ModelCall, ...]


embedding_called: Event[[EmbeddingCall]] = Event()
model_called: Event[[ModelCall]] = Event()  # before it runs
model_returned: Event[[ModelCall, Any]] = Event()
loss_computed: Event[[LossCall]] = Event()
# With the backward pass that ends it, whose graph is still whole. An evaluation has none.
pass_ended: Event[[tuple[ModelCall, ...], events.BackwardCall | None]] = Event()


class ForwardPasses(SessionState):
    """Call `ForwardPasses.current()` in a watcher's `install`, and subscribe to the events."""

    def __init__(self) -> None:
        watcher = self._watcher = Watcher("forward passes")
        self._tracer = FrameTracer(watcher, self._interrupted)
        self._training = watcher.budget("training", free_seconds=0.02, share=0.001)
        self._evaluation = watcher.budget("evaluation", free_seconds=0.02, share=0.001)
        self._budget = self._training  # that pays for this pass
        self._occasions: Counter[Hashable] = Counter()
        self._thread = job_thread().ident  # that trains; another may be loading batches
        self._subscriptions: list[Undo] = []
        self._finished: list[tuple[weakref.ref[Module], tuple[Any, ...]]] = []
        self._running: tuple[int, ModelCall] | None = None  # with its frame's id
        self._loss: tuple[int, dict[str, Any]] | None = None  # its frame's id, and its arguments
        self._has_gradients = self._follows_another = False
        self._idle_calls, self._seconds = 0, 0.0
        self._trainings = [0]  # the step at which each began
        if watcher.session.settings.mode in ("run", "check", "experiment", "compare"):
            watcher.repeat(TRAINING_PASSES, self._step_ended)
            for steps in ROUND_STEPS:
                watcher.after(steps, self._step_ended)
            watcher.subscribe(watchers_installed, self._subscribe)
            watcher.subscribe(events.forked, self._forked)
            watcher.at_end(self._end)
            watch_for_hooks(watcher)

    def _subscribe(self) -> None:
        """Last, or the other watchers' work and imports would be followed as if the job's."""
        self._watcher.subscribe(events.optimizer_built, self._optimizer_built)
        self._watcher.subscribe(events.eval_called, self._eval_called)
        self._watcher.subscribe(events.epoch_started, self._epoch_started)
        self._watcher.subscribe(events.epoch_ended, self._epoch_ended)

    def follow_next(self) -> None:
        """Follow the next pass, whatever it costs: for a watcher that has a suspicion to settle."""
        if self._finished or self._running:
            self._follows_another = True
        else:
            self._await_pass()
            self._trace()

    def _step_ended(self) -> None:
        self._thread = get_ident()
        steps = self._watcher.session.progress.steps
        if steps <= self._trainings[-1] + FIRST_PASSES or self._training.is_due():
            self._end()
            self._budget = self._training
            self.follow_next()

    def _optimizer_built(self, _optimizer: object) -> None:
        steps = self._watcher.session.progress.steps
        if steps > self._trainings[-1] and len(self._trainings) < MAX_TRAININGS:
            self._trainings.append(steps)
            self._occasions.clear()
            for later in range(FIRST_PASSES):
                self._watcher.after(later + 1, self._step_ended)
        if self._begins("optimizer"):
            self._trace()

    def _eval_called(self, _model: object) -> None:
        in_step = self._running or self._has_gradients  # as for a teacher, or a frozen backbone
        if not in_step and self._begins(tuple(own_lines(calling_frame()))):
            self._trace()

    def _epoch_started(self, loader: LoaderState) -> None:
        source = loader.source()
        self._begins((loader.built, source and id(source[0])))

    def _epoch_ended(self, loader: LoaderState) -> None:
        if not (self._running or self._has_gradients) and self._begins(loader.built):
            self._trace()

    def _begins(self, occasion: Hashable) -> bool:
        """Await a pass, if this occasion is new or there is time for it."""
        if get_ident() != self._thread or torch.utils.data.get_worker_info():
            return False
        seen = self._occasions
        if seen[occasion] < FIRST_OF_OCCASION and (occasion in seen or len(seen) < MAX_OCCASIONS):
            seen[occasion] += 1
        elif not self._evaluation.is_due():
            return False
        if self._finished:
            self._end()
        self._budget = self._evaluation
        self._await_pass()
        return True

    def _await_pass(self) -> None:
        self._idle_calls = 0
        if not self._subscriptions:
            subscribe = self._watcher.subscribe
            self._subscriptions = [
                subscribe(events.backward_starting, self._backward_starting),
                subscribe(events.batch_requested, self._batch_requested),
                subscribe(events.batch_returned, self._trace),
                subscribe(events.batch_failed, self._trace),
            ]

    def _trace(self, *_: object) -> None:
        is_wanted = self._subscriptions and get_ident() == self._thread
        if is_wanted and not self._tracer.follows(self._on_event):
            self._tracer.start(self._on_event)

    def _pause(self) -> None:
        self._tracer.stop()
        self._seconds += self._tracer.events * SECONDS_PER_EVENT
        self._tracer.events, self._loss = 0, None
        self._let_go()

    def _interrupted(self) -> None:
        """No more of this pass is shown. One with gradients still ends at its backward pass."""
        if self._has_gradients:
            self._pause()
        else:
            self._end()

    def _batch_requested(self, _iterator: object) -> None:
        """Loading is not followed: it may be a great many Python calls."""
        if get_ident() == self._thread:
            self._idle_calls += CALLS_PER_BATCH
            if self._finished or self._idle_calls > MAX_IDLE_CALLS:
                self._end()
            self._pause()

    def _backward_starting(self, backward: events.BackwardCall) -> None:
        if backward.accumulates and get_ident() == self._thread:  # `autograd.grad` may serve a loss
            self._end(backward)

    def _forked(self) -> None:
        self._thread, self._running, self._finished = get_ident(), None, []
        self._follows_another = False
        self._end()

    def _end(self, backward: events.BackwardCall | None = None) -> None:
        if not self._subscriptions:
            return
        self._pause()
        while self._subscriptions:
            self._subscriptions.pop()()
        calls, self._finished, self._has_gradients = self._calls(), [], False
        if calls:
            self._publish(pass_ended, calls, backward)
        self._budget.spend(perf_counter() - self._seconds)
        self._seconds = 0.0
        if self._follows_another:
            self._follows_another = False
            self.follow_next()

    def _calls(self) -> tuple[ModelCall, ...]:
        models = ((reference(), rest) for reference, rest in self._finished)
        calls = [ModelCall(model, *rest) for model, rest in models if model is not None]
        return (*calls, self._running[1]) if self._running else tuple(calls)

    def _on_event(self, frame: FrameType, event: str) -> bool:
        if frame.f_code is _EMBEDDING:
            given = frame.f_locals["input"], frame.f_locals["padding_idx"], torch.is_grad_enabled()
            self._publish(embedding_called, EmbeddingCall(*given, self._calls()))
            return False
        if event == "return":
            self._returned(frame, self._tracer.returned)
        elif frame.f_code in _LOSSES and self._loss is None:
            self._loss = id(frame), dict(frame.f_locals)
            return True
        elif self._running is None:
            if frame.f_code is MODULE_CALL:
                return self._module_called(frame)
            self._idle_calls += 1
            if self._idle_calls % SAMPLED_CALLS == 0 and _is_in_hook(frame):
                self._idle_calls -= SAMPLED_CALLS  # other watchers still work after a step
            if self._idle_calls > MAX_IDLE_CALLS:
                self._interrupted()
        return False

    def _module_called(self, frame: FrameType) -> bool:
        given = frame.f_locals
        model, with_gradients = given["self"], torch.is_grad_enabled()
        if not _has_parameters(model) or _is_nested(frame) or _is_captured():
            return False
        repeats = sum(reference() is model for reference, _ in self._finished)
        is_evaluation = not (with_gradients or self._has_gradients)
        if len(self._finished) >= MAX_CALLS or (is_evaluation and repeats >= MAX_EVALUATED):
            self._interrupted()
            return False
        call = ModelCall(model, given["args"], given["kwargs"], site_of(frame), with_gradients)
        self._running = id(frame), call
        self._has_gradients |= with_gradients
        self._publish(model_called, call)
        return True

    def _returned(self, frame: FrameType, result: Any) -> None:
        """The result is None where the call raised."""
        if self._loss and self._loss[0] == id(frame):
            (_, arguments), self._loss = self._loss, None
            if result is not None:
                where = site_of(frame), torch.is_grad_enabled(), self._calls()
                call = LossCall(frame.f_code.co_name, arguments, result, *where)
                self._publish(loss_computed, call)
        elif self._running and self._running[0] == id(frame):
            if result is None:
                self._running = None
            else:
                self._publish(model_returned, self._running[1], result)
                self._let_go()

    def _let_go(self) -> None:
        """Keep nothing of the running call that the job may free."""
        running, self._running = self._running, None
        if running:
            model, args, keywords, *rest = running[1]
            with torch._C.DisableTorchFunction():
                inputs = tuple(map(_copied, args)), {k: _copied(v) for k, v in keywords.items()}
            self._finished.append((weakref.ref(model), (*inputs, *rest)))

    def _publish(self, event: Event[P], *args: P.args, **keywords: P.kwargs) -> None:
        if _is_captured():
            return
        started = perf_counter()
        # Autocast would cache a weight's cast without its gradient, and hand that to the job.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            self._watcher.session.publish(event, *args, **keywords)
        self._seconds += perf_counter() - started


def _is_in_hook(frame: FrameType | None) -> bool:
    """A wrapper of the probe's only passes a call of the job's on."""
    while frame and not (is_ours(frame.f_code) and "_bootstrap" not in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


def _is_captured() -> bool:
    return device_values.is_being_captured() or torch._C._get_tracing_state() is not None


def _has_parameters(module: Any) -> bool:
    return bool(own_parameters(module)) or any(map(_has_parameters, children(module).values()))


def _is_nested(frame: FrameType) -> bool:
    """Following may begin inside a model, or in a backward pass that computes a part again."""
    outer = frame.f_back
    while outer and not (outer.f_code is MODULE_CALL and _has_parameters(outer.f_locals["self"])):
        outer = outer.f_back
    return outer is not None or torch._C._current_graph_task_id() != -1


def _copied(thing: Any, depth: int = 0) -> Any:
    kind = type(thing)
    if is_readable(thing) and not thing.is_quantized and device_values.has_values(thing.detach()):
        if thing.numel() * thing.element_size() <= MAX_COPIED_BYTES:
            return thing.detach().clone()
        return torch.empty(thing.shape, dtype=thing.dtype, device="meta")
    if UserDict in kind.__mro__:
        return _copied(thing.data, depth)
    if depth < MAX_DEPTH and issubclass(kind, dict) and dict.__len__(thing) <= MAX_ITEMS:
        return {key: _copied(item, depth + 1) for key, item in dict.items(thing)}
    if depth < MAX_DEPTH and issubclass(kind, (list, tuple)) and len(thing) <= MAX_ITEMS:
        return [_copied(item, depth + 1) for item in thing]
    return thing if kind in (bool, int, float, str) else None
