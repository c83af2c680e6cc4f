"""Where in the job's code and model a call is made, read from the live stack."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any

from torch import nn

from ...core.probe_frames import is_ours
from ...introspect.tensors import value
from ...postmortem import Record
from ...postmortem.models import Models
from ...postmortem.out_of_range import called_by_user
from ...postmortem.stack import Stack


def caller() -> FrameType:
    """The frame that made the call now being followed, above torch's own and any mode's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and (
        frame.f_code.co_name in ("__torch_function__", "wrapper")
        or str(frame.f_globals.get("__name__")).startswith("torch.")
    ):
        frame = frame.f_back
    return frame


class Here:
    """Costly, so it is made once for each limit."""

    def __init__(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        entry = None
        while frame:
            if not is_ours(frame.f_code):
                entry = TracebackType(entry, frame, frame.f_lasti, frame.f_lineno or 0)
            frame = frame.f_back
        self.stack = Stack(Exception().with_traceback(entry))
        self.models = Models(self.stack)

    def described(self, operand: Any, default: str, layer: nn.Module | None) -> Record:
        return {
            "site": self.stack.own and self.stack.own.record(with_values=False),
            "operand": value(called_by_user(operand, default, self.stack), operand),
            "layer": None if layer is None else self.models.layer(layer),
        }
