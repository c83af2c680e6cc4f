"""Times each step by phase, with a few hooks that cost it microseconds."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch
from torch.utils.data import dataloader

from ...core import events
from ...core.session import Event
from ...core.watcher import Watcher
from ...schema.profile import PHASES

DATA, FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION, OTHER = PHASES


class PhaseClock:
    def __init__(self, watcher: Watcher) -> None:
        self.phase = OTHER
        self.thread = get_ident()
        self.changes: list[tuple[int, str]] | None = None  # kept for a trace
        self._watcher = watcher
        self._outer: list[tuple[str, str]] = []  # what was entered, and the phase before it
        self._since = perf_counter_ns()
        self._spent = dict.fromkeys(PHASES, 0)

    def install(self) -> None:
        self.follow(dataloader.DataLoader, "__iter__", DATA)  # its failure has no event
        self.follow(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", DATA)
        self.follow(torch.optim.Optimizer, "zero_grad", OPTIMIZER)
        self._between(DATA, events.batch_requested, events.batch_returned, events.batch_failed)
        self._watcher.subscribe(events.backward_starting, self._notice_last_node)
        self._between(
            BACKWARD, events.backward_starting, events.backward_finished, events.backward_failed
        )
        self._between(OPTIMIZER, events.step_starting, events.step_counted)
        self._watcher.subscribe(events.step_starting, self._leave_closure_out)
        if torch.distributed.is_available():
            # Every blocking collective ends in `wait`, under whatever name it was imported.
            self.follow(torch._C._distributed_c10d.Work, "wait", COMMUNICATION)
            parallel = torch.nn.parallel.DistributedDataParallel
            self.follow(parallel, "_distributed_broadcast_coalesced", COMMUNICATION)

    def _between(self, phase: str, start: Event[...], *ends: Event[...]) -> None:
        self._watcher.subscribe(start, lambda *_: self.enter(phase))
        for end in ends:
            self._watcher.subscribe(end, lambda *_: self.leave(phase))

    def follow(self, owner: object, name: str, phase: str) -> None:
        """Count the time in this function as this phase."""
        enter, leave = lambda *_: self.enter(phase), lambda *_: self.leave(phase)
        if hasattr(owner, name):
            self._watcher.wrap(owner, name, before=enter, after=leave, failed=leave)

    def enter(self, phase: str) -> None:
        """A module that a dataset or a backward pass calls is part of that, and no forward pass."""
        if get_ident() == self.thread:
            self._outer.append((phase, self.phase))
            if self.phase != DATA and (phase != FORWARD or self.phase == OTHER):
                self._switch(phase)

    def leave(self, phase: str) -> None:
        if get_ident() == self.thread:
            for depth in reversed(range(len(self._outer))):
                if self._outer[depth][0] == phase:
                    self._switch(self._outer[depth][1])
                    del self._outer[depth:]
                    break

    def take_seconds(self) -> dict[str, float]:
        """Return the seconds in each phase since the last call, and follow the calling thread."""
        if get_ident() != self.thread:
            self.thread, self.phase, self._outer = get_ident(), OTHER, []
        self._switch(self.phase)
        spent, self._spent = self._spent, dict.fromkeys(PHASES, 0)
        return {phase: nanoseconds / 1e9 for phase, nanoseconds in spent.items()}

    def _switch(self, phase: str) -> None:
        now = perf_counter_ns()
        self._spent[self.phase] += now - self._since
        if self.changes is not None and phase != self.phase:
            self.changes.append((now, phase))
        self.phase, self._since = phase, now

    def _leave_closure_out(self, _: object, call: events.StepCall) -> None:
        """Lightning runs all of a training step in the optimizer's closure."""
        if call.closure is not None:
            call.closure = self._outside(call.closure)

    def _outside(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        enter, leave = self._watcher.guard(self.enter), self._watcher.guard(self.leave)

        @functools.wraps(closure, updated=())
        def wrapper(*args: Any, **keywords: Any) -> Any:
            enter(OTHER)
            try:
                return closure(*args, **keywords)
            finally:
                leave(OTHER)

        return wrapper

    def _notice_last_node(self, call: events.BackwardCall) -> None:
        """DDP waits for its gradients in a callback after the last node. Ours is queued before."""
        node = getattr(next(iter(call.outputs), None), "grad_fn", None)
        compiling = sys.modules.get("torch._dynamo.compiled_autograd")
        is_compiled = getattr(compiling, "compiled_autograd_enabled", False)
        if node is None or is_compiled or not call.accumulates:
            return
        if self._watcher.session.progress.world() > 1 and get_ident() == self.thread:
            engine = torch.autograd.Variable._execution_engine
            waiting = self._watcher.guard(self._waiting)
            node.register_prehook(self._watcher.guard(lambda _: engine.queue_callback(waiting)))

    def _waiting(self) -> None:
        """This may run on a device's thread, while the training thread is blocked."""
        if self.phase == BACKWARD:
            self._switch(COMMUNICATION)
