"""Gradients are clipped while they are still scaled, or computed in float16 with no scale."""

from __future__ import annotations

from typing import Any

import torch

from ...core.own_code import Site, frame_at
from ...introspect import autograd_graph as graphs
from . import scalers
from .census import Record
from .check import Backward, Check, Step
from .trail import Scaling

PRODUCTS = ("Addmm", "Mm", "Bmm", "Convolution", "Linear")
MIN_SCALE = 8.0  # a smaller factor on the loss is a weight
SCALED_LIMIT = 1000.0  # a limit this high was meant for scaled gradients, or only measures them
MAX_TRACES = 4  # before the first step, and again after it


def is_scaling() -> bool:
    return any(vars(scaler).get("_scale") is not None for scaler in scalers.subjects())


class Precision(Check):
    SHEET = "scalings"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._order_known = False
        self._unscalings = 0  # calls of `unscale_` that were traced; each optimizer has its own
        self._dtype_known: set[object] = set()  # losses
        self._traces_left = MAX_TRACES
        self._passes = self._passes_in_step = 0
        self._unscaled: dict[Site | None, dict[str, Any]] = {}  # until a step uses the gradients

    def before(self, backward: Backward) -> None:
        if backward.trail and not self._order_known:
            self._check_order(backward.trail.scalings, backward)
        new = backward.loss not in self._dtype_known
        if new and backward.trained and not backward.follows_inputs:
            self._dtype_known.add(backward.loss)
            halves = sum(graphs.dtype(n) == torch.float16 for n in backward.graph.of(*PRODUCTS))
            if halves and not (is_scaling() or _is_scaled_by_hand(backward)):
                weights = any(backward.held[k].dtype == torch.float16 for k in backward.trained)
                fact = {"mistake": "unscaled", "operations": halves, "half_weights": weights}
                self._unscaled[backward.site] = {**fact, "at": frame_at(backward.site)}

    def after(self, backward: Backward) -> None:
        self._passes += 1
        last = self._passes >= self._passes_in_step  # with accumulation, only that one clips
        if last and self._traces_left and not self._order_known and is_scaling():
            self._traces_left -= 1
            self.inspector.want_trail(passes=1)

    def stepped(self, step: Step) -> None:
        if not self._passes_in_step and self._passes:
            self._passes_in_step, self._traces_left = self._passes, MAX_TRACES
        self._passes = 0
        # One scaler serves all of a job's losses, so this is one fault.
        if step.trained and step.backward in self._unscaled and "unscaled" not in self.facts:
            fact = self._unscaled.pop(step.backward)
            self.state("unscaled", {"origin": self.origin(step.optimizer), **fact})
        self.undecided = bool(not self._order_known and self._traces_left and is_scaling())

    def _check_order(self, calls: list[Scaling], backward: Backward) -> None:
        names = [call.name for call in calls]
        if "unscale_" not in names:
            return
        self._unscalings += names.count("unscale_")
        if self._unscalings >= len(backward.optimizers):
            self._order_known, self.undecided = True, False
        early = calls[: names.index("unscale_")]
        clip = next((call for call in early if call.name.startswith("clip")), None)
        if clip is None or any(c.name == "get_scale" and c.site == clip.site for c in early):
            return
        if isinstance(clip.limit, int | float) and clip.limit < SCALED_LIMIT:
            scale = _scale()
            if scale and scale >= MIN_SCALE:
                fact: Record = {"mistake": "clipped", "function": clip.name, "limit": clip.limit}
                only = backward.optimizers[0] if len(backward.optimizers) == 1 else None
                fact |= {"origin": self.origin(only), "scale": scale, "at": frame_at(clip.site)}
                self.state(clip.site, fact)


def _scale() -> float | None:
    scales = (vars(scaler).get("_scale") for scaler in scalers.subjects())
    return next((float(scale) for scale in scales if scale is not None), None)


def _is_scaled_by_hand(backward: Backward) -> bool:
    """DeepSpeed, Apex and Megatron multiply the loss too."""
    seeds = (seed for seed in backward.seeds if isinstance(seed, torch.Tensor) and seed.numel())
    if any(seed.abs().max() != 1 for seed in seeds):  # `loss.backward(scale)`
        return True
    for root in backward.graph.roots:
        node = graphs.source((root, 0), graphs.MOVES | {"Div"})[0]
        if node is not None and graphs.kind(node) == "Mul":
            factor = graphs.constant_factor(node)
            if factor is None or not factor.is_cpu or factor.abs().max() >= MIN_SCALE:
                return True
    return False
