"""Finds a loss that gets probabilities or a ReLU's output for logits, or logits for their log."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ....core.own_code import frame_at
from ....introspect import autograd_graph as graphs
from ....introspect.autograd_graph import DATA_MOVES, Graph, Node, kind
from ....introspect.forward_passes import LossCall, loss_computed
from ....introspect.module_tree import ModuleNode
from ....introspect.readings import readable, saved
from ....schema.training import LossInput, LossKind, WrongLossInput
from ..check import MAX_FACTS, Check
from ..forward_trace import ForwardTrace, LogitRows
from ..inspection import Backward, InspectionState

PASSED_ON = DATA_MOVES | {"UpsampleBilinear2D", "UpsampleNearest2D"}
JOINS = ("Cat", "Stack")
# A term that reaches the loss by these alone is minimised as it is.
SUMMING = DATA_MOVES | {"Add", "Mul", "Div", "Mean", "Sum"}
TO_PROBABILITIES: dict[str, LossInput] = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
GIVE_LOGITS = ("Addmm", "Mm", "Bmm", "Convolution", "Linear", "Relu")
TAKES_LOG_PROBABILITIES: dict[str, LossKind] = {
    "NllLoss": "nll",
    "NllLoss2D": "nll",
    "CtcLoss": "ctc",
}
MIN_VALUES = 16  # fewer logits may lie in 0..1 by chance
MIN_STEPS = 100  # until then a ReLU on the logits may yet let every class through
MIN_ROWS, MIN_DEAD = 16, 0.05  # the second is a share of the rows


class WrongInput(NamedTuple):
    given: LossInput
    loss: LossKind
    made: Node  # that computed the values
    taken: Node  # the loss
    classes: int | None
    dead: float = 0.0


class WrongLossInputCheck(Check[WrongLossInput]):
    def __init__(self, inspection: InspectionState) -> None:
        super().__init__(inspection)
        self._decided: set[object] = set()
        self.watcher.subscribe(loss_computed, self._loss_computed)

    def _loss_computed(self, call: LossCall) -> None:
        """An evaluation has no graph, so its values are read, once for each line."""
        if call.name != "nll_loss" or call.with_gradients or call.site in self._decided:
            return
        self._decided.add(call.site)
        given, result = readable(call.arguments["input"]), readable(call.result)
        is_reported = any(each.loss == "nll" for each in self.facts.values())
        if given is None or result is None or result.ndim or is_reported:
            return
        if result < 0 and given.min() < 0:  # log-probabilities cannot give a negative loss
            fact = WrongLossInput(origin=self.origin(None), given="logits", loss="nll")
            self.report(call.site, replace(fact, taken=frame_at(call.site), evaluated=True))

    def before_backward(self, backward: Backward) -> None:
        if not backward.trained and backward.reaches_inputs:
            return
        found = list(itertools.islice(_wrong_inputs(backward, self.progress.steps), MAX_FACTS))
        key = backward.loss_key, len(found)
        if key in self._decided:
            return
        if not found:
            if backward.graph.compiled:
                self._check_compiled(backward, key)
        elif not backward.trace and self.try_to_trace(key):
            if key not in self.facts:  # the job may end before the lines are known
                fact = replace(self._fact(found[0], backward), backward=frame_at(backward.site))
                self.report(key, fact, notify=False)
        else:
            self._decided.add(key)
            self.withdraw(key)
            for wrong in found:
                self._report_with_lines(wrong, backward)

    def _fact(self, wrong: WrongInput, backward: Backward) -> WrongLossInput:
        given, loss, made, _, classes, dead = wrong
        origin = self.origin(backward.optimizer_behind(made))
        return WrongLossInput(origin=origin, given=given, loss=loss, classes=classes, dead=dead)

    def _report_with_lines(self, wrong: WrongInput, backward: Backward) -> None:
        trace = backward.trace or ForwardTrace()
        layer = self.tree.nodes.get(trace.module_of(wrong.made) or 0)
        made, taken = trace.site_of(wrong.made), trace.site_of(wrong.taken) or backward.site
        cause: object = (wrong.given != "logits" and made) or (taken, wrong.given, wrong.loss)
        if layer and layer.kind in TO_PROBABILITIES:
            cause = layer.definition
        if cause not in self.facts:
            fact = replace(self._fact(wrong, backward), made=frame_at(made), taken=frame_at(taken))
            self.report(cause, replace(fact, layer=layer.layer() if layer else None))

    def _check_compiled(self, backward: Backward, key: object) -> None:
        """A compiled model is one node. If it may give probabilities, read what the loss gets."""
        models = self.tree.models_of(backward.trained)
        suspects = [layer for model in models if (layer := _final_activation(model))]
        losses = backward.graph.of("LogSoftmax", "BinaryCrossEntropyWithLogits")
        edges = (graphs.source(node.next_functions[0])[0] for node in losses)
        is_direct = any(node is not None and kind(node) in graphs.COMPILED for node in edges)
        if suspects and is_direct and not backward.trace and self.try_to_trace(key):
            self.inspection.wants_logits = True
            return
        self._decided.add(key)
        for logits in backward.trace.logits if backward.trace and suspects else ():
            if given := _activation_behind(logits):
                fact = WrongLossInput(
                    origin=self.origin(backward.optimizer_behind(backward.graph.roots[0])),
                    given=given,
                    loss=logits.loss,
                    classes=logits.rows.shape[1] if logits.loss != "binary" else None,
                    layer=suspects[0].layer(),
                    taken=frame_at(logits.site),
                )
                self.report(suspects[0].definition, fact)


def _wrong_inputs(backward: Backward, steps: int) -> Iterator[WrongInput]:
    graph = backward.graph
    for node in graph.of("LogSoftmax", "Logsumexp", "BinaryCrossEntropyWithLogits"):
        made = _producer(node)
        given = TO_PROBABILITIES.get(kind(made)) if made is not None else None
        if kind(node) == "BinaryCrossEntropyWithLogits" and given:
            yield WrongInput(given, "binary", made, node, None)
        elif given and _normalises_again(graph, made, node):
            yield WrongInput(given, "cross-entropy", made, node, _classes(node))
        elif made is None or kind(made) != "Relu":
            continue
        elif kind(node) == "BinaryCrossEntropyWithLogits":
            yield WrongInput("relu", "binary", made, node, None)
        elif steps >= MIN_STEPS and (dead := _dead_targets(graph, made, node)) >= MIN_DEAD:
            yield WrongInput("relu", "cross-entropy", made, node, None, dead)
    for node in () if backward.reaches_inputs else graph.of(*TAKES_LOG_PROBABILITIES):
        made = _producer(node)
        given = _given_by(made) if made is not None else None
        if given and _is_minimised_alone(graph, made, node):
            yield WrongInput(given, TAKES_LOG_PROBABILITIES[kind(node)], made, node, None)


def _dead_targets(graph: Graph, relu: Node, node: Node) -> float:
    """The share of the rows whose target's logit is 0 in the whole batch."""
    loss = next((user for user in graph.users[node] if kind(user) == "NllLoss"), None)
    if loss is None or node.next_functions[0][0] is not relu:
        return 0.0
    logits, target = saved(relu, "result"), saved(loss, "target")
    if logits is None or target is None or logits.ndim != 2 or len(logits) < MIN_ROWS:
        return 0.0
    if logits.shape[:1] != target.shape:
        return 0.0
    dead = (logits.amax(0) == 0).nonzero()
    return float((torch.isin(target, dead) & (target != loss._saved_ignore_index)).float().mean())


def _producer(node: Node) -> Node:
    """The node that computed its input.

    None for a join of unlike parts: a detector's head may activate only some of them.
    """
    producers, waiting, seen = [], [node.next_functions[0]], set()
    while waiting:
        made = graphs.source(waiting.pop(), PASSED_ON)[0]
        if made is None or made in seen:
            continue
        seen.add(made)
        if kind(made) in JOINS:
            waiting += reversed(graphs.inputs(made))
        else:
            producers.append(made)
    return producers[0] if len(set(map(_given_by, producers))) == 1 else None


def _given_by(node: Node) -> LossInput | None:
    return "logits" if _gives_logits(node) else TO_PROBABILITIES.get(kind(node))


def _gives_logits(node: Node) -> bool:
    if kind(node) == "Add":  # a linear layer adds its bias apart when the input is strided
        sources = [graphs.source(edge)[0] for edge in graphs.inputs(node)]
        return sorted(map(kind, sources)) == ["AccumulateGrad", "Mm"]
    return kind(node) in GIVE_LOGITS


def _dimension(node: Node) -> int | None:
    """The dimension that the node normalises."""
    sizes, given = graphs.shape(node.next_functions[0]), node._saved_dim
    given = given[0] if isinstance(given, tuple) and len(given) == 1 else given
    if not isinstance(given, int):
        return None
    axes = len(sizes) or 2  # torch 2.4 gives no shapes, and most logits are a table
    return (given - (given >> 63 << 64 if given > 0 else 0)) % axes  # -1 comes unsigned


def _classes(node: Node) -> int | None:
    dimension, sizes = _dimension(node), graphs.shape(node.next_functions[0])
    return sizes[dimension] if sizes and dimension is not None else None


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
    path = graph.path_to_loss(made) or []
    later = path[path.index(node) + 1 :] if node in path else None
    return later is not None and all(kind(each) in SUMMING for each in later)


def _final_activation(model: ModuleNode) -> ModuleNode | None:
    """A last softmax or sigmoid layer, or the model itself if its `forward` calls one."""
    last = model.members[-1]
    if last.kind in TO_PROBABILITIES:
        return last
    code = getattr(getattr(type(model.module), "forward", None), "__code__", None)
    return model if code and {"softmax", "sigmoid"} & set(code.co_names) else None


def _activation_behind(logits: LogitRows) -> LossInput | None:
    rows = logits.rows.float()
    if rows.numel() < MIN_VALUES or not 0 <= rows.min() < rows.max() <= 1:
        return None
    sums = rows.sum(1) if rows.dim() > 1 and rows.shape[1] > 1 else None
    if sums is not None and torch.allclose(sums, torch.ones_like(sums), atol=0.01):
        return "softmax"
    # A fresh layer's logits can all be small and positive. A fresh sigmoid gives about a half.
    return "sigmoid" if logits.loss == "binary" and abs(rows.mean() - 0.5) < 0.05 else None
