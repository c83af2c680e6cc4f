"""Reads the `dropout_p` of fused attention, which drops by it whatever the model's mode.

It is not written in Python, so no tracer sees its arguments. They are read from the call's source.
"""

from __future__ import annotations

import ast
import inspect
from types import FrameType

from torch import nn

from ....introspect import source

FUSED = frozenset(("scaled_dot_product_attention", "flash_attn_func", "flash_attn_qkvpacked_func"))
PYTORCH_POSITION = 4  # of the rate, in `scaled_dot_product_attention`


def ignores_mode(frame: FrameType) -> bool:
    """Whether a layer in evaluation mode calls fused attention here without reading its mode."""
    names = frame.f_code.co_names
    if FUSED.isdisjoint(names) or "training" in names:
        return False
    layer = frame.f_locals.get("self")
    return isinstance(layer, nn.Module) and vars(layer).get("training") is False


def rate_at(frame: FrameType) -> float:
    """The rate that the frame's line gives, or 0 if reading it would run some of the job's code."""
    statement = source.nesting(frame.f_code.co_filename, frame.f_lineno)[-1]
    for call in source.calls(statement):
        given = [keyword.value for keyword in call.keywords if keyword.arg == "dropout_p"]
        if source.called(call) == "scaled_dot_product_attention":
            given += call.args[PYTORCH_POSITION:]
        if given and source.called(call) in FUSED and call.lineno == frame.f_lineno:
            value = _look_up(given[0], frame)
            return value if type(value) is float and 0 < value <= 1 else 0.0
    return 0.0


def _look_up(expression: ast.expr, frame: FrameType) -> object:
    if isinstance(expression, ast.Constant):
        return expression.value
    if isinstance(expression, ast.Name):
        name, code = expression.id, frame.f_code
        is_local = name in (*code.co_varnames, *code.co_cellvars)
        return frame.f_locals.get(name, None if is_local else frame.f_globals.get(name))
    if isinstance(expression, ast.Attribute):
        owner = _look_up(expression.value, frame)
        layers = vars(owner).get("_modules", {}) if isinstance(owner, nn.Module) else {}
        return inspect.getattr_static(owner, expression.attr, layers.get(expression.attr))
    return None
