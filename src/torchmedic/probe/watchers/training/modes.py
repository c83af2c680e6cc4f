"""A whole model is in evaluation mode while an optimizer updates it.

A part that is kept in evaluation mode inside a model that trains is a choice, and is left alone.
"""

from __future__ import annotations

import linecache
import re
import traceback
from typing import Any

from torch import nn

from ...core.optimizers import OptimizerState
from ...core.own_code import frame_at
from ...core.session import current_session
from ...core.side_table import SideTable
from . import Switched, switches
from .census import MAX_NAMED, Layer, Record, own_parameters
from .check import Backward, Check, Step

STEPS_TO_CONVICT = 2
EVALUATES = re.compile(r"eval|valid|test|predict|accuracy|infer|score|sample|generate", re.I)
NO_GRADIENTS = re.compile(r"no_grad|inference_mode")


def is_dropout(module: Any) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return bool(module.p > 0)
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


def is_batch_norm(module: Any) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


class Modes(Check):
    SHEET = "eval_modes"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.trained: SideTable[OptimizerState] = (
            SideTable()
        )  # models seen to train in training mode, and by what
        self._closed: SideTable[bool] = SideTable()
        self._awake: dict[int, int] = {}  # each model's last pass in training mode
        self._streaks: dict[Layer, int] = {}
        self._affected: dict[Layer, tuple[list[Layer], list[Layer]]] = {}

    def is_any_asleep(self) -> bool:
        return any(not (m.training or self._closed.get(m)) for m in self.trained.subjects())

    def after(self, backward: Backward) -> None:
        for model in self.census.models_of(backward.trained):
            if model.module is None or self._closed.get(model.module):
                continue
            members = () if model.training else model.living()
            sensitive = [m for m in members if is_dropout(m.module) or is_batch_norm(m.module)]
            if model.training or any(layer.training for layer in sensitive):
                self._awake[id(model.module)] = self.inspector.pass_number
            elif self._streaks.get(model) and model not in self._affected:
                self._find_affected(model, sensitive, backward)

    def _find_affected(self, model: Layer, sensitive: list[Layer], backward: Backward) -> None:
        """The mode that counts is the one that the forward pass ran in."""
        if (trail := backward.trail) and not backward.graph.compiled:
            sensitive = [layer for layer in sensitive if id(layer.module) in trail.ran_in_eval_mode]
            by_hand = (m for m in model.living() if id(m.module) in trail.idle_dropouts)
            sensitive = list(dict.fromkeys([*sensitive, *by_hand]))
        elif not backward.graph.compiled and self.trace(model):
            return
        norms = [layer for layer in sensitive if is_batch_norm(layer.module)]
        self._affected[model] = [layer for layer in sensitive if layer not in norms], norms

    def stepped(self, step: Step) -> None:
        for model in self.census.models_of(map(id, step.trained)) if step.trained else ():
            if model.module is None or self._closed.get(model.module):
                continue
            if self._awake.get(id(model.module), 0) > step.since:
                self.trained.put(model.module, step.known)
                self._streaks.pop(model, None)
                continue
            self._streaks[model] = self._streaks.get(model, 0) + 1
            if model not in self._affected:
                if not self.inspector.compiled:
                    self.inspector.want_trail()
            elif self._streaks[model] >= STEPS_TO_CONVICT:
                self._conclude(model, self._streaks.pop(model), step)
        self.undecided = bool(self._streaks)

    def _conclude(self, model: Layer, steps: int, step: Step) -> None:
        self._closed.put(model.module, True)
        dropouts, norms = self._affected.pop(model)
        switched = switches.get(model.module)
        history: str | None = "trained"
        if self.trained.get(model.module) is not step.known:  # a new stage
            history = None if _is_mostly_frozen(model, step.held) else _history(switched)
        cause = model.definition, switched and switched.site
        if history and (dropouts or norms) and cause not in self.facts:
            fact: Record = {
                "origin": self.origin(step.optimizer, current_session().progress.steps - steps + 1),
                "model": model.record(),
                "history": history,
                "dropouts": [layer.path for layer in dropouts][: MAX_NAMED * 8],
                "norms": [layer.path for layer in norms][: MAX_NAMED * 8],
                "switched": frame_at(switched and switched.site),
                "backward": frame_at(step.backward),
            }
            self.state(cause, fact, ring=history != "loaded")

    def rest(self) -> None:
        super().rest()
        self._awake.clear()
        self._streaks.clear()
        self._affected.clear()


def _is_mostly_frozen(model: Layer, parameters: list[Any]) -> bool:
    """A linear probe puts the whole model in evaluation mode, for its backbone's sake."""
    trained = {id(p) for p in parameters if p.requires_grad}
    held = [id(p) in trained for layer in model.living() for _, p in own_parameters(layer.module)]
    return 2 * sum(held) <= len(held)


def _history(switched: Switched | None) -> str | None:
    """Of a model that has never trained in training mode. None: that looks like a choice."""
    if switched is None or switched.site is None:
        return None
    if switched.loading:
        return "loaded"
    site = switched.site
    following = "".join(linecache.getline(site.file, site.line + n) for n in range(1, 4))
    running = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    returned = site.function not in running  # else it may be `train_and_evaluate`
    evaluated = (returned and EVALUATES.search(site.function)) or NO_GRADIENTS.search(following)
    return "evaluated" if evaluated or not switched.with_gradients else None
