"""Notices samples that reach the job more than once. It looks at early batches only."""

from __future__ import annotations

import functools
import multiprocessing
import os
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import fetch

from ...core.session import current_session
from ...core.watcher import Watcher

Args = tuple[Any, ...]


def install(watcher: Watcher) -> None:
    @functools.cache
    def epochs(_pid: int) -> Any:
        from .epochs import Epochs

        return Epochs(watcher)

    @functools.cache
    def follow_inputs(_pid: int) -> None:
        from .inputs import Inputs

        Inputs(watcher)

    def beginning(args: Args, _: object) -> None:
        if _has_several_readers(args[0]):
            epochs(os.getpid()).beginning(args[0])

    def began(args: Args, iterator: object) -> None:
        if _has_several_readers(args[0]):
            epochs(os.getpid()).began(args[0], iterator)

    def fetcher_made(args: Args, _: None) -> None:
        if get_worker_info() and (parent := multiprocessing.parent_process()):
            from .files import WANTED

            if os.path.exists(current_session().writer.path(WANTED, parent.pid)):
                from .generators import follow

                follow(watcher, args[0])

    watcher.wrap(DataLoader, "__iter__", before=beginning, after=began)
    watcher.wrap(fetch._BaseDatasetFetcher, "__init__", after=fetcher_made)
    if torch.distributed.is_available():
        wrapper = torch.nn.parallel.DistributedDataParallel
        watcher.wrap(wrapper, "__init__", after=lambda *_: follow_inputs(os.getpid()))


def _has_several_readers(loader: Any) -> bool:
    """One worker counts: each epoch starts a new one."""
    is_stream = isinstance(loader.dataset, IterableDataset)
    return bool(loader.num_workers or (is_stream and current_session().progress.world() > 1))
