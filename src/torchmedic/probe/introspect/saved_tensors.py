"""Whether a tensor that autograd has saved can be read without running a hook of the job's."""

from __future__ import annotations

from typing import Any

import torch

from ..core.session import SessionState
from ..core.watcher import Watcher

UNREAD = "this torch cannot tell which saved tensors have hooks, so checks that read them stopped"


class _Hooks(SessionState):
    may_exist = True


def watch_for_hooks(watcher: Watcher) -> None:
    """An older torch does not say which tensors have hooks. There one hook rules out all."""
    if hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        return

    def entered(*_: object) -> None:
        hooks.may_exist = True
        unwrap()
        watcher.session.writer.gap(UNREAD)

    hooks = _Hooks.current()
    unwrap = watcher.wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", before=entered)
    hooks.may_exist = False


def has_no_hook(raw: Any) -> bool:
    """`raw` is one of a node's `_raw_saved_` attributes. Checkpointing and offloading set hooks."""
    return getattr(raw, "unpack_hook", _Hooks.current().may_exist or None) is None
