"""Decides whether a sample is at fault, by running the tape again with other rows and weights.

One bad row is not a bad sample: a model can reach a singular point of its loss on any row. A sample
is guilty only if the step passes without it, and fails with it on the initial weights too.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import torch
from torch.utils._pytree import tree_leaves

from .tape import Override
from .tracer import Event, Tracer, badness

SEARCH_SECONDS = 1.5


def guilty_rows(
    tracer: Tracer,
    event: Event,
    batch: list[torch.Tensor],
    initial: list[Override],
    reseed: Callable[[], None],
) -> tuple[list[int], bool]:
    """The rows without which the step passes, and whether they fail on other weights too."""
    rows = len(batch[0]) if batch and batch[0].dim() else 0
    batch = [tensor for tensor in batch if tensor.shape[:1] == (rows,)]
    if rows < 2 or event.result is None:
        return [], False
    if "ctc_loss" in event.name and not event.has_nan and event.result.shape == (rows,):
        # Its lengths are plain numbers on the tape, and they alone make a row infinite.
        return event.result.isinf().nonzero().flatten().tolist(), not event.result.isinf().all()

    def fails(overrides: list[Override]) -> bool:
        reseed()
        entry = tracer.tape.entries[event.entry]
        (args, kwargs), _ = tracer.tape.run(event.entry, overrides)
        result = entry.operation(*args, **kwargs)
        return any(map(badness, tree_leaves(args[0] if entry.written else result)))

    def without(suspects: list[int]) -> list[Override]:
        innocent = [row for row in range(rows) if row not in suspects]
        order = [innocent[row % len(innocent)] if row in suspects else row for row in range(rows)]
        return [(tensor, tensor[order]) for tensor in batch]

    deadline = time.monotonic() + SEARCH_SECONDS
    try:
        if not fails([]):
            return [], False
        for tried, suspects in enumerate(_suspects(event.result, rows)):
            if not fails(without(suspects)):
                return suspects, fails(initial) and not fails([*initial, *without(suspects)])
            if tried and time.monotonic() > deadline:
                break
    except (RuntimeError, IndexError, KeyError, TypeError):
        pass  # this step cannot be run again apart from its code
    return [], False


def _suspects(result: torch.Tensor, rows: int) -> Iterator[list[int]]:
    """The rows that the bad elements lie in, however the batch may be laid out; then each row."""
    where = (~result.isfinite()).nonzero().cpu()
    layouts = []
    for axis, size in enumerate(result.shape):
        if size % rows == 0:  # batch first or time first, perhaps flattened with another axis
            layouts += [where[:, axis] // (size // rows), where[:, axis] % rows]
    found = dict.fromkeys(tuple(sorted(set(layout.tolist()))) for layout in layouts)
    yield from (list(suspects) for suspects in found if len(suspects) <= rows // 2)
    yield from ([row] for row in range(rows) if (row,) not in found)
