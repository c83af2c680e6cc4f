"""Times each step by phase, with a few hooks that cost it microseconds."""

from __future__ import annotations

import functools
import sys
from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch
from torch.optim import optimizer as optimizing
from torch.utils.data import dataloader

from ...core.session import current_session
from ...core.watcher import Watcher

DATA, FORWARD, BACKWARD = "data", "forward", "backward"
OPTIMIZER, COMMUNICATION, OTHER = "optimizer", "communication", "other"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION, OTHER)

Args = tuple[Any, ...]


class Clock:
    def __init__(self, watcher: Watcher) -> None:
        self.phase = OTHER
        self.thread = get_ident()
        self.changes: list[tuple[int, str]] | None = None  # kept for a trace
        self._watcher = watcher
        self._outer: list[tuple[str, str]] = []  # what was entered, and the phase before it
        self._since = perf_counter_ns()
        self._spent = dict.fromkeys(PHASES, 0)

    def install(self) -> None:
        self.follow(dataloader.DataLoader, "__iter__", DATA)
        self.follow(dataloader._BaseDataLoaderIter, "__next__", DATA)
        self.follow(dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", DATA)
        self._watcher.wrap(torch.autograd, "backward", before=self._notice_last_node)
        self.follow(torch.autograd, "backward", BACKWARD)
        self.follow(torch.autograd, "grad", BACKWARD)
        self.follow(torch.optim.Optimizer, "zero_grad", OPTIMIZER)
        guard, keep = self._watcher.guard, self._watcher.keep
        keep(optimizing.register_optimizer_step_pre_hook(guard(self._about_to_step)))
        keep(optimizing.register_optimizer_step_post_hook(guard(lambda *_: self.leave(OPTIMIZER))))
        if torch.distributed.is_available():
            # Every blocking collective ends in `wait`, under whatever name it was imported.
            self.follow(torch._C._distributed_c10d.Work, "wait", COMMUNICATION)
            parallel = torch.nn.parallel.DistributedDataParallel
            self.follow(parallel, "_distributed_broadcast_coalesced", COMMUNICATION)

    def follow(self, owner: object, name: str, phase: str) -> None:
        def enter(*_: object) -> None:
            self.enter(phase)

        def leave(*_: object) -> None:
            self.leave(phase)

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

    def lap(self) -> dict[str, float]:
        """The seconds in each phase since the last lap, on the thread that calls this."""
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

    def _about_to_step(self, _: object, args: Args, keywords: dict[str, Any]) -> object:
        """Lightning runs all of a training step in the optimizer's closure."""
        self.enter(OPTIMIZER)
        if callable(keywords.get("closure")):
            return args, {**keywords, "closure": self._outside(keywords["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._outside(args[1])), keywords
        return None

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

    def _notice_last_node(self, args: Args, _: object) -> None:
        """DDP waits for its gradients in a callback after the last node. Ours is queued before."""
        roots = args[0] if args and isinstance(args[0], (tuple, list)) else args[:1]
        node = getattr(next(iter(roots), None), "grad_fn", None)
        compiling = sys.modules.get("torch._dynamo.compiled_autograd")
        if node is None or getattr(compiling, "compiled_autograd_enabled", False):
            return
        if current_session().progress.world() > 1 and get_ident() == self.thread:
            engine = torch.autograd.Variable._execution_engine
            waiting = self._watcher.guard(self._waiting)
            node.register_prehook(self._watcher.guard(lambda _: engine.queue_callback(waiting)))

    def _waiting(self) -> None:
        """This may run on a device's thread, while the training thread is blocked."""
        if self.phase == BACKWARD:
            self._switch(COMMUNICATION)
