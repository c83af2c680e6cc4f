"""The lines in which `run` leaves its ranks' positions in the log, for `explain` to find."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from torchmedic.model import wording
from torchmedic.model.positions import MOST_RANKS, Position, gathered
from torchmedic.sources import own_json
from torchmedic.sources.text.reader import Cue, LogLine, LookBack

TAG = "evidence for `torchmedic explain`"
LONGEST_LINE = 3900  # a pipe keeps a write of up to 4,096 bytes in one piece
LARGEST_UNPACKED = 1 << 20
MOST_POSITIONS = 20_000


def as_lines(positions: Sequence[Position]) -> Iterator[str]:
    """Compressed JSON: as plain text it would push the diagnosis off the screen."""
    packed = base64.b64encode(zlib.compress(msgspec.json.encode(positions), 9)).decode()
    if len(packed) > LONGEST_LINE and len(positions) > 1:
        half = len(positions) // 2
        yield from (*as_lines(positions[:half]), *as_lines(positions[half:]))
    elif positions:
        ranks = wording.ranks((rank for each in positions for rank in each.origin.ranks), 3)
        yield f"{TAG} ({ranks}): {packed}"


class PositionLines:
    cues: tuple[Cue, ...] = (Cue((TAG,)),)

    def __init__(self) -> None:
        self._positions: list[Position] = []

    def read(self, line: LogLine, before: LookBack) -> bool:
        for packed in re.findall(rf"{TAG} \([^()]{{1,200}}\): ([\w+/]+=*)", line.text):
            for position in _unpacked(packed):
                ranks = tuple(rank for rank in position.origin.ranks if 0 <= rank < MOST_RANKS)
                origin = replace(position.origin, source=line.source, line=line.number, ranks=ranks)
                self._positions.append(replace(position, origin=origin))
        del self._positions[:-MOST_POSITIONS]
        return False

    def facts(self) -> Iterable[Position]:
        return gathered(self._positions)


def _unpacked(packed: str) -> list[Position]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), LARGEST_UNPACKED)
    except (ValueError, zlib.error):
        return []  # another process wrote into the line
    return own_json.decode(text, list[Position]) or []
