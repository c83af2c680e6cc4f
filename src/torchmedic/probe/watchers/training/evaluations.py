"""Dropout is on while a model that is being trained is evaluated.

Monte Carlo dropout does that on purpose, and shows it: it runs the model several times over the
same data, switches only its dropout layers on, or says `training=True`.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
from collections import Counter
from types import CodeType, FrameType
from typing import Any

import torch

from ...core import optimizers
from ...core.own_code import Site, frame_at, is_own, site_of
from ...core.session import current_session
from ...introspect.frame_tracer import DROPOUT_CALLS, MODULE_CALL
from . import attention, switches
from .census import Layer, Record, definition_of
from .check import Check
from .modes import is_dropout

MAX_WATCHES = 4
MAX_MODELS = 8  # the newest, which are watched
_NEXT_BATCH = inspect.unwrap(torch.utils.data.dataloader._BaseDataLoaderIter.__next__).__code__


class Watched:
    """A model that no one has switched to evaluation mode, while it may be being evaluated."""

    def __init__(self, model: Layer) -> None:
        self.model = model
        self.calls = 0
        self.site: Site | None = None


class Evaluations(Check):
    SHEET = "live_dropouts"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # Models go by their definition here, so that a sweep's trials are not all traced.
        self._switched: set[object] = set()
        self._watches: Counter[object] = Counter()
        self._sampled: set[object] = set()  # the dropout is meant
        self._pending: dict[object, Record] = {}
        self._awaited: dict[int, Layer] = {}  # in evaluation mode, until their next forward pass
        self._running: tuple[Layer, int] | None = None  # one of them, and the frame of its call
        self._watched: dict[int, Watched] = {}
        self._paused = False
        self._batches = 0
        self._read_at = -1  # the step at which other data was last read
        self._loop: Record | None = None
        self._rates: dict[CodeType, dict[int, ast.expr]] = {}

    def _fact(self, how: str, model: Layer, site: Site | None) -> Record:
        known = self.inspector.modes.trained.get(model.module)
        origin = self.origin(known and known.reference())
        return {"origin": origin, "how": how, "model": model.record(), "at": frame_at(site)}

    def switched(self, module: Any) -> None:
        """After `eval()`, follow one forward pass for a dropout that ignores it."""
        tracer, trained = self.inspector.tracer, self.inspector.modes.trained.get(module)
        if not trained or self.inspector.compiled or definition_of(module) in self._switched:
            return
        if tracer.follows(self._in_training_mode):  # since the epoch's end
            tracer.stop()
        if not tracer.follows(self._in_eval_mode):
            self._awaited, self._running = {}, None
        model = self.census.layers.get(id(module))
        if model and (tracer.follows(self._in_eval_mode) or tracer.start(self._in_eval_mode)):
            self._awaited[id(module)] = model
            self._switched.add(model.definition)

    def _in_eval_mode(self, frame: FrameType, event: str) -> bool:
        if self._running is None:
            called = frame.f_locals.get("self") if frame.f_code is MODULE_CALL else None
            if awaited := self._awaited.pop(id(called), None):
                self._running = awaited, id(frame)
            return awaited is not None
        model = self._running[0]
        if event == "return" and id(frame) == self._running[1]:
            self._running = None
            if not self._awaited:
                self.inspector.tracer.stop()
        elif frame.f_code in DROPOUT_CALLS and not model.training:
            given = frame.f_locals
            if given["training"] and given["p"] and not torch.is_grad_enabled():
                self._found_in_eval_mode(model, frame)
        elif event == "call" and attention.ignores_mode(frame):
            return is_own(frame) and not (model.training or torch.is_grad_enabled())
        elif event == "line" and frame.f_code is not MODULE_CALL:
            self._check_attention(model, frame)
            return True
        return False

    def _check_attention(self, model: Layer, frame: FrameType) -> None:
        if frame.f_code not in self._rates:
            self._rates[frame.f_code] = attention.rates_by_line(frame.f_code)
        rate = attention.rate_of(self._rates[frame.f_code].get(frame.f_lineno), frame)
        if rate and (site := site_of(frame)) not in self.facts:
            self.state(site, {**self._fact("attention", model, site), "rate": rate})

    def _found_in_eval_mode(self, model: Layer, frame: FrameType) -> None:
        caller, site = frame.f_back, site_of(frame)
        if caller is None or site is None or site in self.facts:
            return
        how = "functional"
        if is_own(caller):
            lines = [linecache.getline(site.file, site.line + n).rstrip() for n in range(4)]
            statement = " ".join(lines) if lines[0].endswith(("(", ",")) else lines[0]
            if not statement or "train" in statement or "True" in statement:
                return
        else:
            layer = caller.f_locals.get("self")
            known = self.census.layers.get(id(layer))
            if known is None or known.module is not layer:
                known = self.inspector.census(fresh=True).layers.get(id(layer))
            if not is_dropout(layer) or (known and known.root.module is model.module):
                return
            how = "unregistered"
        self.state(site, self._fact(how, model, site))

    def other_data_read(self) -> None:
        """A loader starts that was not being trained on."""
        repeated = self._read_at == current_session().progress.steps and self._loop is not None
        self._read_at = current_session().progress.steps
        for key, fact in list(self._pending.items()) if repeated else ():
            if fact["loop"] == self.here() and key not in self.facts:
                del self._pending[key]
                self._sampled.add(key)
        if models := self._never_switched("loader"):
            self._watch(models, self.here())

    def training_paused(self) -> None:
        """After an epoch a model may be evaluated on one tensor. A GAN only draws samples then."""
        models = self._never_switched("pause")
        if models and len(optimizers.living()) == 1:
            self._read_at, self._paused = current_session().progress.steps, True
            self._watch(models, None)

    def pause_over(self) -> None:
        paused, self._paused = self._paused, False
        if paused and self.inspector.tracer.follows(self._in_training_mode):
            self._conclude(calls=1)

    def _never_switched(self, occasion: str) -> list[Layer]:
        """Whoever has called `eval()` knows of it, and may have called `train()` on purpose."""
        if self.inspector.compiled or not current_session().progress.steps:
            return []
        found = []
        for module in self.inspector.modes.trained.subjects()[-MAX_MODELS:]:
            key = definition_of(module)
            decided = key in self._sampled or key in self.facts or switches.get(module)
            if decided or self._watches[key, occasion] >= MAX_WATCHES or not module.training:
                continue
            self._watches[key, occasion] += 1
            model = self.census.layers.get(id(module))
            if model and any(each.training and is_dropout(each.module) for each in model.living()):
                found.append(model)
        return found

    def _watch(self, models: list[Layer], loop: Record | None) -> None:
        self._watched = {id(model.module): Watched(model) for model in models}
        self._batches, self._loop = 0, loop
        self.inspector.tracer.start(self._in_training_mode)

    def _in_training_mode(self, frame: FrameType, event: str) -> bool:
        if (
            current_session().progress.steps != self._read_at
        ):  # the data serves training, as pseudo-labels do
            self.inspector.tracer.stop()
        elif frame.f_code is _NEXT_BATCH:
            if self._batches and any(w.calls == self._batches for w in self._watched.values()):
                self._conclude(calls=self._batches)
            self._batches += 1
        elif frame.f_code is MODULE_CALL:
            watched = self._watched.get(id(frame.f_locals.get("self")))
            if watched:
                self._called(watched, frame)
        return False

    def _called(self, watched: Watched, frame: FrameType) -> None:
        watched.calls += 1
        watched.site = site_of(frame)
        sampled = watched.calls > max(self._batches, 1) and not torch.is_grad_enabled()
        if sampled:
            self._sampled.add(watched.model.definition)
        if sampled or not watched.model.training:
            del self._watched[id(watched.model.module)]
        if torch.is_grad_enabled() or not self._watched:
            self.inspector.tracer.stop()

    def _conclude(self, calls: int) -> None:
        """The first time may be the first of several passes, so it takes a second, or the end."""
        self.inspector.tracer.stop()
        for watched in self._watched.values():
            model = watched.model
            if watched.calls == calls and model.module is not None:
                dropouts = [layer.path for layer in model.living() if is_dropout(layer.module)]
                fact = self._fact("mode", model, watched.site)
                fact |= {"dropouts": dropouts[:64], "loop": self._loop}
                first = self._pending.setdefault(model.definition, fact)
                if first["origin"] != fact["origin"]:
                    self.state(model.definition, first)

    def end(self) -> None:
        self.pause_over()
        if not hasattr(sys, "last_value"):
            for key, fact in self._pending.items():
                self.state(key, fact, ring=False)
