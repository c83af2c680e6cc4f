"""An optimizer steps, and yet the weights stay as they are."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import nn

from ...core import optimizers
from ...core.optimizers import OptimizerState
from ...core.own_code import frame_at, site_of
from ...core.side_table import SideTable
from ...introspect import autograd_graph as graphs
from . import values
from .census import Layer, own_parameters
from .check import Backward, Check, Step
from .orphans import INITIALISED
from .rates import rates_of

STEPS_TO_CONVICT = 3
HALF = (torch.float16, torch.bfloat16)
MAX_WITNESSES = 8
FEWEST_VALUES = 64
LOST = 0.9  # the share of weights with a gradient that a step leaves as they were
WARMING_UP = 0.5  # of the scheduler's base rate


class Updates(Check):
    SHEET = "missed_updates"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._emptied: dict[OptimizerState, tuple[int, dict[int, values.Print]]] = {}
        self._samples: dict[OptimizerState, tuple[list[float], dict[int, torch.Tensor]]] = {}
        self._losses: dict[OptimizerState, list[float]] = {}
        self._decided: SideTable[bool] = SideTable()  # optimizers: reported, or seen to be precise
        self._got_gradient: dict[int, bool] = {}  # from the latest pass that reached it
        self._met: SideTable[bool] = SideTable()  # models

    def before(self, backward: Backward) -> None:
        for key in backward.trained:
            optimizer = backward.holders[key]
            for model in self.census.models_of([key]):
                if model.module is not None and not self._met.get(model.module):
                    self._met.put(model.module, True)
                    if optimizers.state_of(optimizer).inner is None:  # it has not stepped yet
                        self._check_head(model, optimizer, backward)

    def after(self, backward: Backward) -> None:
        self._got_gradient.update({k: backward.held[k].grad is not None for k in backward.trained})

    def stepped(self, step: Step) -> None:
        if step.trained:
            self._check_emptied(step)
            self._check_rounding(step)
        self.undecided = bool(self._emptied or self._samples)

    def rest(self) -> None:
        super().rest()
        self._emptied.clear()
        self._samples.clear()
        self._losses.clear()
        self._got_gradient.clear()

    def _check_emptied(self, step: Step) -> None:
        """The gradients were cleared between the backward pass and the step."""
        trained = step.trained
        count, prints = self._emptied.pop(step.known, (0, {}))
        had = any(self._got_gradient.get(id(p)) for p in trained)
        if not had or any(p.grad is not None for p in trained):
            return
        if ("emptied", site_of(sys._getframe())) in self.facts:
            return
        if count + 1 < STEPS_TO_CONVICT:
            prints = prints or values.fingerprints(values.witnesses(trained))
            self._emptied[step.known] = count + 1, prints
        elif values.are_unchanged(prints, trained):  # some optimizers clear them after the update
            self._report("emptied", step, {})

    def _check_rounding(self, step: Step) -> None:
        optimizer, key, trained = step.optimizer, step.known, step.trained
        earlier_rates, earlier = self._samples.pop(key, ([], {}))
        # Others may keep the lost bits, by Kahan summation or stochastic rounding.
        if self._decided.get(optimizer) or not type(optimizer).__module__.startswith("torch.optim"):
            return
        weights = [p for p in trained if p.dtype in HALF and p.dim() > 1 and p.grad is not None]
        weights = weights[:: len(weights) // MAX_WITNESSES + 1]
        dense = {id(p): (values.plain(p), values.plain(p.grad)) for p in weights}
        pairs = {k: (w, g) for k, (w, g) in dense.items() if w is not None and g is not None}
        rates = rates_of(optimizer)
        if not pairs or _is_warming_up(optimizer, rates, earlier_rates):
            return
        now = {k: values.sample(weight) for k, (weight, _) in pairs.items()}
        self._samples[key] = rates, now
        pushed = unmoved = 0
        for k in earlier.keys() & now.keys():
            gradient = values.sample(pairs[k][1])
            live = (gradient != 0) & gradient.isfinite()
            pushed += int(live.sum())
            unmoved += int((live & (earlier[k] == now[k])).sum())
        if pushed < FEWEST_VALUES or "found_inf" in vars(optimizer):
            return
        losses = self._losses.setdefault(key, [])
        losses.append(unmoved / pushed)
        if losses[-1] < LOST or len(losses) >= STEPS_TO_CONVICT:
            self._decided.put(optimizer, True)
            del self._samples[key]
        if losses[-1] >= LOST and len(losses) >= STEPS_TO_CONVICT:
            precision = str(weights[0].dtype).removeprefix("torch.")
            details = {"dtype": precision, "rate": max(rates), "share": min(losses)}
            self._report("rounded", step, details)

    def _check_head(self, model: Layer, optimizer: Any, backward: Backward) -> None:
        """Weights were loaded for every layer but the last, and that one is frozen."""
        weighted = [layer for layer in model.living() if own_parameters(layer.module)]
        head = weighted[-1].module if weighted else None
        if type(head) is not nn.Linear or head.weight.requires_grad or not head.training:
            return
        others = [p for layer in weighted[:-1] for _, p in own_parameters(layer.module)]
        loaded = all(p._version > INITIALISED for p in others if p.dim() > 1)
        outputs = (graphs.shape((node, 0))[-1:] for node in backward.graph.of("Addmm", "Mm"))
        if loaded and head.weight._version == INITIALISED and (head.out_features,) in outputs:
            fact = {
                "origin": self.origin(optimizer),
                "why": "frozen-head",
                "layers": [weighted[-1].record()],
                "backward": frame_at(backward.site),
            }
            self.state(weighted[-1].definition, fact)

    def _report(self, why: str, step: Step, details: dict[str, Any]) -> None:
        stepped = site_of(sys._getframe())
        if (why, stepped) not in self.facts:
            fact = {
                "origin": self.origin(step.optimizer),
                "why": why,
                "optimizer": self.describe(step.optimizer),
                "backward": frame_at(step.backward),
                "stepped": frame_at(stepped),
            }
            self.state((why, stepped), {**fact, **details})


def _is_warming_up(optimizer: Any, rates: list[float], earlier: list[float]) -> bool:
    if any(map(math.isnan, rates)):  # a rate that is held on a device is not read
        return True
    bases = [group.get("initial_lr") for group in optimizer.param_groups]
    base = max((each for each in bases if isinstance(each, float)), default=0.0)
    rate = max(rates, default=0.0)
    return not rate or rate < WARMING_UP * base or rate > max(earlier, default=rate)
