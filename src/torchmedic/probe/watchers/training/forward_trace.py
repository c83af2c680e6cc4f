"""Records the lines and modules that run between two backward passes.

Autograd numbers its nodes in order, which ties each of them to a line and a module.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch.nn import functional

from ...core.own_code import Site, is_own, site_of
from ...introspect.autograd_graph import Node, kind
from ...introspect.frame_tracer import DROPOUT_CALLS, MODULE_CALL
from ...introspect.module_tree import unwrapped
from ...schema.training import LossKind
from . import tensor_samples

MAX_LOGIT_ROWS = 32
next_node_number = torch._C._autograd._get_sequence_nr
_WITH_LOGITS: dict[CodeType, LossKind] = {
    functional.cross_entropy.__code__: "cross-entropy",
    functional.binary_cross_entropy_with_logits.__code__: "binary",
}
_OPERATORS = ("Add", "Sub", "Mul")  # a line needs no call to make these nodes
_SCALING = ("clip_grad_norm_", "clip_grad_value_", "unscale_", "get_scale")


class TracedLine(NamedTuple):
    number: int  # that the next node gets
    frame: int
    site: Site | None  # None: the frame has returned


@dataclasses.dataclass
class ModuleCall:
    module: int  # its id; for a wrapper, that of the module inside
    training: bool
    with_gradients: bool
    line: int | None  # in `lines`, if the user's own code made the call
    depth: int
    checkpointed: bool
    first: int
    after: int = -1  # the numbers of its nodes are first..after-1


class ScalingCall(NamedTuple):
    """A call that clips gradients, or that has to do with their scale."""

    name: str
    site: Site | None
    limit: float | None


class LogitRows(NamedTuple):
    """Some rows of what a loss took for logits."""

    loss: LossKind
    site: Site | None
    rows: torch.Tensor


class ForwardTrace:
    """It is the handler of a `FrameTracer`."""

    def __init__(self, reads_logits: bool = False) -> None:
        self.has_every_line = True  # else only those that call something
        self.lines: list[TracedLine] = []
        self.calls: list[ModuleCall] = []
        self.scaling_calls: list[ScalingCall] = []
        self.logits: list[LogitRows] = []
        self.ran_in_eval_mode: set[int] = set()  # the modules that did so with gradients
        self.disabled_dropouts: set[int] = set()  # the modules in which one ran switched off
        self._open: list[ModuleCall] = []
        self._reads_logits = reads_logits

    def __call__(self, frame: FrameType, event: str) -> bool:
        code = frame.f_code
        if code is MODULE_CALL:
            if event == "call":
                self._entered(frame)
            elif event == "return" and self._open:
                self._open.pop().after = next_node_number()
            return True
        if event == "line":
            self._reached(frame)
        elif event == "return":
            self.lines.append(TracedLine(next_node_number(), id(frame), None))
            caller = frame.f_back
            while caller and not is_own(caller):
                caller = caller.f_back
            if caller:
                self._reached(caller)
        elif event == "call" and not is_own(frame):
            self._called(frame)
            return False
        return True

    def _reached(self, frame: FrameType) -> None:
        site = Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        self.lines.append(TracedLine(next_node_number(), id(frame), site))

    def _entered(self, frame: FrameType) -> None:
        module = frame.f_locals.get("self")
        caller = frame.f_back and frame.f_back.f_back
        direct = caller is not None and is_own(caller)
        checkpointed = caller is not None and caller.f_code.co_filename.endswith("checkpoint.py")
        line = len(self.lines) - 1 if (direct or checkpointed) and self.lines else None
        mode = bool(getattr(module, "training", True)), torch.is_grad_enabled()
        call = ModuleCall(
            id(unwrapped(module)), *mode, line, len(self._open), checkpointed, next_node_number()
        )
        self.calls.append(call)
        self._open.append(call)
        if call.with_gradients and not call.training:
            self.ran_in_eval_mode.add(call.module)

    def _called(self, frame: FrameType) -> None:
        code = frame.f_code
        if code in DROPOUT_CALLS:
            given = frame.f_locals
            if self._open and torch.is_grad_enabled() and not given["training"] and given["p"]:
                self.disabled_dropouts.add(self._open[-1].module)
        elif code.co_name in _SCALING and str(frame.f_globals.get("__name__")).startswith("torch."):
            limit = frame.f_locals.get("max_norm", frame.f_locals.get("clip_value"))
            limit = limit if isinstance(limit, int | float) else None
            self.scaling_calls.append(ScalingCall(code.co_name, site_of(frame), limit))
        elif self._reads_logits and code in _WITH_LOGITS and torch.is_grad_enabled():
            dense = tensor_samples.dense(frame.f_locals["input"])
            if dense is not None and dense.dim() and not self.logits:
                rows = dense[:MAX_LOGIT_ROWS].clone()
                self.logits.append(LogitRows(_WITH_LOGITS[code], site_of(frame), rows))

    def site_of(self, node: Node) -> Site | None:
        first, *others = self.possible_sites(node)
        return first if all(other == first for other in others) else None

    def possible_sites(self, node: Node) -> list[Site | None]:
        """An operator calls nothing, so it may be on the last line that was seen or on the next."""
        after = bisect.bisect_right(self.lines, node._sequence_nr(), key=lambda line: line.number)
        sides: list[Iterable[int]] = [reversed(range(after))]
        if not self.has_every_line and kind(node) in _OPERATORS:
            sides.append(range(after, len(self.lines)))
        return [next(filter(None, (self.lines[at].site for at in side)), None) for side in sides]

    def module_of(self, node: Node) -> int | None:
        """The innermost module that was running when the node was made."""
        number = node._sequence_nr()
        around = (call for call in reversed(self.calls) if call.first <= number < call.after)
        return next((call.module for call in around), None)
