"""Reads the user's line, the operator and the step's phase from an allocation's stack."""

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


class BlockStack(NamedTuple):
    # "forward", "backward", "optimizer", "loading", "inputs", "zero_grad", "workspace"; or unknown
    phase: str = ""
    operator: str = ""
    frame: Frame | None = None  # the user's innermost
    caller: Frame | None = None  # the user's innermost outside every module's call


class _FrameInfo(NamedTuple):
    phase: str = ""
    operator: str = ""
    frame: Frame | None = None


class StackReader:
    """Reads stacks, and caches each frame's result, since a snapshot's stacks share frames."""

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._stacks: dict[tuple[int, ...], BlockStack] = {}
        self._frames: dict[int, _FrameInfo] = {}

    def read(self, frames: Any) -> BlockStack:
        """Reads `frames`, innermost first. They must outlive this object, which caches by id."""
        if not frames or not isinstance(frames, list | tuple):
            return BlockStack()
        frames = frames[:MAX_FRAMES]
        key = tuple(map(id, frames))
        if key not in self._stacks:
            for frame in frames:
                if id(frame) not in self._frames:
                    self._frames[id(frame)] = _frame_info(frame, self._own_packages)
            self._stacks[key] = _stack([self._frames[identity] for identity in key])
        return self._stacks[key]


def _stack(infos: list[_FrameInfo]) -> BlockStack:
    phases = [info.phase for info in infos if info.phase]
    phase = phases[0] if phases else ""
    if phase == "forward" and "backward" in phases:  # a checkpoint runs it again
        phase = "backward"
    calls = [at for at, info in enumerate(infos) if info.phase == "forward"]
    frame = next((info.frame for info in infos if info.frame), None)
    outside = (info.frame for info in infos[calls[-1] :] if info.frame) if calls else iter(())
    operator = next((info.operator for info in reversed(infos) if info.operator), "")
    return BlockStack("" if phase == "closure" else phase, operator, frame, next(outside, None))


def _frame_info(frame: Any, own_packages: tuple[str, ...]) -> _FrameInfo:
    if not isinstance(frame, dict):
        return _FrameInfo()
    file, name, line = frame.get("filename"), frame.get("name"), frame.get("line")
    if not (isinstance(file, str) and isinstance(name, str) and isinstance(line, int)):
        return _FrameInfo()
    if not _PYTHON.search(file) or line.bit_length() > 64:
        if operator := _OPERATOR.match(name):
            return _FrameInfo(operator=f"aten::{operator[1]}")
        if node := _NODE.match(name):
            return _FrameInfo("backward", node[1])
        phase = "backward" if _ENGINE in name else "workspace" if _WORKSPACE.search(name) else ""
        return _FrameInfo(phase)
    if is_own(file, own_packages):
        return _FrameInfo(frame=Frame(file=file, line=line, function=name, own=True))
    return _FrameInfo(_phase(file.replace("\\", "/"), name))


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
