"""`check`: learn the model's limits from the job's first steps, then test every sample."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ...core import events, optimizers
from ...core.own_code import site_of
from ...core.side_table import SideTable
from ...core.watcher import Watcher
from ..trial_end import finish
from .batch_tracing import BatchTracer, tag_batch
from .limit_learning import LimitLearner
from .loaders import CheckedLoader, CheckedLoaders, build_evaluation_loaders

# A job may accumulate gradients for long, or never step. Without an optimizer a pass is a step.
MAX_PASSES_A_STEP = 32
TIMING_WATCHERS = ("pace", "waste", "memory")  # these would take the scan for a slow step


def install(watcher: Watcher) -> None:
    Check(watcher)


class Check:
    def __init__(self, watcher: Watcher) -> None:
        self._session, self._plan = watcher.session, watcher.session.settings.plan
        self._loaders = CheckedLoaders()
        self._by_iterator: SideTable[CheckedLoader] = SideTable()
        self._learner = LimitLearner()
        self._tracer = BatchTracer(self._learner.see)
        self._passes = 0
        self._scanned = self._in_epoch = self._has_stepped = False
        watcher.subscribe(events.loader_built, self._loader_built)
        watcher.subscribe(events.iterator_built, self._iterator_built)
        watcher.subscribe(events.batch_requested, self._batch_requested)
        watcher.subscribe(events.batch_returned, self._batch_returned)
        watcher.subscribe(events.batch_failed, self._batch_failed)
        watcher.subscribe(events.backward_finished, self._backward_finished)
        watcher.subscribe(events.error_recorded, self._error_recorded)
        watcher.subscribe(events.forked, self._forked)
        watcher.wrap(shutil, "rmtree", before=self._cleaning_up)
        if torch.distributed.is_available():
            watcher.wrap(torch.distributed, "destroy_process_group", before=self._cleaning_up)
        watcher.after(self._plan["steps"], self._stepped_enough)
        watcher.at_end(self._ending)

    @property
    def _is_active(self) -> bool:
        return not self._scanned and get_worker_info() is None

    def _loader_built(self, data_loader: Any) -> None:
        if self._is_active:
            self._loaders.built(data_loader)

    def _iterator_built(self, iterator: object, data_loader: Any) -> None:
        if self._is_active and not self._tracer.paused:  # else a dataset has a loader of its own
            self._by_iterator.put(iterator, self._loaders.started(data_loader))

    def _batch_requested(self, iterator: object) -> None:
        if self._is_active and (loader := self._by_iterator.get(iterator)):
            self._tracer.paused = True
            loader.fetched_at = loader.fetched_at or site_of(sys._getframe())

    def _batch_returned(self, iterator: object, data: Any) -> None:
        if self._is_active and (loader := self._by_iterator.get(iterator)):
            loader.delivered += 1
            self._learner.latest, self._in_epoch = loader, True
            tag_batch(loader, data)
            self._tracer.paused = False
            self._tracer.start()

    def _batch_failed(self, iterator: object, _: BaseException) -> None:
        if self._by_iterator.get(iterator):
            self._tracer.paused = self._in_epoch = False

    def _backward_finished(self, losses: Sequence[torch.Tensor], _: bool) -> None:
        if torch._C._current_graph_task_id() == -1:  # not a checkpoint's inner pass
            self._passes += 1
            self._learner.trained_on(losses[0] if losses else None)
            passes_a_step = MAX_PASSES_A_STEP if optimizers.living() else 1
            if self._passes > self._plan["steps"] * passes_a_step:
                self._stepped_enough()

    def _stepped_enough(self) -> None:
        self._has_stepped = True
        self._session.finish()  # before the scan, which is no part of the job's time or memory
        self._scan(job_is_ending=False)
        finish()

    def _cleaning_up(self, *_: object) -> None:
        """The job may be about to delete its data, or to end without Python's exit handlers."""
        loaders = self._loaders.distinct() if isinstance(sys.exc_info()[1], Exception) else []
        has_loaded = self._learner.latest or any(each.fetched_at for each in loaders)
        if (self._passes and not self._in_epoch) or (loaders and has_loaded):
            self._scan(failed=bool(loaders))

    def _error_recorded(self, _: Exception, fatal: bool) -> None:
        if fatal and (self._passes or self._loaders.distinct()):
            self._scan(failed=True)

    def _ending(self) -> None:
        if not self._has_stepped and (self._passes or self._loaders.distinct()):
            self._scan(failed=hasattr(sys, "last_value"))

    def _forked(self) -> None:
        if self._learner.latest:  # else the child may be a rank
            self._scanned = True
            self._tracer.stop()

    def _scan(self, job_is_ending: bool = True, failed: bool = False) -> None:
        if not self._is_active:
            return
        from .scan import Scanner

        self._session.disable(*TIMING_WATCHERS)
        self._tracer.stop()
        build_evaluation_loaders()
        self._scanned = True
        loaders = self._loaders.distinct()
        self._learner.assign_limits(loaders)
        scanner = Scanner(self._learner.tokenizer, job_is_ending, failed)
        scanner.run(loaders, self._plan["budget"], self._plan["stream_budget"])
