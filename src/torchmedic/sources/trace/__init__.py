"""Reads the Chrome traces that torch.profiler writes. The reader is imported only for one."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torchmedic.model.evidence import Evidence
from torchmedic.sources.options import ReadOptions


def is_trace(head: bytes) -> bool:
    if re.match(rb'\s*\[\s*\{\s*"', head):
        return all(re.search(rb'"%s"\s*:' % key, head) for key in (b"ph", b"pid"))
    if not re.match(rb'\s*\{\s*"', head):
        return False
    if re.search(rb'"traceEvents"\s*:\s*\[', head):
        return True
    # The process groups of a large job can push the events far from the start.
    starts = re.search(rb'"deviceProperties"\s*:\s*\[|"distributedInfo"\s*:\s*\{', head)
    return bool(starts) and not re.search(rb"\}\r?\n[^\s,\]}]", head)  # a log goes on after it


def read_trace(chunks: Iterable[bytes], source: str, options: ReadOptions) -> Evidence:
    """Reads uncompressed JSON. Raises `NotALog` if the trace holds nothing from PyTorch."""
    from torchmedic.sources.trace.reader import evidence_of

    return evidence_of(chunks, source, options)
