"""Reads the `dropout_p` of fused attention, which drops by it whatever the model's mode.

It is not written in Python, so no tracer sees its arguments. They are read from the call's source.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import textwrap
from types import CodeType, FrameType

from torch import nn

FUSED = frozenset(("scaled_dot_product_attention", "flash_attn_func", "flash_attn_qkvpacked_func"))
RATE = "dropout_p"
PYTORCH_POSITION = 4  # of the rate, in `scaled_dot_product_attention`


def ignores_mode(frame: FrameType) -> bool:
    """Whether a layer in evaluation mode calls fused attention here without reading its mode."""
    names = frame.f_code.co_names
    if FUSED.isdisjoint(names) or "training" in names:
        return False
    layer = frame.f_locals.get("self")
    return isinstance(layer, nn.Module) and vars(layer).get("training") is False


def rates_by_line(code: CodeType) -> dict[int, ast.expr]:
    """The expressions that its calls of fused attention give as the rate."""
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines))))
    except Exception:  # the file has changed, or a string in it defeats `dedent`
        return {}
    found = {}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        given = [keyword.value for keyword in call.keywords if keyword.arg == RATE]
        if name == "scaled_dot_product_attention":
            given += call.args[PYTORCH_POSITION:]
        if name in FUSED and given:
            found[code.co_firstlineno - 1 + call.lineno] = given[0]
    return found


def rate_of(expression: ast.expr | None, frame: FrameType) -> float:
    """The rate, or 0 if it cannot be read without running some of the job's code."""
    value = _look_up(expression, frame)
    return value if type(value) is float and 0 < value <= 1 else 0.0


def _look_up(expression: ast.expr | None, frame: FrameType) -> object:
    if isinstance(expression, ast.Constant):
        return expression.value
    if isinstance(expression, ast.Name):
        local = expression.id in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
        return frame.f_locals.get(
            expression.id, None if local else frame.f_globals.get(expression.id)
        )
    if isinstance(expression, ast.Attribute):
        owner = _look_up(expression.value, frame)
        layers = vars(owner).get("_modules", {}) if isinstance(owner, nn.Module) else {}
        return inspect.getattr_static(owner, expression.attr, layers.get(expression.attr))
    return None
