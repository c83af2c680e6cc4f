"""Where the ranks stood when one of them aborted, and the launcher terminated the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.probe.schema.positions import Activity, Position
from torchmedic.sources.ownership import brief, is_own, is_probe
from torchmedic.sources.run_folder.files import content

_FRAME = re.compile(r'File "(.{1,1000})", line (\d{1,9}) in (.{0,200})')
_RANK = re.compile(rb"rank (\d{1,6})\n")


def main_thread(dump: bytes, own_packages: tuple[str, ...]) -> tuple[Frame, ...]:
    """From what faulthandler wrote, in which the oldest thread comes last."""
    text = dump.decode(errors="replace").rpartition("(most recent call first)")[2]
    return brief(
        Frame(file=file, line=int(line), function=function, own=is_own(file, own_packages))
        for file, line, function in reversed(_FRAME.findall(text))
        if not is_probe(file)
    )


def last_stacks(files: Iterable[Path], own_packages: tuple[str, ...]) -> list[Position]:
    positions = []
    for path in files:
        # Where the rank had failed before the signal, that stack comes first.
        terminated = content(path).partition(b"\n\n")[0]
        crash = content(path.with_suffix(".crash"))
        aborted = crash.startswith(b"Fatal Python error: Aborted")
        rank = _RANK.match(terminated)
        if rank and (frames := main_thread(crash if aborted else terminated, own_packages)):
            origin = Origin(ranks=(int(rank[1]),), live=True)
            activity: Activity = "aborted" if aborted else "terminated"
            positions.append(Position(activity=activity, frames=frames, origin=origin))
    return positions if any(each.activity == "aborted" for each in positions) else []
