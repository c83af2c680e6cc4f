"""Decides whether a sample is at fault, by running the tape again with other rows and weights.

One bad row is not a bad sample: a model can reach a singular point of its loss on any row. A sample
is at fault only if the step passes without it, and fails with it on the initial weights too.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves

from ...core import rng
from .tape import RERUN_ERRORS, Override
from .tracer import BadResult, NanTracer, worst_value

SEARCH_SECONDS = 1.5


def find_bad_rows(
    tracer: NanTracer,
    bad: BadResult,
    batch: list[torch.Tensor],
    initial_weights: list[Override],
    rng_state: rng.State,
) -> tuple[list[int], bool]:
    """Return the rows without which the step passes, and whether they fail on other weights too."""
    rows = len(batch[0]) if batch and batch[0].dim() else 0
    batch = [tensor for tensor in batch if tensor.shape[:1] == (rows,)]
    if rows < 2 or bad.result is None:
        return [], False
    if "ctc_loss" in bad.name and not bad.has_nan and bad.result.shape == (rows,):
        # Its lengths are plain numbers on the tape, and they alone make a row infinite.
        return bad.result.isinf().nonzero().flatten().tolist(), not bad.result.isinf().all()

    def fails(overrides: list[Override]) -> bool:
        rng.restore(rng_state)
        entry = tracer.tape.entries[bad.entry]
        (args, kwargs), _ = tracer.tape.run(bad.entry, overrides)
        result = entry.operation(*args, **kwargs)
        return any(map(worst_value, tree_leaves(args[0] if entry.written else result)))

    def without(suspects: list[int]) -> list[Override]:
        others = [row for row in range(rows) if row not in suspects]
        order = [others[row % len(others)] if row in suspects else row for row in range(rows)]
        return [(tensor, tensor[order]) for tensor in batch]

    deadline = time.monotonic() + SEARCH_SECONDS
    try:
        if not fails([]):
            return [], False
        for tried, suspects in enumerate(_suspects(bad.result, rows)):
            if not fails(without(suspects)):
                with_initial = fails(initial_weights)
                return suspects, with_initial and not fails([*initial_weights, *without(suspects)])
            if tried and time.monotonic() > deadline:
                break
    except RERUN_ERRORS:
        pass  # this step cannot be run again apart from its code
    return [], False


def _suspects(result: torch.Tensor, rows: int) -> Iterator[list[int]]:
    """Yield the rows of the bad elements for each possible layout of the batch, then each row."""
    where = (~result.isfinite()).nonzero().cpu()
    layouts = []
    for axis, size in enumerate(result.shape):
        if size % rows == 0:  # batch first or time first, perhaps flattened with another axis
            layouts += [where[:, axis] // (size // rows), where[:, axis] % rows]
    found = dict.fromkeys(tuple(sorted(set(layout.tolist()))) for layout in layouts)
    yield from (list(suspects) for suspects in found if len(suspects) <= rows // 2)
    yield from ([row] for row in range(rows) if (row,) not in found)
