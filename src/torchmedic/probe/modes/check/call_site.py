"""Where in the job's code and model a call is made, read from the live stack."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from torch import nn

from ...core.hidden_hook import running_frames
from ...core.probe_frames import is_ours
from ...introspect.tensors import value
from ...postmortem.models import Models
from ...postmortem.out_of_range import users_name_for
from ...postmortem.stack import Stack
from ...schema.base import Frame, Layer, Value


class Usage(NamedTuple):
    """Where the job passes a tensor to an operation."""

    site: Frame | None
    operand: Value
    layer: Layer | None
    operation: str = ""  # where it is not the usual one
    guard: Frame | None = None  # a branch by which the job may deal with a bad batch itself


def caller() -> FrameType:
    """The frame that made the call that is being traced, above torch's own and any mode's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and (
        frame.f_code.co_name in ("__torch_function__", "wrapper")
        or str(frame.f_globals.get("__name__")).startswith("torch.")
    ):
        frame = frame.f_back
    return frame


class CallSite:
    """The running call's stack and models. It is costly, so it is made once for each limit."""

    def __init__(self) -> None:
        entry = None
        for frame in running_frames():
            if not is_ours(frame.f_code):
                entry = TracebackType(entry, frame, frame.f_lasti, frame.f_lineno or 0)
        self.stack = Stack(Exception().with_traceback(entry))
        self.models = Models(self.stack)

    def usage(self, operand: Any, default_name: str, layer: nn.Module | None) -> Usage:
        name = users_name_for(operand, default_name, self.stack)
        return Usage(
            site=self.stack.own.record(with_values=False) if self.stack.own else None,
            operand=value(name, operand) or Value(name=name),
            layer=None if layer is None else self.models.layer(layer),
        )
