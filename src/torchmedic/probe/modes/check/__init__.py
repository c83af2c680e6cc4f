"""`check`: learn the model's limits from the job's first steps, then test every sample."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info

from ...core import events, optimizers
from ...core.own_code import site_of
from ...core.session import current_session
from ...core.sheet import call_after
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ..trial import finish
from . import loaders, tracing
from .learning import Learner

# A job may accumulate gradients for long, or never step. Without an optimizer a pass is a step.
MAX_PASSES_A_STEP = 32
MEASURERS = ("pace", "waste", "memory")  # these watchers would take the scan for a slow step

Args = tuple[Any, ...]


class Check:
    def __init__(self) -> None:
        self._sources = loaders.Sources()
        self._by_iterator: SideTable[loaders.Source] = SideTable()
        self._learner = Learner()
        self.tracer = tracing.Tracer(self._learner.see)
        self._passes = 0
        self._scanned = self._in_epoch = self._has_stepped = False

    @property
    def _is_on(self) -> bool:
        return not self._scanned and get_worker_info() is None

    def built(self, args: Args, _: None) -> None:
        if self._is_on:
            self._sources.built(args[0])

    def started(self, args: Args, _: None) -> None:
        if self._is_on and not self.tracer.paused:  # else a dataset has a loader of its own
            self._by_iterator.put(args[0], self._sources.started(args[1]))

    def fetching(self, args: Args, _: object) -> None:
        if self._is_on and (source := self._by_iterator.get(args[0])):
            self.tracer.paused = True
            source.fetched_at = source.fetched_at or site_of(sys._getframe())

    def fetched(self, args: Args, data: Any) -> None:
        if self._is_on and (source := self._by_iterator.get(args[0])):
            source.delivered += 1
            self._learner.latest, self._in_epoch = source, True
            tracing.follow(source, data)
            self.tracer.paused = False
            self.tracer.start()

    def not_fetched(self, args: Args, _: object) -> None:
        if self._by_iterator.get(args[0]):
            self.tracer.paused = self._in_epoch = False

    def backward_done(self, args: Args, _: object) -> None:
        if torch._C._current_graph_task_id() == -1:  # not a checkpoint's inner pass
            self._passes += 1
            self._learner.trained_on(args[0][0] if args[0] else None)
            if self._passes > current_session().settings.plan["steps"] * (
                MAX_PASSES_A_STEP if optimizers.living() else 1
            ):
                self.stepped_enough()

    def stepped_enough(self) -> None:
        self._has_stepped = True
        current_session().finish()  # before the scan, which is no part of the job's time or memory
        self._scan(late=False)
        finish()

    def cleaning_up(self, *_: object) -> None:
        """The job may be about to delete its data, or to end without Python's exit handlers."""
        failing = isinstance(sys.exc_info()[1], Exception) and self._sources.all()
        if (self._passes and not self._in_epoch) or (failing and self._is_the_jobs_error()):
            self._scan(late=True, failed=bool(failing))

    def _is_the_jobs_error(self) -> bool:
        return self._learner.latest is not None or any(s.fetched_at for s in self._sources.all())

    def failed(self, _: Exception, fatal: bool) -> None:
        if fatal and (self._passes or self._sources.all()):
            self._scan(late=True, failed=True)

    def ending(self) -> None:
        if not self._has_stepped and (self._passes or self._sources.all()):
            self._scan(late=True, failed=hasattr(sys, "last_value"))

    def forked(self) -> None:
        if self._learner.latest:  # else the child may be a rank
            self._scanned = True
            self.tracer.retire()

    def _scan(self, late: bool, failed: bool = False) -> None:
        if not self._is_on:
            return
        from .scan import Scan

        current_session().disable(*MEASURERS)
        self.tracer.retire()
        loaders.build_late_ones()
        self._scanned = True
        sources = self._sources.all()
        self._learner.hand_out(sources)
        scan = Scan(self._learner.tokenizer, late, alone=failed)
        scan.run(
            sources,
            current_session().settings.plan["budget"],
            current_session().settings.plan["stream_budget"],
        )


def install(watcher: Watcher) -> None:
    check, iterator = Check(), dataloader._BaseDataLoaderIter
    watcher.wrap(dataloader.DataLoader, "__init__", after=check.built)
    watcher.wrap(iterator, "__init__", after=check.started)
    watcher.wrap(
        iterator, "__next__", before=check.fetching, after=check.fetched, failed=check.not_fetched
    )
    watcher.wrap(torch.autograd, "_engine_run_backward", after=check.backward_done)
    watcher.wrap(shutil, "rmtree", before=check.cleaning_up)
    if torch.distributed.is_available():
        watcher.wrap(torch.distributed, "destroy_process_group", before=check.cleaning_up)
    call_after(current_session().settings.plan["steps"], watcher.guard(check.stepped_enough))
    watcher.subscribe(events.error_recorded, check.failed)
    watcher.at_end(check.ending)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=watcher.guard(check.forked))
