"""Reads the memory events of a profiler that the user ran, with none of the probe's hooks."""

from __future__ import annotations

import bisect
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...core.own_code import Site, is_own_file
from ...introspect.heap import instances
from ...schema.profile import Allocations
from .allocation_log import (
    ACTIVATIONS,
    EARLIER,
    GRADIENTS,
    INPUTS,
    OTHER,
    AllocationLog,
    AllocationLogs,
    Purpose,
)
from .event_tree import EventContext, EventTree
from .phase_clock import BACKWARD, DATA
from .tensor_index import TensorIndex

NEVER = 1 << 63


class UnusableProfiler(Exception):
    """Why this profiler has no timeline to give."""


def allocations(profiler: object, device: object = None) -> Allocations:
    """Read the allocations on `device`, or else on the one with the highest peak."""
    results = _results(profiler)
    modules, optimizers = instances(nn.Module, torch.optim.Optimizer)
    index = TensorIndex(modules, optimizers, [])
    in_python = functools.partial(_in_python, index.paths, functools.cache(_own_file))
    tree = EventTree(results, in_python)
    logs = AllocationLogs()
    for time, name, address, size, total, within in tree.allocations:
        log = logs[name]
        if size > 0:
            log.allocate(time, address, size, within)
        elif not log.free(time, address) and name != "cpu":  # it is older than the profiler
            log.add_older(address, -size, EARLIER)
            log.free(time, address)
        log.allocator_peak = max(log.allocator_peak or 0, total)
    log = _chosen(logs, device)
    _label_by_lifetime(log, tree)
    _label_by_address(log, index)
    _label_inputs(log, tree)
    first = next(each for each in tree.allocations if each.device == log.device)
    if log.device == "cpu":  # its count leaves out what is older than the profiler
        log.allocator_peak = None
    else:
        known = sum(block.size for block in log.blocks if block.allocated_at is None)
        log.add_older(-1, first.total - first.size - known, EARLIER)
    steps = [start for name, start, _ in tree.marks if name.startswith("ProfilerStep#")]
    return log.as_record(min([first.time, *steps]), NEVER, steps)


def _results(profiler: object) -> Any:
    if not isinstance(profiler, (torch.profiler.profile, torch.autograd.profiler.profile)):
        kind = type(profiler).__name__
        raise UnusableProfiler(f"it needs a torch.profiler.profile, and got a {kind}")
    if not profiler.profile_memory:
        raise UnusableProfiler("the profiler recorded no memory: make it with profile_memory=True")
    results = getattr(getattr(profiler, "profiler", profiler), "kineto_results", None)
    if results is None:
        raise UnusableProfiler(
            "the profiler has no finished steps: call this after its `with` block or in "
            "on_trace_ready, and let its schedule reach the active steps"
        )
    return results


def _chosen(logs: AllocationLogs, device: object) -> AllocationLog:
    if not logs.in_use():
        raise UnusableProfiler(
            "the profiler saw no allocation; it only follows the thread that started it"
        )
    wanted = f"cuda:{device}" if isinstance(device, int) else str(device)
    named = [each for name, each in logs.items() if wanted in (name, name.partition(":")[0])]
    if device is not None and not named:
        raise UnusableProfiler(f"nothing was allocated on {wanted}, only on {', '.join(logs)}")
    fitting = logs.in_use() if device is None else named
    return max(fitting, key=lambda log: log.allocator_peak or 0)


def _in_python(
    paths: dict[int, str], own_file: Callable[[str], str | None], fields: Any, within: EventContext
) -> EventContext:
    caller = fields.caller
    if file := own_file(caller.file_name):
        within = within._replace(site=Site(file, caller.line_number, caller.function_name))
    if module := getattr(fields, "module", None):
        within = within._replace(module=paths.get(module.self_ptr) or module.cls_name)
    return within


def _own_file(name: str) -> str | None:
    """The profiler cuts the entry of `sys.path` off each file's name."""
    paths = (os.path.abspath(os.path.join(entry, name)) for entry in (*sys.path, ""))
    file = next(filter(os.path.isfile, paths), None)
    return file if file and is_own_file(file, name.replace(os.sep, ".")) else None


def _label_by_lifetime(log: AllocationLog, tree: EventTree) -> None:
    """A gradient is what a backward pass leaves behind, and an activation what it frees."""
    passes = _passes(tree)
    starts = [start for start, _ in passes]
    for block in log.blocks:
        if block.allocated_at is None:
            continue
        within, freed_at = block.context, block.freed_at or NEVER
        operator, number = within.operator, bisect.bisect(starts, block.allocated_at)
        is_forward = (operator and operator.trained) or (within.module and not within.phase)
        is_saved = number < len(passes) and passes[number][0] < freed_at < passes[number][1]
        if operator and freed_at < operator.end:  # scratch space
            category = OTHER
        elif within.phase == BACKWARD:
            category = GRADIENTS if freed_at > passes[number - 1][1] else OTHER
        elif within.phase == DATA:
            category = INPUTS
        elif is_forward or is_saved:
            category = ACTIVATIONS
        else:
            category = OTHER
        at = tree.maker(operator) or within
        block.purpose = Purpose(category, operator.name if operator else "", at.module, at.site)


def _passes(tree: EventTree) -> list[tuple[int, int]]:
    """Each backward pass lasts until its last node ends and another operator follows."""
    others = sorted(operator.start for operator in tree.operators)
    passes: dict[int, tuple[int, int]] = {}
    for node in tree.nodes:
        following = bisect.bisect(others, node.start)
        passes[following] = passes.get(following, (node.start,))[0], node.end
    return list(passes.values())


def _label_by_address(log: AllocationLog, index: TensorIndex) -> None:
    """Weights and optimizer state never move, so their current addresses identify them."""
    # Gradients only stay too if they are zeroed in place, and then no pass leaves new ones.
    remade = any(block.purpose.category == GRADIENTS for block in log.blocks)
    for storage, purpose in (*index.state(), *(() if remade else index.gradients())):
        if str(storage.device) == log.device:
            log.add_older(storage.data_ptr(), storage.nbytes(), purpose)
            if block := log.at(NEVER, storage.data_ptr()):
                block.note_use(purpose)


def _label_inputs(log: AllocationLog, tree: EventTree) -> None:
    """An input is what the forward pass reads and did not make. It needs `record_shapes`."""
    for operator in tree.operators:
        for given in operator.event.extra_fields.inputs if operator.trained else ():
            address = getattr(given, "storage_data_ptr", None)
            block = log.at(operator.start, address) if address else None
            if block and block.purpose.category == OTHER and block.allocated_at is not None:
                block.note_use(Purpose(INPUTS))
