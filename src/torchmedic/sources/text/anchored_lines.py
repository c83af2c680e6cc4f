"""Keeps the lines that hold a rule's anchor."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from torchmedic.model.facts import Line
from torchmedic.probe.schema.base import as_ranks
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.search import DIGITS

FIRST_PER_ANCHOR = 20_000  # room for one line from each rank of a very large job
LAST_PER_ANCHOR = 20
# Lines that differ only in their numbers: a flood of kernel asserts, a metric at every step.
VARIANTS = 200
VARIANTS_PER_RANK = 2
WORDINGS_PER_ANCHOR = 500
MAX_CHARACTERS = 12_000_000
MAX_SHAPES = 2000


class AnchoredLines:
    def __init__(self, anchors: tuple[str, ...], in_traceback: Callable[[LogLine], bool]) -> None:
        self.triggers: tuple[Trigger, ...] = (Trigger(anchors),)
        self.survived_line = 0  # training steps follow this line
        self._anchors = anchors
        self._in_traceback = in_traceback
        self._kept: dict[str, Repeats[Line]] = defaultdict(
            lambda: Repeats(FIRST_PER_ANCHOR, LAST_PER_ANCHOR)
        )
        self._anchor_of_shape: dict[bytes, str] = {}
        self._variants: Counter[tuple[int, int | None]] = Counter()
        self._wordings: Counter[str] = Counter()
        self._characters = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        if self._in_traceback(line):
            return False
        text = line.text.strip()
        shape = text.encode().translate(None, DIGITS)
        if anchor := self._anchor(text, shape):
            kept = self._kept[anchor]
            if known := kept.get(text):
                known.add_repeat(as_ranks(line.rank), line.host)
                known.last_line = line.number
            else:
                expendable = not self._has_room(anchor, hash(shape), line)
                kept.add(text, Line(text=text, origin=line.origin), expendable=expendable)
        return False

    def facts(self) -> Iterable[Line]:
        for kept in self._kept.values():
            for each in kept.entries():
                yield replace(each.merged(), steps_follow=each.last_line < self.survived_line)

    def _anchor(self, text: str, shape: bytes) -> str:
        anchor = self._anchor_of_shape.get(shape, "")
        if anchor and anchor in text:
            return anchor
        # The longest is the rarest, so a flood on a common anchor does not crowd it out.
        anchor = max((each for each in self._anchors if each in text), key=len, default="")
        if len(self._anchor_of_shape) >= MAX_SHAPES:
            self._anchor_of_shape.clear()
        self._anchor_of_shape[shape] = anchor
        return anchor

    def _has_room(self, anchor: str, shape: int, line: LogLine) -> bool:
        seen = self._variants[shape, None]
        if self._characters > MAX_CHARACTERS:
            return False
        if not seen and self._wordings[anchor] >= WORDINGS_PER_ANCHOR:
            return False
        if seen >= VARIANTS and self._variants[shape, line.rank] >= VARIANTS_PER_RANK:
            return False
        self._wordings[anchor] += not seen
        self._variants.update({(shape, None), (shape, line.rank)})
        self._characters += len(line.text) + 200  # with the fact's own overhead
        return True
