"""Formats a job's status for one screen, with like ranks in one row."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from torchmedic.model import units, wording
from torchmedic.model.grouping import grouped
from torchmedic.model.status import RankStatus, Status
from torchmedic.reports import phrases
from torchmedic.reports.safe_text import printable
from torchmedic.reports.tables import aligned
from torchmedic.reports.terminal import headline

HEADINGS = ("rank", "host", "step", "loss", "", "a step", "memory", "progress")
FIGURES = ("step", "loss", "a step", "memory")
MAX_ROWS, MAX_FINDINGS = 6, 3
STILL_SECONDS, STILL_STEPS = 5.0, 3  # a rank that has not moved for both stands at its line
BARS = "▁▂▃▄▅▆▇█"


def as_text(status: Status, width: int, bars: bool = True) -> str:
    path, age = phrases.relative(status.path), units.rough_duration(status.age_seconds)
    state = {
        "running": f"running since {status.started[:16].replace('T', ' ')}",
        "ended": f"ended {age} ago" + (f", {status.outcome}" if status.outcome else ""),
        "lost": f"lost: no end recorded, no sign of life for {age}",
    }[status.state]
    lines = [f"{path}: {state}"] if len(f"{path}: {state}") <= width else [f"{path}:", state]
    lines += [wording.shortened(status.command, width), ""]
    groups = _groups(status.ranks)
    if groups:
        lines += _table(groups[:MAX_ROWS], width, bars)
        if rest := [each.rank for group in groups[MAX_ROWS:] for each in group]:
            lines.append(f"and {wording.count(len(rest), 'more rank')}; `--format json` has all")
        lines.append("")
    elif status.state == "running":
        lines += ["no process has imported torch yet", ""]
    faults = [each for each in status.findings if each.severity != "note"]
    for finding in faults[:MAX_FINDINGS]:
        lines += textwrap.wrap(headline(finding), width, subsequent_indent="  ", max_lines=2)
    if faults or (status.state != "running" and status.outcome != "healthy"):
        lines.append(f"diagnosis: torchmedic explain {shlex.quote(path)}")
    elif status.state == "running":
        lines.append("no finding so far")
    return "\n".join(map(printable, lines)).rstrip("\n") + "\n"


def _groups(ranks: Sequence[RankStatus]) -> list[list[RankStatus]]:
    """Beyond a screenful, like ranks share a row, and those unlike the most come first."""
    if len(ranks) <= MAX_ROWS:
        return [[each] for each in ranks]
    # Ranks that move are each caught at another line and step, which means nothing.
    alike = grouped(ranks, lambda r: (r.state, _is_still(r) and (r.step, r.location)))
    return sorted(alike.values(), key=lambda group: (group[0].state != "lost", len(group)))


def _is_still(rank: RankStatus) -> bool:
    limit = max(STILL_SECONDS, STILL_STEPS * (rank.step_seconds or 0))
    return (rank.idle_seconds or 0) >= limit


def _table(groups: Sequence[list[RankStatus]], width: int, bars: bool) -> Iterator[str]:
    """Under each row stands the line at which most of its ranks are."""
    rows = [_row(group, bars) for group in groups]
    filled = [at for at in range(len(HEADINGS)) if any(row[at] for row in rows)]
    heading, *lines = aligned([[row[at] for at in filled] for row in (HEADINGS, *rows)], FIGURES)
    if bars and max(map(len, (heading, *lines))) > width:
        yield from _table(groups, width, bars=False)
        return
    yield heading
    for line, group in zip(lines, groups, strict=True):
        yield line
        if places := Counter(each.location for each in group if each.location):
            [(place, _)] = places.most_common(1)
            text = phrases.where(place) + (f": {place.code}" if place.code else "")
            yield "  at " + wording.shortened(text, width - 5)


def _row(group: list[RankStatus], bars: bool) -> tuple[str, ...]:
    def middle(value: Callable[[RankStatus], float | None], text: Callable[[float], str]) -> str:
        values = [found for each in group if (found := value(each)) is not None]
        return text(median(values)) if values else ""

    hosts = sorted({each.host for each in group})
    steps = sorted({each.step for each in group if each.step is not None})
    memory = [use for each in group for use in each.memory]
    on_gpu = [size for device, size in memory if device.startswith("cuda")]
    most = max(on_gpu or [size for _, size in memory], default=0)
    idle = max(each.idle_seconds or 0 for each in group)
    ago = "now" if idle < 1 else f"{units.rough_duration(idle)} ago"
    ranks = wording.ranks((each.rank for each in group), 3).partition(" ")[2]
    return (
        ranks if len(ranks) < 12 else f"{len(group):,} ranks",
        hosts[0] if len(hosts) == 1 else f"{len(hosts):,} hosts",
        "-".join(f"{step:,}" for step in dict.fromkeys(steps[:1] + steps[-1:])),
        middle(lambda each: each.loss, units.figure),
        _curve(max((each.losses for each in group), key=len)) * bars,
        middle(lambda each: each.step_seconds, units.time),
        (units.size(most) + " GPU" * bool(on_gpu)) * bool(most),
        {"running": ago, "lost": "lost", "ended": "ended"}[group[0].state],
    )


def _curve(losses: Sequence[float]) -> str:
    if len(losses) < 2:
        return ""
    low, span = min(losses), max(losses) / 2 - min(losses) / 2  # halved, so that it cannot overflow
    shares = ((loss / 2 - low / 2) / span if span else 0 for loss in losses)
    return "".join(BARS[round(share * (len(BARS) - 1))] for share in shares)
