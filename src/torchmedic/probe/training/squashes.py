"""A loss gets probabilities where it wants logits, or logits where it wants log-probabilities."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..sheet import own_place
from . import graph as graphs
from .census import Layer, Record
from .check import Backward, Check
from .graph import MOVES, Graph, Node, kind
from .trail import Logits

PASSED_ON = MOVES | {"UpsampleBilinear2D", "UpsampleNearest2D"}
JOINS = ("Cat", "Stack")
# A term that reaches the loss by these alone is minimised as it is.
SUMMING = MOVES | {"Add", "Mul", "Div", "Mean", "Sum"}
SQUASHES = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
RAW = ("Addmm", "Mm", "Bmm", "Convolution", "Linear", "Relu")
TAKES_LOG_PROBABILITIES = {"NllLoss": "nll", "NllLoss2D": "nll", "CtcLoss": "ctc"}
FEWEST_VALUES = 16  # fewer logits may lie in 0..1 by chance


class Misfit(NamedTuple):
    given: str
    loss: str
    made: Node
    taken: Node
    classes: int | None


class Squashes(Check):
    SHEET = "squashes"
    _read_values = False

    def before(self, backward: Backward) -> None:
        if not backward.trained and backward.follows_inputs:
            return
        for misfit in _misfits(backward):
            key = misfit.given, misfit.loss
            if key not in self.facts or self.facts[key].get("backward"):
                self._report(key, misfit, backward)
        if not (self._read_values or self.facts) and backward.graph.compiled:
            self._look_past_compiler(backward)

    def _report(self, key: object, misfit: Misfit, backward: Backward) -> None:
        fact = {"given": misfit.given, "loss": misfit.loss, "classes": misfit.classes}
        found: Record = {**self.facts.get(key, {}), **fact, "backward": own_place(backward.site)}
        if trail := backward.trail:
            layer = self.census.layers.get(trail.module_of(misfit.made) or 0)
            found["layer"] = layer and layer.record()
            found["made"] = own_place(trail.site_of(misfit.made))
            found["taken"] = own_place(trail.site_of(misfit.taken))
        if trail or not self.trace(key):
            found["taken"] = found.get("taken") or found["backward"]
            found["backward"] = None
        self.state(key, found, ring=not found["backward"])

    def _look_past_compiler(self, backward: Backward) -> None:
        """A compiled model is one node. If it may end in a squash, read what the loss gets."""
        models = self.census.models_of(backward.trained)
        suspects = [layer for model in models if (layer := _may_squash(model))]
        takers = backward.graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits")
        edges = (graphs.source(node.next_functions[0])[0] for node in takers)
        fed = any(node is not None and kind(node) in graphs.COMPILED for node in edges)
        if suspects and fed and not backward.trail and self.trace("compiled"):
            self.inspector.wants_logits = True
            return
        self._read_values, self.inspector.wants_logits = True, False
        for logits in backward.trail.logits if backward.trail and suspects else ():
            if given := _squash_in(logits):
                classes = logits.rows.shape[1] if logits.loss != "binary" else None
                fact = {"given": given, "loss": logits.loss, "classes": classes}
                places = {"layer": suspects[0].record(), "taken": own_place(logits.site)}
                self.state("compiled", {**fact, **places})


def _misfits(backward: Backward) -> Iterator[Misfit]:
    graph = backward.graph
    for node in graph.of("LogSoftmax", "Logsumexp", "BinaryCrossEntropyWithLogits"):
        made = _maker(node)
        given = SQUASHES.get(kind(made)) if made is not None else None
        if kind(node) == "BinaryCrossEntropyWithLogits" and given:
            yield Misfit(given, "binary", made, node, None)
        elif given and _normalises_again(graph, made, node):
            yield Misfit(given, "cross-entropy", made, node, _classes(node))
    for node in () if backward.follows_inputs else graph.of(*TAKES_LOG_PROBABILITIES):
        made = _maker(node)
        given = _given_by(made) if made is not None else None
        if given and _is_minimised_alone(graph, made, node):
            yield Misfit(given, TAKES_LOG_PROBABILITIES[kind(node)], made, node, None)


def _maker(node: Node) -> Node:
    """None for a join of unlike parts: a detector's head squashes some, and a loss picks others."""
    makers, waiting, seen = [], [node.next_functions[0]], set()
    while waiting:
        made = graphs.source(waiting.pop(), PASSED_ON)[0]
        if made is None or made in seen:
            continue
        seen.add(made)
        if kind(made) in JOINS:
            waiting += reversed(graphs.inputs(made))
        else:
            makers.append(made)
    return makers[0] if len(set(map(_given_by, makers))) == 1 else None


def _given_by(node: Node) -> str | None:
    return "logits" if _is_raw(node) else SQUASHES.get(kind(node))


def _is_raw(node: Node) -> bool:
    if kind(node) == "Add":  # a linear layer adds its bias apart when the input is strided
        sources = [graphs.source(edge)[0] for edge in graphs.inputs(node)]
        return sorted(map(kind, sources)) == ["AccumulateGrad", "Mm"]
    return kind(node) in RAW


def _dimension(node: Node) -> int | None:
    """The one that the node normalises."""
    sizes, given = graphs.shape(node.next_functions[0]), node._saved_dim
    given = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if not (sizes and isinstance(given, int)):
        return None
    return (given - (given >> 63 << 64 if given > 0 else 0)) % len(sizes)  # -1 comes unsigned


def _classes(node: Node) -> int | None:
    dimension = _dimension(node)
    return None if dimension is None else graphs.shape(node.next_functions[0])[dimension]


def _normalises_again(graph: Graph, made: Node, node: Node) -> bool:
    if kind(node) == "Logsumexp":  # as `Categorical(logits=...)` does; alone it is a soft maximum
        subtracted = all(kind(user) == "Sub" for user in graph.users[node])
        if not (subtracted and kind(made) == "Softmax"):
            return False
    if kind(made) == "Sigmoid":
        return True
    if node.next_functions[0][0] is made:  # over rows and then columns is another matter
        return _dimension(made) == _dimension(node)
    return _classes(made) == _classes(node)


def _is_minimised_alone(graph: Graph, made: Node, node: Node) -> bool:
    """`nll_loss` also serves to pick the target's entry, in a loss that is written by hand."""
    path = graph.onward(made) or []
    later = path[path.index(node) + 1 :] if node in path else None
    return later is not None and all(kind(each) in SUMMING for each in later)


def _may_squash(model: Layer) -> Layer | None:
    last = model.members[-1]
    if last.kind in SQUASHES:
        return last
    code = getattr(getattr(type(model.module), "forward", None), "__code__", None)
    return model if code and {"softmax", "sigmoid"} & set(code.co_names) else None


def _squash_in(logits: Logits) -> str | None:
    rows = logits.rows.float()
    if rows.numel() < FEWEST_VALUES or not 0 <= rows.min() < rows.max() <= 1:
        return None
    sums = rows.sum(1) if rows.dim() > 1 and rows.shape[1] > 1 else None
    if sums is not None and torch.allclose(sums, torch.ones_like(sums), atol=0.01):
        return "softmax"
    # A fresh layer's logits can all be small and positive. A fresh sigmoid gives about a half.
    return "sigmoid" if logits.loss == "binary" and abs(rows.mean() - 0.5) < 0.05 else None
