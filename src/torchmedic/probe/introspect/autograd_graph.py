"""Reads the autograd graph of a loss, before the backward pass frees it."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .saved_tensors import has_no_hook
from .shards import StandIns

Node = Any
Edge = tuple[Node, int]  # a node, and which of its forward outputs
MAX_NODES = 50_000  # an unrolled recurrence can have millions

# These move values about and leave them as they are.
DATA_MOVES = frozenset(
    ("View", "UnsafeView", "ReshapeAlias", "Alias", "Clone", "ToCopy", "Squeeze", "Unsqueeze")
) | {"Transpose", "T", "Permute", "Slice", "Select", "Index", "IndexSelect", "MaskedSelect"}
# These hand on their k-th input as their k-th output.
_PASS_THROUGH = ("_DDPSink", "BackwardHookFunction", "RegisterPostBackwardFunction")
COMPILED = ("CompiledFunction", "torch::jit", "CppFunction")


@functools.cache
def _kind(name: str) -> str:
    return name.rstrip("0123456789_").replace("Backward", "")


def kind(node: Node) -> str:
    """The operation's name, such as "Addmm" for AddmmBackward0."""
    return _kind(type(node).__name__)


def inputs(node: Node) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def weight(node: Node) -> Any:
    """The tensor that gets this node's gradient in the end, if the node is a leaf's."""
    return StandIns.current().weight_of(getattr(node, "variable", None))


def shape(edge: Edge) -> tuple[int, ...]:
    try:
        return tuple(map(int, edge[0]._input_metadata[edge[1]].shape))
    except (AttributeError, IndexError, RuntimeError, TypeError):  # nested, or an old torch
        return ()


def dtype(node: Node) -> torch.dtype | None:
    described = getattr(node, "_input_metadata", ())  # torch 2.4 has none
    return next((getattr(each, "dtype", None) for each in described), None)


def constant_factor(node: Node) -> torch.Tensor | None:
    """The factor of a product that needs no gradient.

    It is None where unpacking it would run the job's hooks, as under checkpointing.
    """
    name = "self" if node.next_functions[0][0] is None else "other"
    with contextlib.suppress(AttributeError, RuntimeError):
        if has_no_hook(getattr(node, f"_raw_saved_{name}")):
            found: torch.Tensor | None = getattr(node, f"_saved_{name}")
            return found
    return None


def source(edge: Edge, through: Iterable[str] = DATA_MOVES) -> Edge:
    """Go back to the operation that computed these values."""
    while edge[0] is not None:
        node, output = edge
        if kind(node) in _PASS_THROUGH and output < len(node.next_functions):
            edge = node.next_functions[output]
        elif kind(node) in through and inputs(node):
            edge = inputs(node)[0]
        else:
            break
    return edge


def ancestors(node: Node) -> Iterator[Node]:
    """Yield what the node's value was computed from, the nearest first."""
    seen, waiting = {node}, deque([node])
    while waiting:
        for earlier, _ in inputs(waiting.popleft()):
            if earlier not in seen:
                yield earlier
                seen.add(earlier)
                waiting.append(earlier)


class Graph:
    def __init__(self, losses: Iterable[Any]) -> None:
        starts = (getattr(loss, "grad_fn", None) for loss in losses)
        self.roots: list[Node] = [node for node in starts if node is not None]
        self.users: dict[Node, list[Node]] = {root: [] for root in self.roots}  # of its result
        self.leaves: dict[int, torch.Tensor] = {}  # by id
        self.leaf_nodes: dict[int, Node] = {}
        self._by_type: dict[type, list[Node]] = {}
        users, waiting = self.users, list(self.users)
        while waiting and len(users) < MAX_NODES:
            node = waiting.pop()
            self._by_type.setdefault(type(node), []).append(node)
            for earlier, _ in node.next_functions:
                if earlier in users:
                    users[earlier].append(node)
                elif earlier is not None:
                    users[earlier] = [node]
                    waiting.append(earlier)
        self.is_whole = not waiting
        for node in self.of("AccumulateGrad"):
            leaf = weight(node)
            self.leaves[id(leaf)], self.leaf_nodes[id(leaf)] = leaf, node

    def of(self, *kinds: str) -> Iterator[Node]:
        for made, nodes in self._by_type.items():
            if _kind(made.__name__) in kinds:
                yield from nodes

    @property
    def compiled(self) -> bool:
        return any(self.of(*COMPILED))

    def path_to_loss(self, node: Node) -> list[Node] | None:
        """The operations from this one to the loss, if nothing else uses any of their results."""
        path = []
        while users := set(self.users[node]):
            if len(users) > 1:
                return None
            path.append(node := users.pop())
        return path

    def computed_from(self, nodes: Iterable[Node]) -> set[Node]:
        found, waiting = set(), list(nodes)
        while waiting:
            for user in self.users[waiting.pop()]:
                if user not in found:
                    found.add(user)
                    waiting.append(user)
        return found

    def operation_on(self, leaf: int) -> Node:
        """The operation that applies this weight."""
        node = self.leaf_nodes[leaf]
        while self.users[node]:
            node = self.users[node][0]
            if kind(node) not in DATA_MOVES:
                break
        return node
