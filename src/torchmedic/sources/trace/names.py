"""Classifies trace events by their names."""

from __future__ import annotations

import enum
import re


class Role(enum.Enum):
    """An operator's or annotation's part in a step, by the pattern that its name starts with."""

    STEP = r"ProfilerStep#\d{1,15}$"
    LOADER = (
        r"enumerate\(Data(?:Loader|Pipe)\)|\[pl\].*_dataloader_next$"
        # What people call the block that they annotate themselves.
        r"|(?i:\W*(?:data[ _.-]?(?:load(?:ing|er)?|fetch|wait)|(?:load|get|next|fetch)[ _-]?"
        r"(?:train_|next_)?(?:data|batch))\W*$)"
    )
    OPTIMIZER = r"Optimizer\.step#"
    ZERO_GRAD = r"Optimizer\.zero_grad#"
    BACKWARD = r"autograd::engine::evaluate_function|[\w:]+Backward\d*$|[\w:]*AccumulateGrad$"
    COMPILE = r"_compile(?:\.<locals>)?(?:\.compile_inner)? \(dynamo_timed\)|entire_frame_compile$"
    COMPILED = r"Torch-Compiled Region"
    HOST_COLLECTIVE = r"(?:gloo|mpi|ucc|ccl):\w"

    __hash__ = object.__hash__  # Enum's own is written in Python, and would run for every event


class Work(enum.IntEnum):
    """The kinds of work that a GPU does."""

    COMPUTE = 0
    COMMUNICATION = 1
    COPY = 2

    __hash__ = int.__hash__


_ROLES = [(re.compile(role.value), role) for role in Role]
_COLLECTIVE_KERNEL = re.compile(
    r"(?:void )?(?:[nr]ccl|msccl|oneccl)|.*(?:[nr]ccl(?:Dev)?Kernel|deep_ep::|cross_device_reduce)"
)
_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
_INTERNAL = ("autograd::", "torch::autograd", "torch::jit", "c10d", "_c10d")
MAX_NAME_LENGTH = 120

COLLECTIVE = re.compile(r"(?:nccl|rccl|xccl|gloo|mpi|ucc|ccl):\w")
# Most calls of the runtime only ask it something. Old CUPTI calls new entry points INVALID.
NOTABLE_CALL = re.compile(r"Launch|Enqueue|Memcpy|Memset|Synchronize|Free$|^INVALID$")
KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel")
BLOCKING_CALL = re.compile(r"Synchronize|Free$|Memcpy(?!.*Async)")


def role_of(name: str) -> Role | None:
    return next((role for pattern, role in _ROLES if pattern.match(name)), None)


def work_of(name: str) -> Work:
    """Classifies an event that the trace calls a kernel."""
    if _COLLECTIVE_KERNEL.match(name):
        return Work.COMMUNICATION
    return Work.COPY if name.startswith(("Memcpy", "Memset", "dma")) else Work.COMPUTE


def is_operator(name: str) -> bool:
    """Whether it computes, like `aten::mm`, and is not an internal of autograd or c10d."""
    return "::" in name and not name.startswith(_INTERNAL)


def short_kernel(name: str) -> str:
    """Returns the name without its C++ types, which can run to thousands of characters."""
    if name.startswith(("Memcpy", "Memset")):
        return name[:MAX_NAME_LENGTH]
    short, changes = name[:20_000].removeprefix("void "), 1
    while changes:
        short, changes = _BRACKETS.subn("", short)
    return (short.replace("::::", "::").strip(": ") or name)[:MAX_NAME_LENGTH]
