"""The base class of the checks in checks/."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, Generic, get_args

from torch.nn import Module

from ...core import model_numbers, optimizers
from ...core.fact_file import FactFile
from ...core.own_code import frame_at, site_of
from ...core.probe_frames import calling_frame
from ...core.watcher import once_per_process
from ...introspect.module_tree import ModuleTree
from ...schema.base import F, Frame, Origin
from ...schema.training import OptimizerInfo
from .inspection import Backward, InspectionState, Step

MAX_FACTS = 32  # of one check
MAX_TRACE_ATTEMPTS = 3  # an evaluation between two passes may be too long to follow


class Check(Generic[F]):
    """Finds one kind of mistake, and reports it as facts of the class `F`.

    A check overrides the hooks that it needs. For anything else, it subscribes `self.watcher`
    to an event. A fact's key names its cause in the code: two causes are two facts, and one
    cause is one fact however many layers, optimizers or trials it touches.
    """

    fact_type: type[F]

    def __init_subclass__(cls) -> None:
        (cls.fact_type,) = get_args(vars(cls)["__orig_bases__"][0])

    def __init__(self, inspection: InspectionState) -> None:
        self.inspection = inspection
        self.watcher = inspection.watcher
        self.session = inspection.watcher.session
        self.progress = self.session.progress
        self.undecided = False  # while it is True the inspection goes on, up to a limit
        self.facts: dict[object, F] = {}
        fact_type = self.fact_type
        self._file = once_per_process(lambda: FactFile(fact_type))
        self._trace_attempts: Counter[object] = Counter()

    def inspection_started(self) -> None:
        """The next four hooks are only called from here on, until the inspection ends."""

    def before_backward(self, backward: Backward) -> None:
        """The graph is whole, and the gradients are as the job left them."""

    def after_backward(self, backward: Backward) -> None:
        """The gradients have been added."""

    def after_step(self, step: Step) -> None:
        """The weights have been updated."""

    def inspection_ended(self) -> None:
        """Forget what only holds for steps in a row."""

    def epoch_started(self, on_training_data: bool) -> None:
        """Any loader begins an epoch."""

    def training_epoch_ended(self) -> None:
        """The loader that is being trained on has given its last batch."""

    def eval_called(self, module: Module) -> None:
        """The job has put this module in evaluation mode."""

    def job_ended(self) -> None:
        """This is the last chance to report."""

    def needs_inspection(self) -> bool:
        """Whether another inspection is worth exceeding the time budget. This must be quick."""
        return False

    @property
    def tree(self) -> ModuleTree:
        return self.inspection.tree

    def try_to_trace(self, key: object) -> bool:
        """Ask for a trace with this loss's next pass. False after enough tries for this key."""
        self._trace_attempts[key] += 1
        may_try = self._trace_attempts[key] <= MAX_TRACE_ATTEMPTS
        if may_try:
            self.inspection.request_trace()
        return may_try

    def origin(self, optimizer: Any, steps_ago: int = 0) -> Origin:
        """The origin of a fact about the model that this optimizer trains."""
        model = None if optimizer is None else model_numbers.model_of(optimizer)
        return Origin(step=self.progress.steps - steps_ago, model=model)

    def steps_since(self, fact: F) -> int:
        return self.progress.steps - (fact.origin.step or 0)

    def report(self, key: object, fact: F, *, notify: bool = True) -> None:
        """Write the fact down. With `notify` it is final, and the user hears of it now."""
        if key in self.facts or len(self.facts) < MAX_FACTS:
            self.facts[key] = fact
            self._file().write(self.facts.values())
            if notify:
                self.session.writer.notify_supervisor()

    def withdraw(self, key: object) -> None:
        if self.facts.pop(key, None):
            self._file().write(self.facts.values())


def optimizer_info(optimizer: Any) -> OptimizerInfo:
    built = frame_at(optimizers.state_of(optimizer).built)
    return OptimizerInfo(kind=type(optimizer).__name__, built=built)


def current_line() -> Frame | None:
    """The line of the user's code that is running."""
    return frame_at(site_of(calling_frame()))


def has_job_crashed() -> bool:
    return hasattr(sys, "last_value")
