"""Measures which parts of an input an output depends on, from the graph that the job has made.

A forward pass of our own would run the job's code, and `autograd.grad` would run its hooks. So
the graph's nodes are called one by one: that runs no hook, frees nothing and sets no `.grad`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...introspect import autograd_graph
from ...introspect.autograd_graph import Graph, Node, kind
from ...introspect.saved_tensors import has_no_hook

MAX_NODES = 6000
_SAVED_INPUTS = ("_saved_indices", "_saved_input", "_saved_mat1", "_saved_self")
_FIRST_LAYERS = ("Embedding", "Convolution", "Addmm", "Mm", "MkldnnRnnLayer", "CudnnRnn")


def plain_graph(output: Tensor) -> Graph | None:
    """The output's graph, unless calling it would run Python, a collective or compiled code."""
    graph = Graph([output])
    if not graph.roots or not graph.is_whole or len(graph.users) > MAX_NODES or graph.compiled:
        return None
    if not hasattr(graph.roots[0], "_input_metadata"):  # torch 2.4's nodes give no shapes
        return None
    saved: dict[type, list[str]] = {}
    for node in graph.users:
        made = type(node)
        if made not in saved:
            if made.__module__ != "builtins" or made.__name__ == "CopySlices":
                return None
            saved[made] = [name for name in vars(made) if name.startswith("_raw_saved_")]
        for held in (getattr(node, name) for name in saved[made]):
            if not all(map(has_no_hook, held if isinstance(held, tuple) else (held,))):
                return None
    return graph


def readers(graph: Graph, given: Tensor) -> list[Node]:
    """The layers that read this input as it is."""

    def is_given(saved: Any) -> bool:
        if not isinstance(saved, Tensor) or saved.layout != torch.strided:
            return False
        alike = (saved.numel(), saved.dtype, saved.device) == (
            given.numel(),
            given.dtype,
            given.device,
        )
        return alike and torch.equal(saved.reshape(given.shape), given)

    layers = graph.of(*_FIRST_LAYERS)
    return [n for n in layers if any(is_given(getattr(n, name, None)) for name in _SAVED_INPUTS)]


def gradient_at(reader: Node, graph: Graph, output: Tensor, part: Any) -> Tensor | None:
    """The gradient of `output[part]` with respect to what `reader` computes, BatchNorm aside."""
    seed = torch.zeros_like(output)
    chosen = seed[part]
    # Unequal weights, since the sum of a softmax or of a normalised row is a constant.
    weights = torch.arange(1, chosen.numel() + 1, device=seed.device).sin()
    chosen.copy_(weights.reshape(chosen.shape))
    between = graph.computed_from([reader]) | {reader}
    waiting = {node: len(graph.users[node]) for node in between}
    arrived: dict[Node, dict[int, Tensor]] = {graph.roots[0]: {output.output_nr: seed}}
    ready = [graph.roots[0]]
    while ready:
        node = ready.pop()
        given = arrived.pop(node, {})
        if node is reader:
            return given.get(0, next(iter(given.values()), None))
        results = _call(node, given)
        for number, (earlier, slot) in enumerate(node.next_functions):
            if earlier not in between:
                continue
            if number < len(results) and (result := results[number]) is not None:
                shape = autograd_graph.shape((earlier, slot))
                result = result.sum_to_size(shape).to(earlier._input_metadata[slot].dtype)
                sums = arrived.setdefault(earlier, {})
                sums[slot] = sums[slot] + result if slot in sums else result
            waiting[earlier] -= 1
            if not waiting[earlier]:
                ready.append(earlier)
    return None


def _call(node: Node, given: dict[int, Tensor]) -> tuple[Tensor | None, ...]:
    if not given or "BatchNorm" in kind(node):  # which mixes samples by design
        return (given.get(0),)
    results = node(*map(given.get, range(len(node._input_metadata))))
    return results if isinstance(results, tuple) else (results,)


def reached(gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Which of the leading positions have a gradient beyond rounding, as an FFT's would be."""
    sizes = gradient.reshape(*shape, -1).abs().amax(-1).float().cpu()
    return sizes > max(1e-5, 10 * torch.finfo(gradient.dtype).eps) * sizes.max()
