"""Gathers what can be measured around one exception."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from ..core.watcher import DEVICE_FAILED, came_from_signal_handler, record_bug
from ..introspect import datasets
from . import Record, carriers, dataflow, device, loading, out_of_range, provenance
from .models import Models
from .stack import Stack

DDP_REFUSED = r"finished reduction|ready only once|graph has changed|Module has parameters that"


def examine(message: str, stack: Stack, fetch: Record | None, may_reload: bool) -> Record:
    """`fetch` is what the fetcher was doing, if the error is a loader's."""
    scene: Record = {}
    if pid := loading.dead_worker(message, stack):
        _attempt(lambda: scene.update(loading.of_dead_worker(pid, may_reload)))
    elif re.search(DEVICE_FAILED, message) and "out of memory" not in message:
        _attempt(lambda: scene.update(device.examine(stack, may_reload)))
    elif re.search(DDP_REFUSED, message):
        from . import reduction

        _attempt(lambda: scene.update(reduction=reduction.examine(message, stack)))
    elif fetch:
        feed = loading.feed_on(stack)
        _attempt(lambda: scene.update(loading.of_fetch(fetch, feed, may_reload)))
    else:
        _attempt(lambda: _examine_model(scene, message, stack, may_reload))
    return scene


def _examine_model(scene: Record, message: str, stack: Stack, may_reload: bool) -> None:
    models = Models(stack)
    scene.update(layers=models.layers(), empty_layers=models.empty_layers())
    if delivery := carriers.batch_in_use(stack):
        scene["batch"] = datasets.batch_record(delivery)
    if found := out_of_range.find(message, stack, models):
        scene["breach"] = found.record(models)
        for_scene, for_breach = provenance.trace(found, stack, may_reload)
        scene.update(for_scene)
        scene["breach"].update(for_breach)
        if found.kind == "embedding":
            scene["breach"].update(out_of_range.tokenizer_facts(scene["breach"]["values"], stack))
    elif "a second time" in message and stack.own:
        scene["carried"] = dataflow.carried(stack, models)
    elif "does not require grad" in message:
        parameters = models.parameters()
        scene.update(
            grad_enabled=torch.is_grad_enabled(),
            parameters=len(parameters),
            trainable=sum(parameter.requires_grad for parameter in parameters),
            cut=stack.own and dataflow.cut(stack.own),
        )


def _attempt(step: Callable[[], None]) -> None:
    """What was measured before a failure is still worth keeping."""
    try:
        step()
    except Exception as error:
        if came_from_signal_handler(error):
            raise
        record_bug("the error could not be examined in full", error)
