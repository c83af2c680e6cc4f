"""Finds the job's weights, and names them so that a relaunch finds the same ones."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from .. import optimizers
from ..heap import instances
from ..postmortem.tensors import on_host
from ..watchers.layers import serials


def _roots() -> list[nn.Module]:
    """The outermost modules that hold parameters. Copies are among them, hence the search."""
    modules = [module for module in instances(nn.Module)[0] if "_modules" in module.__dict__]
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in inner]
    roots = [root._modules.get("_orig_mod") or root for root in roots]
    roots = [root for root in roots if next(nn.Module.parameters(root), None) is not None]
    return sorted(roots, key=lambda root: serials.get(root) or float("inf"))


def named_tensors() -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors that only an optimizer holds: "Net#0/fc.weight"."""
    named: dict[str, torch.Tensor] = {}
    seen: Counter[str] = Counter()
    for root in _roots():
        kind = type(root).__name__
        for name, tensor in (*nn.Module.named_parameters(root), *nn.Module.named_buffers(root)):
            # A replay runs without torch.compile, and so without its wrappers.
            named[f"{kind}#{seen[kind]}/{name.replace('_orig_mod.', '')}"] = tensor
        seen[kind] += 1
    held = set(map(id, named.values()))
    for number, optimizer in enumerate(optimizers.living()):
        for at, tensor in enumerate(optimizers.parameters(optimizer)):
            if id(tensor) not in held:
                named[f"optimizer#{number}/parameter {at}"] = tensor
    return {name: t for name, t in named.items() if not (nn.parameter.is_lazy(t) or t.is_meta)}


def trained_tensors() -> list[torch.Tensor]:
    held = [p for optimizer in optimizers.living() for p in optimizers.parameters(optimizer)]
    return [t for t in held or named_tensors().values() if t.requires_grad and not t.is_meta]


def short_name(name: str) -> str:
    return name.partition("/")[2]


def are_sharded(named: dict[str, torch.Tensor]) -> bool:
    marks = ("_local_tensor", "ds_id", "_is_flat_param", "_fsdp_flattened")
    return any(hasattr(tensor, mark) for tensor in named.values() for mark in marks)


def are_replicated(named: dict[str, torch.Tensor]) -> bool:
    return any(name.startswith("DistributedDataParallel#") for name in named)


def load(saved: dict[str, Any]) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], int]:
    """Returns each overwritten tensor with its earlier value, and how many found no place."""
    named = named_tensors()
    fitting = [name for name in saved if name in named and named[name].shape == saved[name].shape]
    earlier = [(named[name], on_host(named[name])) for name in fitting]
    with torch.no_grad():
        for name in fitting:
            value = saved[name]
            # The capsule dates from after the forward pass, which spoils running statistics.
            if named[name].requires_grad or not value.isnan().any():
                named[name].copy_(value)
    return earlier, len(saved) - len(fitting)


def module_path(module: nn.Module | None) -> str | None:
    if module is None:
        return None
    named = (pair for root in _roots() for pair in nn.Module.named_modules(root))
    return next((path for path, each in named if each is module), None)
