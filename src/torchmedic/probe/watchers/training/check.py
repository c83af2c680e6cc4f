"""What a check is shown, and how it states what it found."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ... import TRIAL
from ...core import device_values, model_numbers, optimizers
from ...core.optimizers import OptimizerState
from ...core.own_code import Site, frame_at, site_of
from ...core.session import current_session
from ...core.sheet import Sheet
from ...introspect.autograd_graph import Graph, Node, ancestors
from .census import Census, Record
from .trail import Trail

if TYPE_CHECKING:
    from .inspector import Inspector

MAX_FACTS = 32  # of one check
MAX_IDENTIFYING = 4  # optimizers that tell one loss from another
MAX_TRACES = 3  # for one suspicion: an evaluation in between may be too long to follow


def is_preflight() -> bool:
    """The job will be ended after a few steps."""
    return bool(os.environ.get(TRIAL))


def is_recorded() -> bool:
    """A tracer or a CUDA graph would record the probe's operations as the job's."""
    transformed = torch._C._functorch.maybe_current_level() is not None
    return bool(device_values.is_capturing() or transformed or torch._C._len_torch_dispatch_stack())


class Backward:
    """One backward pass. It holds the job's tensors, so no check may keep it."""

    def __init__(self, graph: Graph, site: Site | None, trail: Trail | None) -> None:
        self.graph = graph
        self.site = site
        self.trail = trail  # of the forward pass, if a check asked for it and it could be had
        self.reached = dict(graph.leaves)  # the tensors that get a gradient
        self.optimizers = optimizers.living()
        self.seeds: tuple[Any, ...] = ()  # the gradients that it starts from

    @functools.cached_property
    def held(self) -> dict[int, Any]:
        """The parameters of every optimizer."""
        return {id(p): p for each in self.optimizers for p in optimizers.parameters(each)}

    @functools.cached_property
    def holders(self) -> dict[int, Any]:
        """The newest optimizer of each parameter."""
        return {id(p): each for each in self.optimizers for p in optimizers.parameters(each)}

    @functools.cached_property
    def loss(self) -> tuple[object, ...]:
        """The same for the passes of one loss, and another for a GAN's second or a later trial."""
        reached = (self.holders[key] for key in self.reached if key in self.holders)
        first = itertools.islice(dict.fromkeys(map(optimizers.state_of, reached)), MAX_IDENTIFYING)
        return self.site, frozenset(first)

    def optimizer_behind(self, node: Node) -> Any:
        """That of the nearest trained weight from which the node's value was computed."""
        keys = (id(getattr(earlier, "variable", None)) for earlier in ancestors(node))
        return next((self.holders[key] for key in keys if key in self.holders), None)

    @functools.cached_property
    def trained(self) -> set[int]:
        return self.reached.keys() & self.held.keys()

    @functools.cached_property
    def follows_inputs(self) -> bool:
        """It asks for the gradient of an input, as attacks and saliency maps do."""
        loose = (leaf for key, leaf in self.reached.items() if key not in self.held)
        return any(not isinstance(leaf, torch.nn.Parameter) for leaf in loose)


class Step(NamedTuple):
    """One step of one optimizer. No check may keep it either."""

    optimizer: Any
    known: OptimizerState
    held: list[Any]
    trained: list[Any]  # those of `held` that a pass has reached since the optimizer's last step
    since: int  # the number of the last pass before that step
    follows_pass: bool  # of any loss
    backward: Site | None  # of the last pass that reached `trained`


class Check:
    """Called during looks only. Each has its own sheet of facts.

    A fact's key names its cause in the code: two causes are two facts, and one cause is one fact
    however many layers, optimizers or trials it touches.
    """

    SHEET = ""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.undecided = False  # the look should go on
        self.facts: dict[object, Record] = {}
        self._sheet: tuple[int, Sheet] | None = None
        self._traces: dict[object, int] = {}

    @property
    def census(self) -> Census:
        return self.inspector.census()

    def before(self, backward: Backward) -> None:
        """The graph is whole, and the gradients are as the job left them."""

    def after(self, backward: Backward) -> None:
        """The gradients have been added."""

    def stepped(self, step: Step) -> None:
        """The weights have been updated."""

    def rest(self) -> None:
        """The look is over."""
        self.undecided = False

    def end(self) -> None:
        """The job is over."""

    @staticmethod
    def describe(optimizer: Any) -> Record:
        built = optimizers.state_of(optimizer).built
        return {"kind": type(optimizer).__name__, "built": frame_at(built)}

    @staticmethod
    def here() -> Any:
        return frame_at(site_of(sys._getframe()))

    def trace(self, suspicion: object) -> bool:
        """Ask for the trail of this loss's next pass. False after enough tries."""
        self._traces[suspicion] = self._traces.get(suspicion, 0) + 1
        wanted = self._traces[suspicion] <= MAX_TRACES
        if wanted:
            self.inspector.want_trail()
        return wanted

    @staticmethod
    def origin(optimizer: Any, step: int | None = None) -> Record:
        """Of a fact about the model that this optimizer trains."""
        model = None if optimizer is None else model_numbers.model_of(optimizer)
        return {"step": current_session().progress.steps if step is None else step, "model": model}

    def state(self, key: object, fact: Record, *, ring: bool = True) -> None:
        """`ring`: it is final, and the user should hear of it now."""
        if key in self.facts or len(self.facts) < MAX_FACTS:
            self.facts[key] = fact
            self._write()
            if ring:
                current_session().writer.notify_supervisor()

    def withdraw(self, key: object) -> None:
        if self.facts.pop(key, None):
            self._write()

    def _write(self) -> None:
        if self._sheet is None or self._sheet[0] != os.getpid():
            self._sheet = os.getpid(), Sheet(self.SHEET)
        self._sheet[1].write(list(self.facts.values()))
