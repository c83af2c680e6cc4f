"""What a caller tells the readers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    anchors: tuple[str, ...] = ()  # case-sensitive literals; a line that holds one becomes a fact
    own_packages: tuple[str, ...] = ()
    one_node: bool = (
        False  # the text is known to be of the first node, where local ranks are global
    )
    # Called with the bytes read so far and the total, where that is known.
    progress: Callable[[int, int | None], None] | None = None
