"""Counts a job's reads from its device, for two steps, once samples have shown it waiting there."""

from __future__ import annotations

import functools
import linecache
import re
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from ...core import optimizers
from ...core.own_code import Site, frame_at, site_of
from ...core.probe_frames import hidden_from_compiler, is_ours
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.stack_sampler import CpuTimes
from ...core.watcher import Watcher
from .stack import MAX_LINES
from .tally import Tally

FIRST_CHECK, CHECKS_GROW = 4, 0.5  # in steps, and as a share of the steps so far
MIN_SHARE, MIN_SECONDS = 0.1, 0.1  # of the samples, at lines that may read
COUNTED_STEPS, MAX_COUNTS = 2, 3
LONGEST_READ = 0.001  # seconds; for the rest of a longer wait the device was at work
METHODS = {"item": ".item()", "tolist": ".tolist()", "cpu": ".cpu()", "nonzero": ".nonzero()"}
METHODS |= {"__bool__": "if tensor", "__float__": "float(tensor)", "__int__": "int(tensor)"}
_MAY_READ = re.compile(
    r"\.(?:item|tolist|cpu|nonzero)\(|\b(?:float|int|bool|any|all|max|min)\(|\b(?:if|elif|while|assert)\b"
)


class TimedMethod:
    """Times a built-in method of Tensor without standing in for it.

    The class still gives the original, on which `__torch_function__` tables are keyed. An instance
    gives a partial, which puts no frame under a warning, and is freed as soon as its call returns.
    """

    def __init__(self, original: Any, looked_up: Callable[[Any, object], object]) -> None:
        self._original, self._looked_up = original, looked_up

    @hidden_from_compiler
    def __get__(self, tensor: Any, kind: type | None = None) -> Any:
        if tensor is None:
            return self._original
        call = functools.partial(self._original, tensor)
        self._looked_up(tensor, call)
        return call


class Reads:
    def __init__(self, watcher: Watcher, tally: Tally) -> None:
        self._watcher, self._tally = watcher, tally
        self._open: dict[weakref.ref[Any], tuple[float, tuple[Site | None, str]]] = {}
        self._read_ended = watcher.guard(self._read_ends)
        self._seconds: defaultdict[tuple[Site | None, str], float] = defaultdict(float)
        self._calls: Counter[tuple[Site | None, str]] = Counter()
        self._step: list[tuple[float, tuple[Site | None, str]]] = []
        self._steps, self._step_seconds = 0, 0.0
        self._step_began = 0.0
        self._schedule = CpuTimes()
        self.on_device = _trains_on_device()
        watcher.keep(self._end_count)
        call_after(FIRST_CHECK, watcher.guard(self._check))

    def _check(self) -> None:
        self.on_device = _trains_on_device()
        if self.on_device and self._is_suspect():
            self._begin_count()
        elif self._steps < COUNTED_STEPS * MAX_COUNTS:
            self._check_later()

    def _check_later(self) -> None:
        call_after(
            1 + int(current_session().progress.steps * CHECKS_GROW),
            self._watcher.guard(self._check),
        )

    def _is_suspect(self) -> bool:
        lines = self._tally.ranked("leaf")[:20]
        seconds = sum(spent for leaf, spent in lines if _MAY_READ.search(linecache.getline(*leaf)))
        return seconds >= max(MIN_SECONDS, MIN_SHARE * self._tally.of("seconds"))

    def _begin_count(self) -> None:
        for method, name in METHODS.items():
            if method not in vars(torch.Tensor):  # else the job has patched it
                hook = self._watcher.guard(functools.partial(self._read_begins, name))
                setattr(torch.Tensor, method, TimedMethod(getattr(torch.Tensor, method), hook))
        self._step_began = self._now()
        call_after(1, self._watcher.guard(self._counted_step))

    def _end_count(self) -> None:
        for method in METHODS:
            if isinstance(vars(torch.Tensor).get(method), TimedMethod):
                delattr(torch.Tensor, method)

    def _now(self) -> float:
        """This clock stands still while a busy machine has no core for the thread."""
        return perf_counter() - self._schedule.read()[1]

    def _read_begins(self, name: str, tensor: Any, call: object) -> None:
        caller = sys._getframe(3)  # above the guard and the descriptor
        with torch._C.DisableTorchFunction():
            on_host = tensor.device.type in ("cpu", "meta")
        code = caller.f_code
        if not (on_host or is_ours(code) or code.co_filename.endswith("_tensor_str.py")):
            where = site_of(caller), name
            self._open[weakref.ref(call, self._read_ended)] = perf_counter(), where

    def _read_ends(self, reference: weakref.ref[Any]) -> None:
        began, where = self._open.pop(reference)
        self._step.append((perf_counter() - began, where))

    def _counted_step(self) -> None:
        """The longest wait is for the model's own work, which some call has to wait for."""
        reads, self._step = sorted(self._step, key=lambda read: -read[0]), []
        self._steps += 1
        self._step_seconds += self._now() - self._step_began
        for seconds, where in reads[1:]:
            self._seconds[where] += min(seconds, LONGEST_READ)
        self._calls.update(where for _, where in reads)
        self._step_began = self._now()
        if self._steps % COUNTED_STEPS:
            call_after(1, self._watcher.guard(self._counted_step))
        else:
            self._end_count()
            if self._steps < COUNTED_STEPS * MAX_COUNTS:
                self._check_later()

    def facts(self) -> list[dict[str, Any]]:
        ranked = sorted(self._seconds.copy().items(), key=lambda pair: -pair[1])
        lines = [
            {"frame": frame_at(at[0]), "name": at[1], "seconds": spent, "calls": self._calls[at]}
            for at, spent in ranked[:MAX_LINES]
        ]
        counted = {"steps": self._steps, "step_seconds": self._step_seconds, "lines": lines}
        seconds, calls = sum(spent for _, spent in ranked), sum(list(self._calls.values()))
        return [{**counted, "seconds": seconds, "calls": calls}] if lines else []


def _trains_on_device() -> bool:
    groups = (group for optimizer in optimizers.living() for group in optimizer.param_groups)
    with torch._C.DisableTorchFunction():
        kinds = {weight.device.type for group in groups for weight in group["params"][:1]}
    return bool(kinds - {"cpu", "meta"})
