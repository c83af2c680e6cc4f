"""Gathers what can be measured around one exception."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from ..core.watcher import DEVICE_FAILED, came_from_signal_handler, record_bug
from ..introspect import datasets
from ..schema.error_context import ErrorContext
from . import device_failure, loader_errors, loss_dataflow, offending_samples, out_of_range
from .fetch_state import FetchState
from .field_matching import batch_in_use
from .models import Models
from .stack import Stack

DDP_ERRORS = r"finished reduction|ready only once|graph has changed|Module has parameters that"


def examine(message: str, stack: Stack, fetch: FetchState | None, may_reload: bool) -> ErrorContext:
    """`fetch` is given if the error is a loader's. What was measured before a failure is kept."""
    context = ErrorContext()
    try:
        for fuller in _measure(message, stack, fetch, may_reload):
            context = fuller
        if (found := context.out_of_range) and found.kind == "embedding":
            tokenizer = out_of_range.tokenizer_in(stack)
            context = replace(context, out_of_range=out_of_range.with_tokens(found, tokenizer))
    except Exception as error:
        if came_from_signal_handler(error):
            raise
        record_bug("the error could not be examined in full", error)
    return context


def _measure(
    message: str, stack: Stack, fetch: FetchState | None, may_reload: bool
) -> Iterator[ErrorContext]:
    """Yields the context again each time that it has grown."""
    if pid := loader_errors.dead_worker(message, stack):
        yield loader_errors.examine_dead_worker(pid, may_reload)
    elif re.search(DEVICE_FAILED, message) and "out of memory" not in message:
        yield device_failure.examine(stack, may_reload)
    elif re.search(DDP_ERRORS, message):
        from . import reduction

        yield ErrorContext(reduction=reduction.examine(message, stack))
    elif fetch:
        yield loader_errors.examine_fetch(fetch, stack, may_reload)
    else:
        yield from _measure_model(message, stack, may_reload)


def _measure_model(message: str, stack: Stack, may_reload: bool) -> Iterator[ErrorContext]:
    models = Models(stack)
    yield (context := ErrorContext(layers=models.layers(), empty_layers=models.empty_layers()))
    if batch := batch_in_use(stack):
        yield (context := replace(context, batch=datasets.batch_record(batch)))
    if violation := out_of_range.find(message, stack, models):
        described = violation.record(models)
        yield replace(context, out_of_range=described)
        if traced := offending_samples.trace(violation, described, stack, may_reload):
            context = replace(context, batch=traced.batch or context.batch)
            yield replace(context, out_of_range=traced.out_of_range, bad_samples=traced.bad_samples)
    elif "a second time" in message and stack.own:
        yield replace(context, carried=loss_dataflow.carried_tensors(stack, models))
    elif "does not require grad" in message:
        parameters = models.parameters()
        yield replace(
            context,
            grad_enabled=torch.is_grad_enabled(),
            parameters=len(parameters),
            trainable=sum(parameter.requires_grad for parameter in parameters),
            cut=loss_dataflow.graph_cut(stack.own) if stack.own else None,
        )
