"""Decides when to look, and shows each look's backward passes and steps to the checks."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from .. import gauge, optimizers
from ..allowance import Allowance
from ..feed import Feed
from ..ownership import is_own
from ..passes import passes
from ..progress import progress
from ..sheet import site_of
from ..watcher import Watcher
from ..watchers import steps
from .branches import Branches
from .broadcasts import Broadcasts
from .census import Census
from .check import Backward, Check
from .evaluations import Evaluations
from .frozen import Frozen
from .gradients import Gradients
from .graph import Graph
from .idleness import Idleness
from .modes import Modes
from .orphans import Orphans
from .precision import Precision
from .rates import Rates
from .sizes import Sizes
from .squashes import Squashes
from .tracing import Tracer
from .trail import Trail
from .updates import Updates

LOOK_STEPS = 2  # for each optimizer: gradients left by one step show in the next
MOST_STEPS, MOST_PASSES = 16, 72  # of a look, however undecided a check is
FIRST_GAP, GROWTH = 24, 4  # steps between looks
FREE_LOOKS = 3  # at epoch starts and the like; later ones must fit the allowance
MOST_FORCED = 32  # looks beyond the allowance, to see whether a finding still holds

Args = tuple[Any, ...]


class Inspector:
    def __init__(self, watcher: Watcher, watch_backward: Callable[[bool], None]) -> None:
        self.watcher = watcher
        self.tracer = Tracer(watcher)
        self.wants_trail = self.wants_logits = False
        self.compiled = False  # part of a model is
        self.epochs = 0  # begun on the data that is being trained on
        self._watch_backward = watch_backward
        self._looking = False
        self._thread: int | None = None
        self._began = self._passes = self._forced = self._looks = 0
        self._glancing = False
        self._cost = 0.0
        self._gap = FIRST_GAP
        self._allowance = Allowance(free_seconds=0.015, share=0.001)
        self._census: Census | None = None
        self._backward: Backward | None = None
        self._reached: dict[int, set[int]] = {}  # by optimizer
        self._stepped = watcher.guard(self._after_step)
        self._guarded_glance = watcher.guard(self._glance)
        self.modes, self.evaluations = Modes(self), Evaluations(self)
        self._tentative = (Branches(self), Idleness(self))
        kinds = (Sizes, Squashes, Broadcasts, Gradients, Orphans, Updates, Frozen, Rates, Precision)
        self._checks: list[Check] = [kind(self) for kind in kinds]
        self._checks += [*self._tentative, self.modes, self.evaluations]
        watcher.at_end(self._end)
        self._look()
        progress.after(self._gap, watcher.guard(self._due))

    def census(self, fresh: bool = False) -> Census:
        if self._census is None or fresh:
            held = (p for each in optimizers.living() for p in optimizers.parameters(each))
            self._census = Census(set(map(id, held)))
        return self._census

    def epoch_ended(self, feed: Feed) -> None:
        ours = self._thread in (None, threading.get_ident())
        if ours and any(feed is lane.feed for lane in passes.lanes):
            self.evaluations.training_paused()

    def epoch_began(self, feed: Feed) -> None:
        self.evaluations.pause_over()
        if any(_has_same_data(feed, lane.feed) for lane in passes.lanes):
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
        elif not self._glancing and self._forced < MOST_FORCED:
            self._glancing = True
            progress.after(1, self._guarded_glance)

    def _glance(self) -> None:
        """Costs next to nothing, and tells whether a look is worth more than the allowance."""
        self._glancing = False
        doubtful = self.modes.is_any_asleep() or any(check.facts for check in self._tentative)
        if doubtful and not self._looking:
            self._forced += 1
            self._look()

    def _due(self) -> None:
        self._gap *= GROWTH
        progress.after(self._gap, self.watcher.guard(self._due))
        if not self._looking:
            self._look()

    def _look(self) -> None:
        self._looking, self._thread = True, None
        self._began, self._passes, self._cost = progress.steps, 0, 0.0
        self._looks += 1
        self._census = None
        steps.listener = self._stepped
        self._watch_backward(True)

    def _rest(self) -> None:
        self._looking = self.wants_trail = False
        steps.listener = None
        self._watch_backward(False)
        self.tracer.stop()
        self._reached.clear()
        for check in self._checks:
            check.rest()
        self._allowance.spend(perf_counter() - self._cost)

    def before_backward(self, args: Args, keywords: dict[str, Any]) -> None:
        if not self._looking or _is_recorded():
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
        self.wants_trail = False
        graph = Graph(args[0])
        self.compiled |= graph.compiled
        backward = Backward(
            graph, site_of(sys._getframe()), trail if isinstance(trail, Trail) else None
        )
        backward.seeds = tuple(args[1])
        if only := set(map(id, args[4] if len(args) > 4 else ())):  # `backward(inputs=...)`
            backward.reached = {key: p for key, p in graph.leaves.items() if key in only}
        if graph.whole:
            self._backward = backward
            for check in self._checks:
                check.before(backward)
        else:
            self._passes = MOST_PASSES
        self._cost += perf_counter() - started

    def after_backward(self, *_: object) -> None:
        if self._thread != threading.get_ident() or torch._C._current_graph_task_id() != -1:
            return
        backward, self._backward = self._backward, None
        if backward:
            started = perf_counter()
            for optimizer in backward.optimizers:
                self._reached.setdefault(id(optimizer), set()).update(backward.reached)
            for check in self._checks:
                check.after(backward)
            self._cost += perf_counter() - started
        if self._looking and self._is_over(progress.steps):
            self._rest()
        elif self.wants_trail:
            self.tracer.start(Trail(self.wants_logits), is_own)

    def backward_failed(self, *_: object) -> None:
        self._backward = None

    def _after_step(self, optimizer: Any) -> None:
        if self._thread not in (None, threading.get_ident()) or self._backward or _is_recorded():
            return  # another thread's, or an optimizer that steps inside the backward pass
        started = perf_counter()
        reached = self._reached.pop(id(optimizer), set())
        with torch._C.DisableTorchFunction():
            for check in self._checks:
                check.stepped(optimizer, reached)
        self._cost += perf_counter() - started
        if self._is_over(progress.steps + 1):
            self._rest()
        elif self.wants_trail:
            self.tracer.start(Trail(self.wants_logits), is_own)

    def _is_over(self, step: int) -> bool:
        taken = step - self._began
        if taken >= MOST_STEPS or self._passes >= MOST_PASSES:
            return True
        if self.wants_trail or any(check.undecided for check in self._checks):
            return False
        living = len(optimizers.living())
        return taken >= LOOK_STEPS * living if living else self._passes >= LOOK_STEPS

    def _end(self) -> None:
        for check in self._checks:
            check.end()
        self.tracer.stop()


def _is_recorded() -> bool:
    """A tracer or a CUDA graph would record the probe's operations as the job's."""
    transformed = torch._C._functorch.maybe_current_level() is not None
    return bool(gauge.is_capturing() or transformed or torch._C._len_torch_dispatch_stack())


def _has_same_data(new: Feed, old: Feed) -> bool:
    now, then = new.source(), old.source()
    return now[0] is then[0] if now and then else (new.built, new.kind) == (old.built, old.kind)
