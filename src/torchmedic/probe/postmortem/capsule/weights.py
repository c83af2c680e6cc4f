"""Finds the job's weights, and names them so that a relaunch finds the same ones."""

from __future__ import annotations

from collections import Counter
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ...core import integration, optimizers
from ...core.modules import Modules
from ...introspect.heap import instances
from ...introspect.tensors import on_host

LAZY_VALUE = 0.01  # stands for the initial weights of a lazy layer, which has none yet


def _roots() -> list[nn.Module]:
    """Return the outermost modules with parameters. The heap is searched, to find copies too."""
    modules = [module for module in instances(nn.Module)[0] if "_modules" in module.__dict__]
    inner = {id(child) for module in modules for child in module._modules.values()}
    roots = [module for module in modules if id(module) not in inner]
    roots = [root._modules.get("_orig_mod") or root for root in roots]
    roots = [root for root in roots if next(nn.Module.parameters(root), None) is not None]
    return sorted(roots, key=lambda root: Modules.current().serials.get(root) or float("inf"))


def named_tensors(with_lazy: bool = False) -> dict[str, torch.Tensor]:
    """Name the parameters, buffers, and tensors that only an optimizer holds: "Net#0/fc.weight"."""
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
    return {name: t for name, t in named.items() if (with_lazy if is_lazy(t) else not t.is_meta)}


def short_name(name: str) -> str:
    return name.partition("/")[2]


def are_sharded(named: dict[str, torch.Tensor]) -> bool:
    libraries = integration.Integrations.current().all
    marks = ["_local_tensor", *(name for each in libraries for name in each.shard_attributes)]
    return any(hasattr(tensor, mark) for tensor in named.values() for mark in marks)


def are_replicated(named: dict[str, torch.Tensor]) -> bool:
    return any(name.startswith("DistributedDataParallel#") for name in named)


def load(saved: dict[str, Any]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each overwritten tensor with its earlier value."""
    named = named_tensors(with_lazy=True)
    fits = {n: n in saved and (is_lazy(t) or t.shape == saved[n].shape) for n, t in named.items()}
    # Trained layers beside fresh ones would make a model that never existed.
    changed = {n.partition("/")[0] for n, t in named.items() if not (fits[n] or _may_differ(t))}
    fitting = [name for name in named if fits[name] and name.partition("/")[0] not in changed]
    for name in fitting:
        if is_lazy(lazy := cast(Any, named[name])):
            lazy.materialize(saved[name].shape)
            nn.init.constant_(lazy, LAZY_VALUE)
    earlier = [(named[name], on_host(named[name])) for name in fitting]
    with torch.no_grad():
        for name in fitting:
            value = saved[name]
            # The capsule dates from after the forward pass, which puts NaN in running statistics.
            if named[name].requires_grad or not value.isnan().any():
                named[name].copy_(value)
    return earlier


def _may_differ(tensor: torch.Tensor) -> bool:
    """A buffer may be a cache that grows, and a lazy layer may never have been called."""
    return is_lazy(tensor) or not isinstance(tensor, nn.Parameter)


def module_path(module: nn.Module | None) -> str | None:
    if module is None:
        return None
    named = (pair for root in _roots() for pair in nn.Module.named_modules(root))
    return next((path for path, each in named if each is module), None)
