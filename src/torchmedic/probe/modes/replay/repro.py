"""Writes repro.py: one operation with its real operands, cut down to the fewest rows."""

from __future__ import annotations

import contextlib
import io
import math
import os
import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ...core.quiet_warnings import no_warnings
from ...core.session import current_session
from ...introspect.tensors import on_host, size_of
from ...schema.numerics import Repro

SCRIPT, DATA = "repro.py", "repro.pt"
MAX_BYTES = 50 << 20
_HEAD = '''"""{summary}

Written by torchmedic with torch {version}. It needs only torch and repro.pt.
repro.pt holds values from your data and your model: look at it before you share it.
"""

from pathlib import Path

import torch

data = torch.load(Path(__file__).with_name("repro.pt"), weights_only=True)
'''
_NOT_FINITE = "is not finite"
# What follows the call, for each way to fail.
ENDINGS = {
    "raises": "",
    "forward": f'assert all(t.isfinite().all() for t in results), "the result {_NOT_FINITE}"',
    "backward": 'results[0].backward(data["gradient"])\n'
    f'assert all(t.grad.isfinite().all() for t in leaves), "the gradient {_NOT_FINITE}"',
    "overwritten": "with torch.no_grad():\n"
    "    for tensor in (*leaves, results[0]):\n"
    "        tensor.add_(0)  # stands for the in-place change\n"
    "results[0].sum().backward()",
    "twice": "results[0].sum().backward()\nresults[0].sum().backward()",
}


class ReproCase(NamedTuple):
    operation: Any
    operands: Any  # (args, kwargs)
    ending: str  # a key of ENDINGS
    message: str = _NOT_FINITE  # what the error must contain
    gradient: torch.Tensor | None = None


def write(case: ReproCase | None) -> Repro | None:
    """Return nothing, and leave no file, unless the script was run and failed in the same way."""
    if case is None:
        return None
    session = current_session()
    name = f"repro-{session.progress.rank() or 0}"
    folder = os.path.join(os.path.dirname(session.writer.folder), name)
    os.makedirs(folder, 0o700, exist_ok=True)
    operands, gradient = tree_map(on_host, (case.operands, case.gradient))
    case = _shrunk(case._replace(operands=operands, gradient=gradient))
    script, data = os.path.join(folder, SCRIPT), os.path.join(folder, DATA)
    with contextlib.suppress(OSError, TypeError):
        text, tensors = _source(case)
        if sum(map(size_of, tensors.values())) > MAX_BYTES:
            return None
        torch.save(tensors, data)
        with open(script, "w") as file:
            file.write(text)
        if _fails_in_same_way(lambda: runpy.run_path(script), case):
            return Repro(folder=name, shapes=tuple(tuple(each.shape) for each in tensors.values()))
    for path in (script, data):
        with contextlib.suppress(OSError):
            os.unlink(path)
    return None


def _source(case: ReproCase) -> tuple[str, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    leaves: list[str] = []
    lines = []

    def as_code(name: str, thing: Any) -> str:
        if isinstance(thing, torch.Tensor):
            name = {"self": "x", "input": "x"}.get(name, name)
            tensors[name] = thing.clone()
            lines.append(f'{name} = data["{name}"]')
            has_backward = case.ending not in ("raises", "forward")
            if has_backward and thing.is_floating_point() and not name.startswith("running_"):
                leaves.append(name)
                lines[-1] += ".requires_grad_()"
            return name
        if isinstance(thing, (list, tuple)):
            return f"[{', '.join(as_code(f'{name}_{at}', item) for at, item in enumerate(thing))}]"
        return _literal(thing)

    args, kwargs = case.operands
    names = [parameter.name for parameter in case.operation._schema.arguments]
    given = [as_code(name, thing) for name, thing in zip(names, args, strict=False)]
    given += [f"{name}={as_code(name, thing)}" for name, thing in kwargs.items()]
    if case.gradient is not None:
        tensors["gradient"] = case.gradient.clone()
    call = f"torch.ops.{case.operation}({', '.join(given)})"
    if leaves:
        lines.append(f"leaves = [{', '.join(leaves)}]")
    lines += ['for name, tensor in data.items():\n    print(f"{name} = {tensor}")', ""]
    if case.ending == "raises":
        lines.append(call)
    else:
        lines += [f"result = {call}", "results = result if isinstance(result, tuple) else [result]"]
    summary = f"`{case.operation}` fails on these operands as it did in training."
    head = _HEAD.format(summary=summary, version=torch.__version__)
    return head + "\n".join([*lines, ENDINGS[case.ending]]).rstrip() + "\n", tensors


def _literal(thing: Any) -> str:
    if isinstance(thing, float) and not math.isfinite(thing):
        return f'float("{thing}")'
    if isinstance(thing, torch.device):
        return 'torch.device("cpu")'
    plain = (bool, int, float, str, type(None), torch.dtype, torch.layout, torch.memory_format)
    if isinstance(thing, plain):
        return repr(thing)
    raise TypeError(f"cannot write a {type(thing).__name__}")


def _fails_in_same_way(run: Callable[[], object], case: ReproCase) -> bool:
    quiet = contextlib.redirect_stdout(io.StringIO())
    try:
        with quiet, no_warnings(), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            run()
    except Exception as error:
        return case.message in str(error)
    return False


def _fails(case: ReproCase) -> bool:
    try:
        text, tensors = _source(case)
    except TypeError:
        return False
    body = text.partition("weights_only=True)\n")[2]
    return _fails_in_same_way(lambda: exec(body, {"torch": torch, "data": tensors}), case)


def _shrunk(case: ReproCase) -> ReproCase:
    """Halve, while it still fails, the first axis of all the tensors that share its size."""
    for number in range(len(_tensors(case))):
        while _tensors(case)[number].dim() and (rows := len(_tensors(case)[number])) > 1:
            parts = (slice(rows // 2), slice(rows // 2, rows))
            halves = (_with_rows(case, rows, part) for part in parts)
            if (smaller := next(filter(_fails, halves), None)) is None:
                break
            case = smaller
    return case


def _tensors(case: ReproCase) -> list[torch.Tensor]:
    tensors = [leaf for leaf in tree_leaves(case.operands) if isinstance(leaf, torch.Tensor)]
    # An embedding table with fewer rows would fail too, but for another reason.
    return tensors[1:] if _has_table(case) else tensors


def _has_table(case: ReproCase) -> bool:
    return "embedding" in str(case.operation) or "index" in str(case.operation)


def _with_rows(case: ReproCase, rows: int, part: slice) -> ReproCase:
    table = case.operands[0][0] if _has_table(case) else None

    def cut(thing: Any) -> Any:
        fits = isinstance(thing, torch.Tensor) and thing is not table and thing.shape[:1] == (rows,)
        return thing[part] if fits else thing

    operands, gradient = tree_map(cut, (case.operands, case.gradient))
    return case._replace(operands=operands, gradient=gradient)
