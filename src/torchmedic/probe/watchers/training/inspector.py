"""Decides when to look, and shows each look's backward passes and steps to the checks."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from time import perf_counter
from typing import Any

import torch

from ...core import events, optimizers
from ...core.backward_passes import BackwardPasses
from ...core.loader_state import LoaderState
from ...core.optimizers import OptimizerState
from ...core.own_code import Site, is_own, site_of
from ...core.scheduler import TimeBudget
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.watcher import Watcher
from ...introspect.autograd_graph import Graph
from ...introspect.frame_tracer import Tracer
from .branches import Branches
from .broadcasts import Broadcasts
from .census import Census
from .check import Backward, Check, Step, is_recorded
from .evaluations import Evaluations
from .frozen import Frozen
from .gradients import Gradients
from .idleness import Idleness
from .modes import Modes
from .orphans import Orphans
from .precision import Precision
from .rates import Rates
from .sizes import Sizes
from .squashes import Squashes
from .trail import Trail
from .updates import Updates

LOOK_STEPS = 2  # for each optimizer: gradients left by one step show in the next
MAX_STEPS, MAX_PASSES = 16, 72  # of a look, however undecided a check is
STEPS_EACH, MAX_SHARED_STEPS = 5, 64  # the limit where many optimizers take turns
MANY_OPTIMIZERS, MIN_PASSES = 16, 4
MAX_TRACED_PASSES = 4  # until the loss that was asked for comes round again
FIRST_OPTIMIZERS = 8  # each gets a look; later ones only if a new line built them
FIRST_GAP, GROWTH = 24, 4  # steps between looks
FREE_LOOKS = 3  # at epoch starts and the like; later ones must fit the allowance
MAX_FORCED = 32  # looks beyond the allowance, to see whether a finding still holds

Args = tuple[Any, ...]


class Inspector:
    def __init__(self, watcher: Watcher, watch_backward: Callable[[bool], None]) -> None:
        self.watcher = watcher
        self.tracer = Tracer(watcher)
        self.wants_logits = False
        self.pass_number = 0  # of the latest pass that was shown to the checks
        self.compiled = False  # part of a model is
        self.epochs = 0  # begun on the data that is being trained on
        self._watch_backward = watch_backward
        self._looking = False
        self._thread: int | None = None
        self._began = self._passes = self._forced = self._looks = 0
        self._glancing = False
        self._cost = 0.0
        self._gap = FIRST_GAP
        self._allowance = TimeBudget(free_seconds=0.015, share=0.001)
        self._census: Census | None = None
        self._backward: Backward | None = None
        self._loss: object = None  # of the latest pass
        self._awaited: dict[object, int] = {}  # losses to trace, and the passes left for each
        self._reached: dict[int, tuple[int, Site | None]] = {}  # each parameter's latest pass
        self._stepped_after: dict[
            OptimizerState, int
        ] = {}  # the last pass before each one's last step
        self._began_after = self._living = 0
        self._optimizers: Counter[bool] = Counter()  # built, and stepping
        self._optimizer_lines: set[tuple[Site | None, bool]] = set()
        self._unsubscribe: Callable[[], object] | None = None
        self._guarded_glance = watcher.guard(self._glance)
        self.modes, self.evaluations = Modes(self), Evaluations(self)
        self._tentative = (Branches(self), Idleness(self))
        self.rates = Rates(self)
        kinds = (Sizes, Squashes, Broadcasts, Gradients, Orphans, Updates, Frozen, Precision)
        self._checks: list[Check] = [kind(self) for kind in kinds]
        self._checks += [self.rates, *self._tentative, self.modes, self.evaluations]
        watcher.at_end(self._end)
        self._look()
        call_after(self._gap, watcher.guard(self._due))

    def census(self, fresh: bool = False) -> Census:
        if self._census is None or fresh:
            held = (p for each in optimizers.living() for p in optimizers.parameters(each))
            self._census = Census(set(map(id, held)))
        return self._census

    @property
    def wants_trail(self) -> bool:
        return bool(self._awaited)

    @property
    def _weight(self) -> int:
        """Each pass of a look goes through all optimizers, so with many of them fewer are shown."""
        return 1 + self._living // MANY_OPTIMIZERS

    def want_trail(self, passes: int = MAX_TRACED_PASSES) -> None:
        """Trace up to the latest loss's next pass: another loss may come in between."""
        self._awaited[self._loss] = max(passes, self._awaited.get(self._loss, 0))

    def listen(self) -> None:
        """Steps are shown during a look, and while the learning rates are being read."""
        wanted = self._looking or self.rates.reading
        if wanted and not self._unsubscribe:
            self._unsubscribe = self.watcher.subscribe(events.step_finished, self._after_step)
        elif self._unsubscribe and not wanted:
            self._unsubscribe()
            self._unsubscribe = None

    def optimizer_began(self, optimizer: Any) -> None:
        """It was built, or takes its first step: a later stage or model has faults of its own."""
        known = optimizers.state_of(optimizer)
        stepping = known.inner is not None
        is_new_line = (known.built, stepping) not in self._optimizer_lines
        self._optimizer_lines.add((known.built, stepping))
        self._optimizers[stepping] += 1
        if not is_new_line and self._optimizers[stepping] > FIRST_OPTIMIZERS:
            self.look_soon()
        elif not self._looking:
            self._look()
        else:
            self._began, self._passes = current_session().progress.steps, 0
            self._census = self._census if stepping else None

    def epoch_ended(self, feed: LoaderState) -> None:
        ours = self._thread in (None, threading.get_ident())
        if ours and any(feed is lane.loader for lane in BackwardPasses.current().epochs):
            self.evaluations.training_paused()

    def epoch_began(self, feed: LoaderState) -> None:
        self.evaluations.pause_over()
        if any(_has_same_data(feed, lane.loader) for lane in BackwardPasses.current().epochs):
            self.epochs += 1
        else:
            self.evaluations.other_data_read()
        self.look_soon()

    def switched(self, model: Any) -> None:
        self.evaluations.switched(model)
        self.look_soon()

    def look_soon(self) -> None:
        if self._looking:
            return
        if self._looks <= FREE_LOOKS or perf_counter() >= self._allowance.due_at:
            self._look()
        elif not self._glancing and self._forced < MAX_FORCED:
            self._glancing = True
            call_after(1, self._guarded_glance)

    def _glance(self) -> None:
        """Costs next to nothing, and tells whether a look is worth more than the allowance."""
        self._glancing = False
        doubtful = self.modes.is_any_asleep() or any(check.facts for check in self._tentative)
        if doubtful and not self._looking:
            self._forced += self._weight
            self._look()

    def _due(self) -> None:
        self._gap *= GROWTH
        call_after(self._gap, self.watcher.guard(self._due))
        if not self._looking:
            self._look()

    def _look(self) -> None:
        self._looking, self._thread = True, None
        self._began, self._passes, self._cost = current_session().progress.steps, 0, 0.0
        self._looks += 1
        self._census, self._began_after = None, self.pass_number
        self.listen()
        self._watch_backward(True)

    def _rest(self) -> None:
        self._looking = self.wants_logits = False
        self.listen()
        self._watch_backward(False)
        self.tracer.stop()
        self._awaited, self._reached, self._stepped_after = {}, {}, {}
        for check in self._checks:
            check.rest()
        self._allowance.spend(perf_counter() - self._cost)

    def before_backward(self, args: Args, keywords: dict[str, Any]) -> None:
        if not self._looking or is_recorded():
            return
        if torch._C._current_graph_task_id() != -1:  # the inner pass of a reentrant checkpoint
            if self._backward and keywords.get("accumulate_grad"):
                self._backward.reached.update(Graph(args[0]).leaves)
                vars(self._backward).pop("trained", None)
            return
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident():
            return
        self._passes += 1
        if not keywords.get("accumulate_grad"):  # `autograd.grad`
            return
        started, trail = perf_counter(), self.tracer.stop()
        graph = Graph(args[0])
        self.compiled |= graph.compiled
        backward = Backward(
            graph, site_of(sys._getframe()), trail if isinstance(trail, Trail) else None
        )
        backward.seeds = tuple(args[1])
        if only := set(map(id, args[4] if len(args) > 4 else ())):  # `backward(inputs=...)`
            backward.reached = {key: p for key, p in graph.leaves.items() if key in only}
        self._loss, self._living = backward.loss, len(backward.optimizers)
        if backward.trail:  # else the job has replaced the tracer, as `breakpoint()` does
            self._awaited.pop(self._loss, None)
        self._awaited = {loss: left - 1 for loss, left in self._awaited.items() if left > 1}
        self.pass_number += 1
        if graph.whole:
            self._backward = backward
            for check in self._checks:
                check.before(backward)
        else:
            self._passes = MAX_PASSES
        self._cost += perf_counter() - started

    def after_backward(self, *_: object) -> None:
        if self._thread != threading.get_ident() or torch._C._current_graph_task_id() != -1:
            return
        backward, self._backward = self._backward, None
        if backward:
            started = perf_counter()
            self._reached.update(dict.fromkeys(backward.reached, (self.pass_number, backward.site)))
            for check in self._checks:
                check.after(backward)
            self._cost += perf_counter() - started
        if self._looking:
            self._rest_or_trace(current_session().progress.steps)

    def backward_failed(self, *_: object) -> None:
        self._backward = None

    def _after_step(self, optimizer: Any) -> None:
        if is_recorded():
            return
        # On a GPU, an optimizer that steps inside the backward pass does so on autograd's thread.
        inside = torch._C._current_graph_task_id() != -1
        shown = self._looking and self._thread in (None, threading.get_ident()) and not inside
        started = perf_counter()
        with torch._C.DisableTorchFunction():
            self.rates.read(optimizer)
            if shown:
                step = self._step_of(optimizer)
                for check in self._checks:
                    check.stepped(step)
        self.listen()
        if shown:
            self._cost += perf_counter() - started
            self._rest_or_trace(current_session().progress.steps + 1)

    def _step_of(self, optimizer: Any) -> Step:
        known, held = optimizers.state_of(optimizer), optimizers.parameters(optimizer)
        since = self._stepped_after.get(known, self._began_after)
        self._stepped_after[known] = self.pass_number
        trained = [p for p in held if self._reached.get(id(p), (0,))[0] > since]
        last = max((self._reached[id(p)] for p in trained), key=itemgetter(0), default=(0, None))
        return Step(optimizer, known, held, trained, since, self.pass_number > since, last[1])

    def _rest_or_trace(self, step: int) -> None:
        if self._is_over(step):
            self._rest()
        elif self.wants_trail:
            trail = Trail(self.wants_logits)
            if self.tracer.start(trail, is_own):
                trail.has_every_line = self.tracer.sees_every_line

    def _is_over(self, step: int) -> bool:
        taken = step - self._began
        limit = max(MAX_STEPS, min(STEPS_EACH * len(self._stepped_after), MAX_SHARED_STEPS))
        passes_limit = max(MIN_PASSES, MAX_PASSES // self._weight)
        if taken >= limit or self._passes >= passes_limit:
            return True
        if self.wants_trail or any(check.undecided for check in self._checks):
            return False
        return taken >= LOOK_STEPS * self._living if self._living else self._passes >= LOOK_STEPS

    def _end(self) -> None:
        for check in self._checks:
            check.end()
        self.tracer.stop()


def _has_same_data(new: LoaderState, old: LoaderState) -> bool:
    now, then = new.source(), old.source()
    return now[0] is then[0] if now and then else (new.built, new.kind) == (old.built, old.kind)
