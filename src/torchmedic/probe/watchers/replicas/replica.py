"""This rank's copy of one model that DDP wraps."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import torch

from ...core import device_values, optimizers
from ...core.own_code import builder_of, frame_at
from ...core.watcher import Watcher
from . import sums
from .forward import Lookout

MAX_MANAGED, MAX_OTHERS = 24, 8  # parameters whose sums are taken
FIRST_READINGS, LAST_READINGS = 24, 12
MAX_LOOKOUTS = 2


class Replica:
    def __init__(self, wrapper: Any, ordinal: int) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.ordinal = ordinal
        self.built = builder_of(wrapper)
        self.group: list[int] = torch.distributed.get_process_group_ranks(wrapper.process_group)
        # In the order of DDP's own list, to which its errors refer by number.
        self.managed = [(name, weakref.ref(p)) for name, p in _named(wrapper) if p.requires_grad]
        self.synced = 0  # forward passes after which DDP averages the gradients
        self.synced_in = -1  # the step of the latest
        self._steps = self._unsynced = 0
        self._first_unsynced: int | None = None
        self._synced_at: dict[int, int] = {}  # `synced` at each optimizer's last step
        self._read_at = -1
        self._parameters: list[dict[str, Any]] = []
        self._read: list[weakref.ref[torch.Tensor]] = []
        self._first: list[dict[str, Any]] = []
        self._last: deque[dict[str, Any]] = deque(maxlen=LAST_READINGS)
        self._lookout: Lookout | None = None
        self._lookouts = 0
        self._deliberate = self._ended_unsynced = False

    def is_stepped_by(self, optimizer: Any) -> bool:
        held = set(map(id, optimizers.parameters(optimizer)))
        return any(id(parameter()) in held for _, parameter in self.managed)

    def is_due(self) -> bool:
        if not _is_round(self._steps) or self._read_at == self._steps:
            return False
        return not device_values.is_capturing()

    def read(self, optimizer: Any, step: int) -> None:
        """Before an update, and so after any averaging of the job's own."""
        wrapper = self.wrapper()
        if wrapper is None:
            return
        self._read_at = self._steps
        self._deliberate = self._deliberate or _drifts_on_purpose(wrapper, optimizer)
        self._choose(wrapper, optimizer)
        rate = optimizer.param_groups[0].get("lr")
        reading = {
            "updates": self._steps,
            "step": step,
            "rate": rate if type(rate) is float and math.isfinite(rate) else None,
            "sums": sums.sums([parameter() for parameter in self._read]),
        }
        (self._first if len(self._first) < FIRST_READINGS else self._last).append(reading)

    def stepped(self, optimizer: Any, step: int, watcher: Watcher) -> None:
        wrapper = self.wrapper()
        if wrapper is None:
            return
        self._steps += 1
        if self._lookout:
            self._lookout.stop()
        before, self._synced_at[id(optimizer)] = self._synced_at.get(id(optimizer), 0), self.synced
        if self.synced > before:
            self._ended_unsynced = not wrapper.require_forward_param_sync
        elif _relies_on_reducer(wrapper):
            self._unsynced += 1
            self._first_unsynced = step if self._first_unsynced is None else self._first_unsynced
            if self._lookouts < MAX_LOOKOUTS and not (self._lookout and self._lookout.site):
                self._lookouts += 1
                self._lookout = Lookout(wrapper.module, watcher)

    def _choose(self, wrapper: Any, optimizer: Any) -> None:
        """A spread of DDP's parameters, and those that are trained without its knowledge."""
        if not self._read:
            stride = -(-len(self.managed) // MAX_MANAGED)
            for name, parameter in self.managed[::stride]:
                self._add(name, parameter(), "managed")
        known = {id(each()) for each in (*self._read, *(each for _, each in self.managed))}
        others = [
            p for p in optimizers.parameters(optimizer) if id(p) not in known and p.requires_grad
        ]
        room = MAX_OTHERS - sum(each["kind"] != "managed" for each in self._parameters)
        if others and room > 0:
            inside = {id(p) for p in wrapper.module.parameters()}
            names = {id(p): name for name, p in _named(wrapper)}
            for other in others[:room]:
                if id(other) in names:
                    self._add(names[id(other)], other, "late")
                elif id(other) not in inside:  # else DDP was told to ignore it
                    self._add(str(list(other.shape)), other, "outside")

    def _add(self, name: str, parameter: torch.Tensor | None, kind: str) -> None:
        if parameter is not None and sums.is_plain(parameter):
            self._parameters.append({"name": name, "kind": kind})
            self._read.append(weakref.ref(parameter))

    def record(self, optimizer: Any) -> dict[str, Any]:
        lookout = self._lookout
        return {
            "ordinal": self.ordinal,
            "first_rank": min(self.group),
            "copies": len(self.group),
            "built": frame_at(self.built),
            "optimizer": frame_at(optimizers.state_of(optimizer).built),
            "parameters": self._parameters,
            "readings": [*self._first, *self._last],
            "updates": self._steps,
            "unsynced": self._unsynced,
            "first_unsynced": self._first_unsynced,
            "forward": frame_at(lookout.site) if lookout else None,
            "through_wrapper": bool(lookout and lookout.through_wrapper),
            "ended_unsynced": self._ended_unsynced,
            "deliberate": self._deliberate,
        }


def _named(wrapper: Any) -> list[tuple[str, torch.Tensor]]:
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in wrapper.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if f"{path}.{name}" not in wrapper.parameters_to_ignore:
                found.setdefault(id(parameter), (f"{path}.{name}".lstrip("."), parameter))
    return list(found.values())


def _is_round(updates: int) -> bool:
    """At these, a job that averages its weights by itself has just done so."""
    if updates <= 100:
        return updates < 5 or updates % 8 == 0 or updates % 10 == 0
    return updates % (40 if updates <= 1000 else 200) == 0


def _relies_on_reducer(wrapper: Any) -> bool:
    others = ("_use_python_reducer", "_delay_all_reduce_all_params")
    return not any(getattr(wrapper, name, False) for name in others)


def _drifts_on_purpose(wrapper: Any, optimizer: Any) -> bool:
    """Local SGD lets the copies drift. Under `join` the ranks do not take the same steps."""
    hooks = [getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    return (
        not wrapper.require_backward_grad_sync
        or any("localsgd" in name.lower() for name in (*hooks, type(optimizer).__name__))
        or bool(getattr(getattr(wrapper, "_join_config", None), "enable", False))
    )
