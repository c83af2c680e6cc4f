"""The fixes that `--prove` applies to a job from outside."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.data import IterableDataset, dataloader, get_worker_info

from ...core import events
from ...core.watcher import Watcher

DEFAULT_PREFETCH_FACTOR = 2


def apply(watcher: Watcher, patch: dict[str, int]) -> None:
    if patch.get("no_anomaly"):
        torch.set_anomaly_enabled(False)
        watcher.wrap(torch, "set_anomaly_enabled", before=lambda args, _: (False, *args[1:]))
    if patch.get("no_printing"):
        torch._tensor_str._str = _format_shape_only  # this process is killed, never detached
    if patch.keys() & {"workers", "no_workers", "persistent"}:
        watcher.subscribe(events.iteration_starting, functools.partial(_change_loader, patch))
        watcher.wrap(dataloader._BaseDataLoaderIter, "_reset", after=_draw_seed)


def _format_shape_only(self: torch.Tensor, *, tensor_contents: object = None) -> str:
    return f"tensor(size={tuple(self.shape)})"


def _change_loader(patch: dict[str, int], loader: Any) -> None:
    if get_worker_info():
        return
    settings = loader.__dict__  # a loader refuses to have some of them set
    if patch.get("no_workers"):
        settings.update(num_workers=0, prefetch_factor=None, timeout=0, persistent_workers=False)
    more = patch.get("workers", 0) > loader.num_workers
    if more and not isinstance(loader.dataset, IterableDataset):
        prefetch = loader.prefetch_factor or DEFAULT_PREFETCH_FACTOR
        settings.update(num_workers=patch["workers"], prefetch_factor=prefetch)
    if patch.get("persistent") and loader.num_workers and not loader.persistent_workers:
        settings.update(persistent_workers=True, _torchmedic_made_persistent=True)


def _draw_seed(args: tuple[Any, ...], _: None) -> None:
    """A new iterator draws a seed for its workers. Without that draw the shuffle would change."""
    first = len(args) > 2 and args[2]
    if len(args) > 1 and not first and "_torchmedic_made_persistent" in vars(args[1]):
        torch.empty((), dtype=torch.int64).random_(generator=args[1].generator)
