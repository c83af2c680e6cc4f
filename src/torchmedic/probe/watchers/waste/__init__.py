"""Notices time that the job wastes. Only rare events are hooked; the rest is seen in samples."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from ...core.sheet import call_after
from ...core.watcher import Watcher

if TYPE_CHECKING:
    from .anomaly import Switch
    from .crews import Crews

Args = tuple[Any, ...]


def install(watcher: Watcher) -> None:
    several = dataloader._MultiProcessingDataLoaderIter

    @functools.cache
    def switch() -> Switch:
        from .anomaly import Switch

        return Switch()

    # These are made once in each process: a forked child inherits the hooks.
    @functools.cache
    def crews(_pid: int) -> Crews:
        from .crews import Crews

        return Crews()

    @functools.cache
    def keep_ledger(pid: int) -> None:
        from ...core import stack_sampler
        from .ledger import Ledger

        stack_sampler.listen(Ledger(watcher, switch(), crews(pid)))

    @functools.cache
    def time_batches(_pid: int) -> None:
        from .worker import Worker

        Worker(watcher)

    def switched(_args: Args, _: None) -> None:
        if torch.is_anomaly_enabled():
            switch().thrown(sys._getframe(1))

    def iterator_made(args: Args, _: None) -> None:
        if isinstance(args[0], several):
            crews(os.getpid()).starting(args[0])

    def fetcher_made(_args: Args, _: None) -> None:
        if (worker := get_worker_info()) and worker.id == 0:
            time_batches(os.getpid())

    def await_first_step() -> None:
        call_after(1, watcher.guard(lambda: keep_ledger(os.getpid())))

    watcher.wrap(torch.autograd.set_detect_anomaly, "__init__", after=switched)
    watcher.wrap(torch.autograd.detect_anomaly, "__enter__", after=switched)
    watcher.wrap(dataloader._BaseDataLoaderIter, "__init__", after=iterator_made)
    watcher.wrap(several, "_reset", after=lambda args, _: crews(os.getpid()).started(*args[:2]))
    watcher.wrap(fetch._BaseDatasetFetcher, "__init__", after=fetcher_made)
    await_first_step()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=watcher.guard(await_first_step))
