"""Reads autograd graphs. No saved tensor is unpacked: that would run hooks, or a checkpoint."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Any

import torch

MIN_LEAF_NUMBER = 2**63  # the nodes that stand for parameters have the highest sequence numbers
NodeId = tuple[int, str]  # a node's sequence number and kind: it names the node without holding it

_grad_fn = torch._C.TensorBase.__dict__["grad_fn"].__get__
_saved_names: dict[str, tuple[str, ...]] = {}  # by the name of a node's class, to keep none alive


def grad_fn_of(tensor: Any) -> Any:
    try:
        node = _grad_fn(tensor)
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None
    return node if hasattr(node, "_sequence_nr") else None


def id_of(node: Any) -> NodeId:
    return node._sequence_nr(), type(node).__name__


def nodes(
    head: Any, seen: set[NodeId], after: int = -1, oldest_first: bool = False
) -> Iterator[Any]:
    """Yields the nodes that are not in `seen` and have a later sequence number than `after`."""
    direction = 1 if oldest_first else -1
    queue: list[tuple[int, NodeId, Any]] = []
    found = [head]
    while True:
        for node in found:
            node_id = id_of(node)
            if after < node_id[0] < MIN_LEAF_NUMBER and node_id not in seen:
                seen.add(node_id)
                heapq.heappush(queue, (direction * node_id[0], node_id, node))
        if not queue:
            return
        node = heapq.heappop(queue)[2]
        yield node
        found = [before for before, _ in node.next_functions if before is not None]


def leads_back(head: Any, earlier: NodeId, max_nodes: int) -> bool | None:
    """Whether this graph holds that earlier node. None if `max_nodes` nodes do not settle it."""
    seen: set[NodeId] = set()
    for count, _ in enumerate(nodes(head, seen, earlier[0] - 1, oldest_first=True)):
        if earlier in seen:
            return True
        if count > max_nodes:
            return None
    return False


def saved_tensors(node: Any) -> Iterator[Any]:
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
