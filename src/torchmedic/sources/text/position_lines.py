"""Writes the ranks' positions into a log as compressed lines, and reads them back."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from torchmedic.model import wording
from torchmedic.model.map_strings import map_strings
from torchmedic.probe.schema.base import with_origin
from torchmedic.probe.schema.positions import MAX_RANKS, Position, merge_alike
from torchmedic.sources import own_json
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger

TAG = "evidence for `torchmedic explain`"
MAX_LINE = 3900  # a pipe keeps a write of up to 4,096 bytes in one piece
MAX_UNPACKED_BYTES = 1 << 20
MAX_POSITIONS = 20_000
IN_PLAIN_TEXT = ("code", "file", "host")
REFERENCE = "\0"  # and then the number of a text in the list that ends the line


def as_lines(positions: Sequence[Position]) -> Iterator[str]:
    """Yields the positions as compressed JSON, which takes far less of the screen.

    Source lines, paths and hosts follow as a plain list, so that a user can see and redact them.
    """
    plain: dict[str, int] = {}

    def referred_to(field: str, text: str) -> str:
        is_listed = text and field in IN_PLAIN_TEXT
        return f"{REFERENCE}{plain.setdefault(text, len(plain))}" if is_listed else text

    packed = zlib.compress(msgspec.json.encode(map_strings(positions, referred_to)), 9)
    line = f"{base64.b64encode(packed).decode()} {json.dumps(list(plain))}"
    if len(line) > MAX_LINE and len(positions) > 1:
        half = len(positions) // 2
        yield from (*as_lines(positions[:half]), *as_lines(positions[half:]))
    elif positions:
        ranks = wording.ranks((rank for each in positions for rank in each.origin.ranks), 3)
        yield f"{TAG} ({ranks}): {line}"


class PositionLines:
    triggers: tuple[Trigger, ...] = (Trigger((TAG,)),)

    def __init__(self) -> None:
        self._positions: list[Position] = []

    def read(self, line: LogLine, before: LookBack) -> bool:
        for found in re.finditer(rf"{TAG} \([^()]{{1,200}}\): ([\w+/]+=*) ?", line.text):
            for position in _with_plain_texts(_unpacked(found[1]), line.text[found.end() :]):
                ranks = tuple(rank for rank in position.origin.ranks if 0 <= rank < MAX_RANKS)
                placed = with_origin(position, source=line.source, line=line.number, ranks=ranks)
                self._positions.append(placed)
        del self._positions[:-MAX_POSITIONS]
        return False

    def facts(self) -> Iterable[Position]:
        return merge_alike(self._positions)


def _with_plain_texts(positions: list[Position], rest: str) -> list[Position]:
    """Puts the listed texts back. Ranks and collectives survive even if the list is damaged."""
    listed = re.match(r'\[(?:"(?:[^"\\]|\\.)*"(?:, )?)*\]', rest)
    texts = (listed and own_json.decode(listed[0].encode(errors="replace"), list[str])) or []
    by_reference = {f"{REFERENCE}{number}": text for number, text in enumerate(texts)}

    def resolved(field: str, text: str) -> str:
        unknown = "?" * (field == "file")
        return by_reference.get(text, unknown) if text.startswith(REFERENCE) else text

    return map_strings(positions, resolved)


def _unpacked(packed: str) -> list[Position]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UNPACKED_BYTES)
    except (ValueError, zlib.error):
        return []  # another process wrote into the line
    return own_json.decode(text, list[Position]) or []
