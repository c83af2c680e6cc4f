"""Reads a CUDA memory snapshot: what `torch.cuda.memory._dump_snapshot` writes."""

from __future__ import annotations

import re

# A pickled dict by its first key, or `memory_snapshot()`'s list by its first segment's keys.
_OPENING = re.compile(
    rb"\x80.(?:\x95.{8})?(?:\}.{1,12}(?:segments|device_traces|allocator_settings)"
    rb"|\].{1,200}total_size.{1,100}allocated_size)",
    re.DOTALL,
)


def is_snapshot(head: bytes) -> bool:
    return bool(_OPENING.match(head))
