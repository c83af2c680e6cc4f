"""Collects a log's exceptions, one fact for each however many ranks printed it."""

from __future__ import annotations

import re
from collections.abc import Hashable

from msgspec.structs import replace

from torchmedic.model.raised import Raised
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.tracebacks.survival import Fate, LastSteps, left_the_loop

FIRST_FATAL, LAST_FATAL = 1100, 100  # ranks may each word one error with their own figures
FIRST_OTHERS, LAST_OTHERS = 100, 100
CUT_SHORT = "a traceback that is cut short before its error"


class Ledger:
    def __init__(self) -> None:
        self.cut_at: int | None = None  # the line of a traceback whose end is missing
        self.last_steps = LastSteps()  # the job survived what it had caught before them
        self._last_caught: tuple[int, Hashable] | None = None
        self._kept: dict[Fate, Repeats[Raised]] = {
            Fate.FATAL: Repeats(FIRST_FATAL, LAST_FATAL),
            Fate.CAUGHT: Repeats(FIRST_OTHERS, LAST_OTHERS),
            Fate.SURVIVED: Repeats(FIRST_OTHERS, LAST_OTHERS),
        }

    @property
    def dropped(self) -> int:
        return sum(kept.dropped for kept in self._kept.values())

    @property
    def has_caught(self) -> bool:
        return self._last_caught is not None

    def add(self, raised: Raised, fate: Fate) -> None:
        identity = _identity(raised)
        self._kept[fate].add(identity, raised)
        if fate is Fate.CAUGHT:
            self._last_caught = raised.origin.line or 0, identity

    def facts(self) -> list[Raised]:
        fatal = list(self._kept[Fate.FATAL])
        survived = list(self._kept[Fate.SURVIVED])
        harmless = {_kind(raised) for raised in survived}  # lived through at another time
        in_full = {link.text[:60] for raised in fatal for link in raised.chain() if link.frames}
        for raised in self._kept[Fate.CAUGHT]:
            if _kind(raised) in harmless or self._came_before_steps(raised):
                survived.append(raised)
            elif raised.frames or raised.text[:60] not in in_full:  # else a title or an echo
                fatal.append(raised)
        named = [raised for raised in fatal if any(link.text for link in raised.chain())]
        if fatal and not named:
            # Frames that end in nothing are only worth showing when there is nothing better.
            self.cut_at = fatal[0].origin.line
            named = [replace(raised, message=CUT_SHORT) for raised in fatal if raised.own_frame][:1]
        return [
            *(raised.settled(raised.origin, fatal=True) for raised in named),
            *(raised.settled(raised.origin, fatal=False) for raised in survived),
        ]

    def _came_before_steps(self, raised: Raised) -> bool:
        line = raised.origin.line or 0
        if self._last_caught and self._last_caught[1] == _identity(raised):
            line = self._last_caught[0]  # its origin is where it was first seen
        return line < (self.last_steps.taken if left_the_loop(raised) else self.last_steps.printed)


def _kind(raised: Raised) -> Hashable:
    """Equal for one error at one place, whichever file or number it names."""
    message = re.sub(r"\S*[\d/]\S*", "", raised.message[:300])
    return _identity(replace(raised, message=message))


def _identity(raised: Raised) -> Hashable:
    return tuple(
        (link.type, link.message, link.via, hash(tuple((f.file, f.line) for f in link.frames)))
        for link in raised.chain()
    )
