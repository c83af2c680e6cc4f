"""The lines in which `run` leaves its ranks' positions in the log, for `explain` to find."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import msgspec

from torchmedic.model import wording
from torchmedic.model.texts import with_texts
from torchmedic.probe.schema.positions import MAX_RANKS, Position, merge_alike
from torchmedic.sources import own_json
from torchmedic.sources.text.reader import Cue, LogLine, LookBack

TAG = "evidence for `torchmedic explain`"
LONGEST_LINE = 3900  # a pipe keeps a write of up to 4,096 bytes in one piece
LARGEST_UNPACKED = 1 << 20
MAX_POSITIONS = 20_000
IN_PLAIN_TEXT = ("code", "file", "host")
REFERENCE = "\0"  # and then the number of a text in the list that ends the line


def as_lines(positions: Sequence[Position]) -> Iterator[str]:
    """Compressed JSON, which as plain text would push the diagnosis off the screen.

    Source lines, paths and hosts follow it as a plain list, for a filter or a reader to see.
    """
    plain: dict[str, int] = {}

    def referred_to(field: str, text: str) -> str:
        is_listed = text and field in IN_PLAIN_TEXT
        return f"{REFERENCE}{plain.setdefault(text, len(plain))}" if is_listed else text

    packed = zlib.compress(msgspec.json.encode(with_texts(positions, referred_to)), 9)
    line = f"{base64.b64encode(packed).decode()} {json.dumps(list(plain))}"
    if len(line) > LONGEST_LINE and len(positions) > 1:
        half = len(positions) // 2
        yield from (*as_lines(positions[:half]), *as_lines(positions[half:]))
    elif positions:
        ranks = wording.ranks((rank for each in positions for rank in each.origin.ranks), 3)
        yield f"{TAG} ({ranks}): {line}"


class PositionLines:
    cues: tuple[Cue, ...] = (Cue((TAG,)),)

    def __init__(self) -> None:
        self._positions: list[Position] = []

    def read(self, line: LogLine, before: LookBack) -> bool:
        for found in re.finditer(rf"{TAG} \([^()]{{1,200}}\): ([\w+/]+=*) ?", line.text):
            for position in _with_plain_texts(_unpacked(found[1]), line.text[found.end() :]):
                ranks = tuple(rank for rank in position.origin.ranks if 0 <= rank < MAX_RANKS)
                origin = replace(position.origin, source=line.source, line=line.number, ranks=ranks)
                self._positions.append(replace(position, origin=origin))
        del self._positions[:-MAX_POSITIONS]
        return False

    def facts(self) -> Iterable[Position]:
        return merge_alike(self._positions)


def _with_plain_texts(positions: list[Position], rest: str) -> list[Position]:
    """The ranks and collectives stand even where a filter has spoilt the list."""
    listed = re.match(r'\[(?:"(?:[^"\\]|\\.)*"(?:, )?)*\]', rest)
    texts = (listed and own_json.decode(listed[0].encode(errors="replace"), list[str])) or []
    by_reference = {f"{REFERENCE}{number}": text for number, text in enumerate(texts)}

    def resolved(field: str, text: str) -> str:
        unknown = "?" * (field == "file")
        return by_reference.get(text, unknown) if text.startswith(REFERENCE) else text

    return with_texts(positions, resolved)


def _unpacked(packed: str) -> list[Position]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), LARGEST_UNPACKED)
    except (ValueError, zlib.error):
        return []  # another process wrote into the line
    return own_json.decode(text, list[Position]) or []
