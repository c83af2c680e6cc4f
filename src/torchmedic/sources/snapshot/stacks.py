"""What an allocation's stack says: the user's line, the operator, and the phase of the step."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from torchmedic.probe.schema.base import Frame
from torchmedic.sources.ownership import is_own

MAX_FRAMES = 1000
_PYTHON = re.compile(r"\.py$|^<(?:ipython-input|stdin|cell|command-|python-input)")
_OPERATOR = re.compile(r"at::_ops::([a-z0-9_]+?)(?:_[A-Z]\w*)?::")  # without `_Tensor`
_NODE = re.compile(r"torch::autograd::(?:generated::)?(\w+Backward\d*|AccumulateGrad)::apply")
_ENGINE = "torch::autograd::Engine::"
_WORKSPACE = re.compile(r"getNewWorkspace|getCurrentCUDABlasHandle|getCUDABlasLtWorkspace")
_TO_DEVICE = ("send_to_device", "move_data_to_device", "_prepare_input")
_LOADING = ("_apply", "load_state_dict", "from_pretrained", "default_restore_location")


class Stack(NamedTuple):
    # "forward", "backward", "optimizer", "loading", "inputs", "zero_grad", "workspace"; or unknown
    phase: str = ""
    operator: str = ""
    frame: Frame | None = None  # the user's innermost
    caller: Frame | None = None  # the user's innermost outside every module's call


class _Clue(NamedTuple):
    phase: str = ""
    operator: str = ""
    frame: Frame | None = None


class Stacks:
    """Frames are shared between a snapshot's stacks, so each is read only once."""

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._clues: dict[int, _Clue] = {}

    def read(self, frames: Any) -> Stack:
        """`frames` are innermost first, and must stay alive for as long as this object."""
        if not frames or not isinstance(frames, list | tuple):
            return Stack()
        frames = frames[:MAX_FRAMES]
        key = tuple(map(id, frames))
        if key not in self._stacks:
            self._stacks[key] = _stack([self._clue(frame) for frame in frames])
        return self._stacks[key]

    def _clue(self, frame: Any) -> _Clue:
        if id(frame) not in self._clues:
            self._clues[id(frame)] = _clue(frame, self._own_packages)
        return self._clues[id(frame)]


def _stack(clues: list[_Clue]) -> Stack:
    phases = [clue.phase for clue in clues if clue.phase]
    phase = phases[0] if phases else ""
    if phase == "forward" and "backward" in phases:  # a checkpoint runs it again
        phase = "backward"
    calls = [at for at, clue in enumerate(clues) if clue.phase == "forward"]
    frame = next((clue.frame for clue in clues if clue.frame), None)
    outside = (clue.frame for clue in clues[calls[-1] :] if clue.frame) if calls else iter(())
    operator = next((clue.operator for clue in reversed(clues) if clue.operator), "")
    return Stack("" if phase == "closure" else phase, operator, frame, next(outside, None))


def _clue(frame: Any, own_packages: tuple[str, ...]) -> _Clue:
    if not isinstance(frame, dict):
        return _Clue()
    file, name, line = frame.get("filename"), frame.get("name"), frame.get("line")
    if not (isinstance(file, str) and isinstance(name, str) and isinstance(line, int)):
        return _Clue()
    if not _PYTHON.search(file) or line.bit_length() > 64:
        if operator := _OPERATOR.match(name):
            return _Clue(operator=f"aten::{operator[1]}")
        if node := _NODE.match(name):
            return _Clue("backward", node[1])
        phase = "backward" if _ENGINE in name else "workspace" if _WORKSPACE.search(name) else ""
        return _Clue(phase)
    if is_own(file, own_packages):
        return _Clue(frame=Frame(file=file, line=line, function=name, own=True))
    return _Clue(_phase(file.replace("\\", "/"), name))


def _phase(file: str, function: str) -> str:
    if function == "zero_grad":
        return "zero_grad"
    if function in ("closure", "_wrap_closure"):  # an optimizer calls it, but it is the model's
        return "closure"
    if function in _TO_DEVICE or "torch/utils/data/" in file:
        return "inputs"
    if "torch/optim/" in file:
        return "optimizer"
    if function in _LOADING or (function == "__init__" and "torch/nn/modules/" in file):
        return "loading"
    if "torch/autograd/" in file and function in ("backward", "_engine_run_backward", "grad"):
        return "backward"
    if file.endswith("torch/utils/checkpoint.py") and function in ("backward", "unpack_hook"):
        return "backward"
    return "forward" if function == "_call_impl" else ""
