"""The memory events of a profiler that the user ran, without torchmedic's hooks in the steps."""

from __future__ import annotations

import bisect
import functools
import os
import sys
from typing import Any

import torch
from torch import nn

from ...core.own_code import Site, is_own_file
from ...introspect.heap import instances
from .blocks import ACTIVATIONS, EARLIER, GRADIENTS, INPUTS, OTHER, Block, Label, Ledger, Ledgers
from .census import Census
from .clock import BACKWARD, DATA
from .tree import Context, Operator, Tree

NEVER = 1 << 63


class Unusable(Exception):
    """Why this profiler has no timeline to give."""


def allocations(profiler: object, device: object = None) -> dict[str, Any]:
    """`model.profiled.Allocations`, of `device` or else of the one with the highest peak."""
    results = _results(profiler)
    modules, optimizers = instances(nn.Module, torch.optim.Optimizer)
    census = Census(modules, optimizers, [])
    tree = Tree(results, functools.partial(_in_python, census.paths))
    ledgers = Ledgers()
    for time, name, address, size, total, within in tree.allocations:
        ledger = ledgers[name]
        if size > 0:
            ledger.allocate(time, address, size, within)
        elif not ledger.free(time, address) and name != "cpu":  # it is older than the profiler
            ledger.add_older(address, -size, EARLIER)
            ledger.free(time, address)
        ledger.allocator_peak = max(ledger.allocator_peak or 0, total)
    ledger = _chosen(ledgers, device)
    _label_by_life(ledger, tree)
    _label_by_census(ledger, census)
    _label_inputs(ledger, tree)
    first = next(each for each in tree.allocations if each.device == ledger.device)
    if ledger.device == "cpu":  # its count leaves out what is older than the profiler
        ledger.allocator_peak = None
    else:
        known = sum(block.size for block in ledger.blocks if block.born is None)
        ledger.add_older(-1, first.total - first.size - known, EARLIER)
    steps = [start for name, start, _ in tree.marks if name.startswith("ProfilerStep#")]
    return ledger.as_record(min([first.time, *steps]), NEVER, steps)


def _results(profiler: object) -> Any:
    if not isinstance(profiler, (torch.profiler.profile, torch.autograd.profiler.profile)):
        raise Unusable(f"it needs a torch.profiler.profile, and got a {type(profiler).__name__}")
    if not profiler.profile_memory:
        raise Unusable("the profiler recorded no memory: make it with profile_memory=True")
    results = getattr(getattr(profiler, "profiler", profiler), "kineto_results", None)
    if results is None:
        raise Unusable(
            "the profiler has no finished steps: call this after its `with` block or in "
            "on_trace_ready, and let its schedule reach the active steps"
        )
    return results


def _chosen(ledgers: Ledgers, device: object) -> Ledger:
    if not ledgers.in_use():
        raise Unusable("the profiler saw no allocation; it only follows the thread that started it")
    wanted = f"cuda:{device}" if isinstance(device, int) else str(device)
    named = [each for name, each in ledgers.items() if wanted in (name, name.partition(":")[0])]
    if device is not None and not named:
        raise Unusable(f"nothing was allocated on {wanted}, only on {', '.join(ledgers)}")
    fitting = ledgers.in_use() if device is None else named
    return max(fitting, key=lambda ledger: ledger.allocator_peak or 0)


def _in_python(paths: dict[int, str], fields: Any, within: Context) -> Context:
    caller = fields.caller
    if file := _own_file(caller.file_name):
        within = within._replace(site=Site(file, caller.line_number, caller.function_name))
    if module := getattr(fields, "module", None):
        within = within._replace(module=paths.get(module.self_ptr) or module.cls_name)
    return within


@functools.cache
def _own_file(name: str) -> str | None:
    """The profiler cuts the entry of `sys.path` off each file's name."""
    paths = (os.path.abspath(os.path.join(entry, name)) for entry in (*sys.path, ""))
    file = next(filter(os.path.isfile, paths), None)
    return file if file and is_own_file(file, name.replace(os.sep, ".")) else None


def _label_by_life(ledger: Ledger, tree: Tree) -> None:
    """A gradient is what a backward pass leaves behind, and an activation what it frees."""
    passes = _passes(tree)
    starts = [start for start, _ in passes]
    for block in ledger.blocks:
        if block.born is None:
            continue
        within, died = block.maker, block.died or NEVER
        operator, number = within.operator, bisect.bisect(starts, block.born)
        is_forward = (operator and operator.trained) or (within.module and not within.phase)
        is_saved = number < len(passes) and passes[number][0] < died < passes[number][1]
        if operator and died < operator.end:  # scratch space
            category = OTHER
        elif within.phase == BACKWARD:
            category = GRADIENTS if died > passes[number - 1][1] else OTHER
        elif within.phase == DATA:
            category = INPUTS
        elif is_forward or is_saved:
            category = ACTIVATIONS
        else:
            category = OTHER
        at = tree.maker(operator) or within
        block.label = Label(category, operator.name if operator else "", at.module, at.site)


def _passes(tree: Tree) -> list[tuple[int, int]]:
    """Each backward pass lasts until its last node ends and another operator follows."""
    others = sorted(operator.start for operator in tree.operators)
    passes: dict[int, tuple[int, int]] = {}
    for node in tree.nodes:
        following = bisect.bisect(others, node.start)
        passes[following] = passes.get(following, (node.start,))[0], node.end
    return list(passes.values())


def _label_by_census(ledger: Ledger, census: Census) -> None:
    """Weights and optimizer state never move, so their addresses of now identify them."""
    # Gradients only stay too if they are zeroed in place, and then no pass leaves new ones.
    remade = any(block.label.category == GRADIENTS for block in ledger.blocks)
    for storage, label in (*census.state(), *(() if remade else census.gradients())):
        if str(storage.device) == ledger.device:
            ledger.add_older(storage.data_ptr(), storage.nbytes(), label)
            if block := ledger.at(NEVER, storage.data_ptr()):
                block.seen_as(label)


def _label_inputs(ledger: Ledger, tree: Tree) -> None:
    """With `record_shapes`: what the forward pass reads and did not make."""
    for operator in tree.operators:
        if operator.trained:
            for block in _read_by(operator, ledger):
                if block.label.category == OTHER and block.born is not None:
                    block.seen_as(Label(INPUTS))


def _read_by(operator: Operator, ledger: Ledger) -> list[Block]:
    given = (getattr(each, "storage_data_ptr", None) for each in operator.event.extra_fields.inputs)
    return [block for at in given if at and (block := ledger.at(operator.start, at))]
