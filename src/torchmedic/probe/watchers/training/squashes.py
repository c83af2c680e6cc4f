"""A loss gets probabilities where it wants logits, or logits where it wants log-probabilities."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...core.own_code import frame_at
from ...introspect import autograd_graph as graphs
from ...introspect.autograd_graph import MOVES, Graph, Node, kind
from .census import Layer, Record
from .check import MAX_FACTS, Backward, Check
from .trail import Logits, Trail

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

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._settled: set[object] = set()

    def before(self, backward: Backward) -> None:
        if not backward.trained and backward.follows_inputs:
            return
        misfits = list(itertools.islice(_misfits(backward), MAX_FACTS))
        suspicion = backward.loss, len(misfits)
        if suspicion in self._settled:
            return
        if not misfits:
            if backward.graph.compiled:
                self._look_past_compiler(backward, suspicion)
        elif not backward.trail and self.trace(suspicion):
            if suspicion not in self.facts:  # the job may end before the lines are known
                self.state(suspicion, self._fact(misfits[0], backward), ring=False)
        else:
            self._settled.add(suspicion)
            self.withdraw(suspicion)
            for misfit in misfits:
                self._report(misfit, backward)

    def _fact(self, misfit: Misfit, backward: Backward) -> Record:
        return {
            "origin": self.origin(backward.optimizer_behind(misfit.made)),
            "given": misfit.given,
            "loss": misfit.loss,
            "classes": misfit.classes,
            "backward": frame_at(backward.site),
        }

    def _report(self, misfit: Misfit, backward: Backward) -> None:
        trail = backward.trail or Trail()
        layer = self.census.layers.get(trail.module_of(misfit.made) or 0)
        made, taken = trail.site_of(misfit.made), trail.site_of(misfit.taken) or backward.site
        cause: object = (misfit.given != "logits" and made) or (taken, misfit.given, misfit.loss)
        if layer and layer.kind in SQUASHES:
            cause = layer.definition
        if cause not in self.facts:
            places = {"made": frame_at(made), "taken": frame_at(taken), "backward": None}
            fact = {**self._fact(misfit, backward), **places, "layer": layer and layer.record()}
            self.state(cause, fact)

    def _look_past_compiler(self, backward: Backward, suspicion: object) -> None:
        """A compiled model is one node. If it may end in a squash, read what the loss gets."""
        models = self.census.models_of(backward.trained)
        suspects = [layer for model in models if (layer := _may_squash(model))]
        takers = backward.graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits")
        edges = (graphs.source(node.next_functions[0])[0] for node in takers)
        fed = any(node is not None and kind(node) in graphs.COMPILED for node in edges)
        if suspects and fed and not backward.trail and self.trace(suspicion):
            self.inspector.wants_logits = True
            return
        self._settled.add(suspicion)
        for logits in backward.trail.logits if backward.trail and suspects else ():
            if given := _squash_in(logits):
                classes = logits.rows.shape[1] if logits.loss != "binary" else None
                fact = {"given": given, "loss": logits.loss, "classes": classes}
                places = {"layer": suspects[0].record(), "taken": frame_at(logits.site)}
                origin = self.origin(backward.optimizer_behind(backward.graph.roots[0]))
                self.state(suspects[0].definition, {"origin": origin, **fact, **places})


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
