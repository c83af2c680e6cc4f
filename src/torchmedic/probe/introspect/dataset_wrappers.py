"""Sees through a dataset of the user's that only wraps another, as one that adds a transform."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any

from torch.utils.data import Dataset

from . import source
from .tensors import is_tensor


def wrapped(dataset: Any, index: int) -> tuple[Any, Any] | None:
    """The inner dataset and the index into it, read from the source of `__getitem__`."""
    inner = {k: v for k, v in source.stored(dataset).items() if Dataset in type(v).__mro__}
    if len(inner) != 1:
        return None
    defined = source.definition(inspect.getattr_static(type(dataset), "__getitem__", None))
    if defined is None or len(defined[1].args.args) != 2:
        return None
    ((name, held),), function = inner.items(), defined[1]
    own, given = (argument.arg for argument in function.args.args)
    nodes = list(ast.walk(function))
    if any(isinstance(n, ast.Name) and n.id == given and type(n.ctx) is ast.Store for n in nodes):
        return None
    subscripts = (node for node in nodes if isinstance(node, ast.Subscript))
    reads = [ast.unparse(n.slice) for n in subscripts if ast.unparse(n.value) == f"{own}.{name}"]
    if len(reads) != 1:  # with pairs or mixup, no one inner sample is this sample
        return None
    if reads[0] == given:
        return held, index
    through = re.fullmatch(rf"{own}\.(\w+)\[{given}\]", reads[0])
    order = source.attribute(dataset, through[1]) if through else None
    plain = type(order) in (list, tuple, range) or type(order).__module__ == "numpy"
    return (held, order[index]) if order is not None and (plain or is_tensor(order)) else None
