"""The models that DistributedDataParallel wraps, and the parameters that it manages."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ..core.own_code import builder_of
from ..core.session import SessionState
from ..core.side_table import SideTable


class DdpModel:
    def __init__(self, wrapper: Any) -> None:
        self.wrapper = weakref.ref(wrapper)
        self.built = builder_of(wrapper)
        # In the order of DDP's own list, to which its errors refer by number.
        self.managed = [
            (name, weakref.ref(p)) for name, p in unignored_parameters(wrapper) if p.requires_grad
        ]
        self.synced_forwards = 0  # forward passes after which DDP averages the gradients
        self.last_synced_step = -1


class DdpModels(SessionState):
    """The `replicas` watcher keeps these up to date."""

    def __init__(self) -> None:
        self.by_wrapper: SideTable[DdpModel] = SideTable()


def unignored_parameters(wrapper: Any) -> list[tuple[str, torch.Tensor]]:
    """The model's named parameters, without those that DDP was told to ignore."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in wrapper.module.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if f"{path}.{name}" not in wrapper.parameters_to_ignore:
                found.setdefault(id(parameter), (f"{path}.{name}".lstrip("."), parameter))
    return list(found.values())
