"""Recognises a hand-written squared error, absolute error or cross-entropy by its graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...introspect import autograd_graph as graph
from ...introspect.readings import readable, saved
from ...introspect.saved_tensors import has_no_hook
from .loss_terms import number_of

MAX_COPIED_VALUES = 2**16  # of a model's output
ROUNDING = 0.02  # of a sum of probabilities in half precision
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "ToCopy", "Clone")
_REDUCTIONS = (*_RESHAPES, "Mean", "Sum", "Neg", "Div", "Sqrt")


class Output(NamedTuple):
    """A copy of what a model returned: a subtraction does not save its operands."""

    node: int
    is_scalar: bool
    values: Tensor | None  # unless there are too many


class WrittenLoss(NamedTuple):
    """As if the job had called this function of `torch.nn.functional`."""

    name: str
    arguments: dict[str, Any]
    result: Tensor | None = None

    @property
    def may_be_weighted(self) -> bool:
        """Only the values tell soft targets from a policy's advantages."""
        return self.name == "cross_entropy" and self.result is None


def copy_of(output: Any) -> Output | None:
    values = readable(output)
    if values is None or output.grad_fn is None:
        return None
    node = graph.source((output.grad_fn, output.output_nr), _RESHAPES)[0]
    copy = values.clone() if values.numel() <= MAX_COPIED_VALUES else None
    return None if node is None else Output(number_of(node), not values.ndim, copy)


def is_sum_of(loss: Any, output: Output | None) -> bool:
    """A model that returns a scalar may be returning its loss."""
    node = graph.source((loss.grad_fn, 0), _REDUCTIONS)[0]
    return bool(node and output and number_of(node) == output.node and not output.is_scalar)


def written_loss(loss: Any, output: Output | None) -> WrittenLoss | None:
    """The loss must be a plain mean or sum of one of them."""
    node = graph.source((loss.grad_fn, 0), _REDUCTIONS)[0]
    if node is None or len(graph.inputs(node)) != 1:
        return None
    kind, below = graph.kind(node), graph.source(graph.inputs(node)[0], _RESHAPES)[0]
    if kind in ("Gather", "Index") and graph.kind(below) == "LogSoftmax":
        return _cross_entropy(node, below)
    if kind == "Mul" and graph.kind(below) == "LogSoftmax":
        return _soft_cross_entropy(node, below)
    is_square = kind == "Pow" and getattr(node, "_saved_exponent", None) == 2
    if not (is_square or kind == "Abs") or graph.kind(below) != "Sub" or output is None:
        return None
    errors, operands = saved(node, "self"), graph.inputs(below)
    if errors is None or output.values is None or errors.numel() != output.values.numel():
        return None
    if len(operands) != 1:
        return None
    predicting = graph.source(operands[0], _RESHAPES)[0]
    if predicting is None or number_of(predicting) != output.node:
        return None
    prediction = output.values.reshape(errors.shape).to(errors.dtype)
    target = prediction + errors if below.next_functions[0][0] is None else prediction - errors
    name = "mse_loss" if is_square else "l1_loss"
    return WrittenLoss(name, {"input": prediction, "target": target})


def _soft_cross_entropy(product: graph.Node, log_softmax: graph.Node) -> WrittenLoss | None:
    """`targets * log_probs`. Rows that are no distributions become NaN, and so give no sample."""
    scores, target = saved(log_softmax, "result"), readable(graph.constant_factor(product))
    if scores is None or target is None or scores.ndim != 2 or target.shape != scores.shape:
        return None
    if log_softmax._saved_dim not in (1, -1, 2**64 - 1) or target.numel() > MAX_COPIED_VALUES:
        return None
    target = target.float()
    target = target.where((target.sum(1, keepdim=True) - 1).abs() < ROUNDING, torch.nan)
    return WrittenLoss("cross_entropy", {"input": scores, "target": target})


def _cross_entropy(picking: graph.Node, log_softmax: graph.Node) -> WrittenLoss | None:
    """`log_probs.gather(-1, targets)` or `log_probs[range(n), targets]`."""
    scores = saved(log_softmax, "result")
    if scores is None or scores.ndim < 2:
        return None
    if graph.kind(picking) == "Gather":
        target = saved(picking, "index")
    else:
        raw = getattr(picking, "_raw_saved_indices", ())
        is_plain = len(raw) == 2 and all(map(has_no_hook, raw))
        target = readable(picking._saved_indices[1]) if is_plain else None
    is_last_axis = log_softmax._saved_dim in (scores.ndim - 1, -1, 2**64 - 1)
    scores = scores.flatten(0, -2)
    if target is None or target.dtype != torch.long or target.numel() != len(scores):
        return None
    if not is_last_axis or target.device != scores.device:
        return None
    target = target.reshape(-1) % scores.shape[1]
    given = {"input": scores, "target": target, "ignore_index": -100, "reduction": "mean"}
    return WrittenLoss("cross_entropy", given, -scores.gather(1, target[:, None]).mean())
