"""Finds gradients that are clipped while still scaled, or computed in float16 with no scale."""

from __future__ import annotations

from dataclasses import replace

import torch

from ....core.own_code import Site, frame_at
from ....introspect import autograd_graph as graphs
from ....schema.training import ScalingMistake
from ..check import Check
from ..forward_trace import ScalingCall
from ..grad_scalers import GradScalers, is_scaling
from ..inspection import Backward, InspectionState, Step

PRODUCTS = ("Addmm", "Mm", "Bmm", "Convolution", "Linear")
MIN_SCALE = 8.0  # a smaller factor on the loss is a weight
SCALED_LIMIT = 1000.0  # a limit this high was meant for scaled gradients, or only measures them
MAX_TRACES = 4  # before the first step, and again after it


class ScalingMistakesCheck(Check[ScalingMistake]):
    def __init__(self, inspection: InspectionState) -> None:
        super().__init__(inspection)
        self._order_known = False
        self._unscalings = 0  # calls of `unscale_` that were traced; each optimizer has its own
        self._dtype_known: set[object] = set()  # losses
        self._traces_left = MAX_TRACES
        self._passes = self._passes_in_step = 0
        self._unscaled: dict[Site | None, ScalingMistake] = {}  # until a step uses the gradients

    def before_backward(self, backward: Backward) -> None:
        if backward.trace and not self._order_known:
            self._check_order(backward.trace.scaling_calls, backward)
        new = backward.loss_key not in self._dtype_known
        if new and backward.trained and not backward.reaches_inputs:
            self._dtype_known.add(backward.loss_key)
            halves = sum(graphs.dtype(n) == torch.float16 for n in backward.graph.of(*PRODUCTS))
            if halves and not (is_scaling() or _is_scaled_by_hand(backward)):
                weights = any(backward.held[k].dtype == torch.float16 for k in backward.trained)
                self._unscaled[backward.site] = ScalingMistake(
                    mistake="unscaled",
                    at=frame_at(backward.site),
                    operations=halves,
                    half_weights=weights,
                )

    def after_backward(self, backward: Backward) -> None:
        self._passes += 1
        last = self._passes >= self._passes_in_step  # with accumulation, only that one clips
        if last and self._traces_left and not self._order_known and is_scaling():
            self._traces_left -= 1
            self.inspection.request_trace(passes=1)

    def after_step(self, step: Step) -> None:
        if not self._passes_in_step and self._passes:
            self._passes_in_step, self._traces_left = self._passes, MAX_TRACES
        self._passes = 0
        # One scaler serves all of a job's losses, so this is one fault.
        if step.trained and step.backward in self._unscaled and "unscaled" not in self.facts:
            fact = self._unscaled.pop(step.backward)
            self.report("unscaled", replace(fact, origin=self.origin(step.optimizer)))
        self.undecided = bool(not self._order_known and self._traces_left and is_scaling())

    def _check_order(self, calls: list[ScalingCall], backward: Backward) -> None:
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
        if clip.limit is None or not clip.limit < SCALED_LIMIT:
            return
        scale = GradScalers.current().scale()
        if scale is not None and float(scale) >= MIN_SCALE:
            only = backward.optimizers[0] if len(backward.optimizers) == 1 else None
            fact = ScalingMistake(
                origin=self.origin(only),
                mistake="clipped",
                at=frame_at(clip.site),
                function=clip.name,
                limit=clip.limit,
                scale=float(scale),
            )
            self.report(clip.site, fact)


def _is_scaled_by_hand(backward: Backward) -> bool:
    """DeepSpeed, Apex and Megatron multiply the loss too."""
    seeds = (s for s in backward.output_gradients if isinstance(s, torch.Tensor) and s.numel())
    if any(seed.abs().max() != 1 for seed in seeds):  # `loss.backward(scale)`
        return True
    for root in backward.graph.roots:
        node = graphs.source((root, 0), graphs.DATA_MOVES | {"Div"})[0]
        if node is not None and graphs.kind(node) == "Mul":
            factor = graphs.constant_factor(node)
            if factor is None or not factor.is_cpu or factor.abs().max() >= MIN_SCALE:
                return True
    return False
