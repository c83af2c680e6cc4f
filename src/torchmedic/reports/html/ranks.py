"""Draws the grid of ranks by collective, in a size that does not grow with the job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from markupsafe import Markup

from torchmedic.model.evidence import Evidence
from torchmedic.model.findings import Diagnosis
from torchmedic.probe.schema.base import Frame, deepest_own
from torchmedic.probe.schema.positions import Position
from torchmedic.reports.html.grid import WORLD, Column, Grid, GridCell
from torchmedic.reports.html.plots import Plots
from torchmedic.reports.html.templating import render

MAX_ROWS = 20
MIN_FOR_MAP, MAX_SQUARES = 33, 4096
ACTIVITIES = {  # the others are shown under their own names
    "still": "",
    "unknown": "",
    "frozen": "native code holds the GIL",
    "input": "reading standard input",
    "failed": "raised an exception",
}


class RankRow(NamedTuple):
    cells: tuple[GridCell, ...]
    blamed: bool
    activity: str
    frame: Frame | None


class RankMap(NamedTuple):
    """A picture with one square for each rank, or for every few."""

    across: int
    down: int
    ranks_in_square: int
    paths: dict[str, str]  # by state


def section(diagnosis: Diagnosis, evidence: Evidence, _charts: Plots) -> Markup:
    if not diagnosis.findings:
        return Markup()
    # A stall that the job got over says nothing about a later fault.
    grid = Grid(evidence, with_recovered=diagnosis.findings[0].code in ("stalled", "straggler"))
    blamed = set(diagnosis.findings[0].ranks)
    columns = grid.columns(blamed)
    ranks = sorted({*grid.at, *blamed})
    if len(blamed) == len(ranks):
        blamed = set()  # blaming every rank tells nothing
    # Elsewhere sizes may rightly differ, and would give each rank a row of its own.
    with_operands = diagnosis.findings[0].code == "collective-mismatch"
    rows: dict[RankRow, list[int]] = defaultdict(list)
    for rank in ranks:
        cells = tuple(grid.cell(rank, column, with_operands) for column in columns)
        rows[RankRow(cells, rank in blamed, *_activity_and_frame(grid.at.get(rank)))].append(rank)
    if len(rows) < 2 or not (columns or diagnosis.outcome == "hung") or not grid.at:
        return Markup()
    ordered = sorted(rows, key=lambda row: (not row.blamed, -len(rows[row])))
    kept = sorted(ordered[:MAX_ROWS], key=rows.__getitem__)
    shown = [(rows[row], _mark_mismatches(row, rows)) for row in kept]
    return render(
        "ranks.html",
        columns=[(column, _group_name(column, grid)) for column in columns],
        rows=shown,
        left_out=sum(len(rows[row]) for row in ordered[MAX_ROWS:]),
        count=len(ranks),
        has_locations=any(row.activity or row.frame for row in rows),
        states={cell.state for _, row in shown for cell in row.cells},
        map=_map(rows, ranks[-1] + 1, grid) if len(ranks) >= MIN_FOR_MAP else None,
    )


def _mark_mismatches(row: RankRow, rows: Iterable[RankRow]) -> RankRow:
    """Marks the cells in which a blamed rank waits in another call than the other ranks."""
    if not row.blamed:
        return row
    cells = list(row.cells)
    for at, cell in enumerate(cells):
        theirs = {other.cells[at] for other in rows if not other.blamed}
        calls = {each for each in theirs if each.state == "waiting" and each.operation}
        if cell.state == "waiting" and cell.operation and calls and cell not in calls:
            cells[at] = cell._replace(state="other")
    return row._replace(cells=tuple(cells))


def _group_name(column: Column, grid: Grid) -> tuple[str, str]:
    if column.group in (WORLD, ""):
        return "default group" * bool(column.group), ""
    description = grid.descriptions.get(column.group, "").lower().removesuffix("_group")
    return f"group {column.group}", description.replace("_", " ")[:60]


def _activity_and_frame(position: Position | None) -> tuple[str, Frame | None]:
    if position is None:
        return "", None
    first = position.pending[0] if position.pending else None
    frame = position.own_frame or (deepest_own(first.frames) if first else None)
    activity = ACTIVITIES.get(position.activity, position.activity)
    if first and not first.sequence and not activity:
        activity = f"in {first.operation}"
    return activity, frame and Frame(file=frame.file, line=frame.line, code=frame.code)


def _map(rows: dict[RankRow, list[int]], world: int, grid: Grid) -> RankMap:
    each = math.ceil(world / MAX_SQUARES)
    across = 128 if world > 1024 else 64
    states = ("unknown", "finished", "waiting", "absent", "blamed")  # a square shows its worst
    squares = [0] * math.ceil(world / each)
    for row, ranks in rows.items():
        seen = {"blamed" if row.blamed else "unknown", *(cell.state for cell in row.cells)}
        for rank in ranks:
            waits = rank in grid.at and bool(grid.at[rank].pending)
            worst = max(at for at, state in enumerate(states) if state in seen)
            squares[rank // each] = max(squares[rank // each], worst, 2 * waits)
    paths: dict[str, list[str]] = defaultdict(list)
    for at, worst in enumerate(squares):
        paths[states[worst]].append(f"M{at % across * 5} {at // across * 5}h4v4h-4z")
    joined = {state: "".join(paths[state]) for state in reversed(states) if state in paths}
    return RankMap(across, math.ceil(len(squares) / across), each, joined)
