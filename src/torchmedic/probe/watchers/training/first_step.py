"""Watches the loaders from the building of an optimizer to the next step, for an empty one."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader

from ...core import optimizers
from ...core.loader_state import LoaderState
from ...core.loaders import Loaders
from ...core.optimizers import OptimizerState
from ...core.own_code import Site
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.watcher import Watcher

if TYPE_CHECKING:
    from .empty_loaders import EmptyLoaders

MAX_WAITS = 64  # a job may build an optimizer for each step
Args = tuple[Any, ...]


class FirstStep:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._newest: OptimizerState | None = None
        self._undo: list[Callable[[], object]] = []
        self._waits = self._passes = 0
        self._resumed = False
        self._lines_that_step: set[Site | None] = set()
        self._empty: EmptyLoaders | None = None

    def optimizer_built(self, optimizer: Any) -> None:
        self._newest, self._passes = (
            optimizers.state_of(optimizer),
            current_session().progress.passes,
        )
        if not self._undo and self._waits < MAX_WAITS:
            self._waits += 1
            self._resumed, wrap = False, self._watcher.wrap
            self._undo = [
                wrap(dataloader._BaseDataLoaderIter, "__next__", failed=self._ran_out),
                wrap(dataloader.DataLoader, "__len__", after=self._measured),
                wrap(torch.optim.Optimizer, "load_state_dict", after=self._loaded),
            ]
            call_after(1, self._watcher.guard(self._stepped))

    def _stepped(self) -> None:
        while self._undo:
            self._undo.pop()()
        if self._newest:
            self._lines_that_step.add(self._newest.built)
            if self._empty:
                self._empty.stepped(self._newest)

    def _loaded(self, *_: object) -> None:
        """accelerate's wrapper loads an optimizer's own state, to move it to the device."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        callers = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
        self._resumed |= ("accelerate.optimizer", "__init__") not in callers

    def _ran_out(self, args: Args, error: BaseException) -> None:
        if isinstance(error, StopIteration) and (feed := Loaders.current().state_of(args[0])):
            self._check(feed, args[0])

    def _measured(self, args: Args, length: int) -> None:
        """Lightning makes an iterator, finds that the length is 0, and never asks for a batch."""
        for feed in () if length else list(Loaders.current().recent):
            iterator = feed.iterator() if feed.iterator else None
            if iterator is not None and iterator._dataset is args[0].dataset:
                self._check(feed, iterator)

    def _check(self, feed: LoaderState, iterator: Any) -> None:
        optimizer = self._newest and self._newest.reference()
        is_idle = (
            current_session().progress.passes == self._passes
        )  # else the weights are updated by other means
        if iterator._num_yielded or not (is_idle and torch.is_grad_enabled()):
            return
        if not hasattr(optimizer, "param_groups") or dataloader.get_worker_info():
            return
        if self._empty is None:
            from .empty_loaders import EmptyLoaders

            self._empty = EmptyLoaders(self._lines_that_step)
            self._watcher.at_end(self._empty.end)
        self._empty.add(optimizer, feed, iterator, self._resumed)
