"""Tells the probe's own frames from the job's, and hides them from torch.compile."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

Hook = Callable[..., Any]
HOME = os.path.dirname(os.path.dirname(__file__)) + os.sep

# True while dynamo traces the caller, and a plain `return False` otherwise.
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(HOME)


def calling_frame() -> FrameType | None:
    """The innermost frame that is not the probe's. In a hook, it called the hooked function."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_ours(frame.f_code):
        frame = frame.f_back
    return frame


def hidden_from_compiler(function: Hook) -> Hook:
    """After a graph break torch.compile would compile the probe's own frames. Private API."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(function.__code__)
    return function


def with_callees_hidden(hook: Hook) -> Hook:
    """An older torch skips only the hidden frame itself, and compiles what that frame calls."""
    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy") or not hasattr(frames, "set_eval_frame"):
        return hook
    set_compiler = frames.set_eval_frame

    def uncompiled(*args: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return hook(*args)
        finally:
            set_compiler(compiler)

    return hidden_from_compiler(uncompiled)
