"""Reads autograd graphs. No saved tensor is unpacked: that would run hooks, or a checkpoint."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Any

import torch

LEAF = 2**63  # the nodes that stand for parameters have the highest sequence numbers
Mark = tuple[int, str]  # a node's sequence number and kind: it names the node without holding it

_grad_fn = torch._C.TensorBase.__dict__["grad_fn"].__get__
_saved_names: dict[str, tuple[str, ...]] = {}


def head_of(tensor: Any) -> Any:
    try:
        node = _grad_fn(tensor)
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None
    return node if hasattr(node, "_sequence_nr") else None


def mark_of(node: Any) -> Mark:
    return node._sequence_nr(), type(node).__name__


def nodes(head: Any, seen: set[Mark], after: int = -1, oldest_first: bool = False) -> Iterator[Any]:
    """Those that are not in `seen` and were made after that sequence number, newest first."""
    direction = 1 if oldest_first else -1
    queue: list[tuple[int, Mark, Any]] = []
    found = [head]
    while True:
        for node in found:
            mark = mark_of(node)
            if after < mark[0] < LEAF and mark not in seen:
                seen.add(mark)
                heapq.heappush(queue, (direction * mark[0], mark, node))
        if not queue:
            return
        node = heapq.heappop(queue)[2]
        yield node
        found = [before for before, _ in node.next_functions if before is not None]


def leads_back(head: Any, earlier: Mark, most: int) -> bool | None:
    """Whether this graph holds that earlier node. None if `most` nodes do not settle it."""
    seen: set[Mark] = set()
    for count, _ in enumerate(nodes(head, seen, earlier[0] - 1, oldest_first=True)):
        if earlier in seen:
            return True
        if count > most:
            return None
    return False


def saved(node: Any) -> Iterator[Any]:
    """What the node keeps for its backward pass: nothing once that has run without retaining."""
    kind = type(node).__name__
    if kind not in _saved_names:
        _saved_names[kind] = tuple(n for n in dir(type(node)) if n.startswith("_raw_saved_"))
    for name in _saved_names[kind]:
        try:
            raw = getattr(node, name)
            kept = [getattr(each, "data", None) for each in (raw if type(raw) is tuple else [raw])]
        except RuntimeError:  # freed
            continue
        yield from (each for each in kept if each is not None)
