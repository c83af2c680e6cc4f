"""Numbers, lists and shapes in prose, the same way in every rule and report."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

# A log from a cluster may be read on Windows, which lacks these.
_LINUX_SIGNALS = {1: "SIGHUP", 3: "SIGQUIT", 6: "SIGABRT", 9: "SIGKILL"}
_LINUX_SIGNALS |= {10: "SIGUSR1", 12: "SIGUSR2", 13: "SIGPIPE", 24: "SIGXCPU"}


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], most: int = 5) -> str:
    """ "a", "a and b", "a, b and 7 more"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shape(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def ranks(numbers: Iterable[int], most: int = 6) -> str:
    """ "rank 3", "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    if len(runs) > most:
        text += f", ... ({len(ordered):,} in all)"
    return f"rank{'' if len(ordered) == 1 else 's'} {text}"


def signal_name(number: int) -> str:
    if number == 7:  # macOS has this number, for a signal that is never sent
        return "SIGBUS"
    try:
        return signal.Signals(number).name
    except ValueError:
        return _LINUX_SIGNALS.get(number, f"signal {number}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def short_path(path: str) -> str:
    """A library's file, from its package on."""
    return path.replace("\\", "/").rpartition("-packages/")[2]


def shortened(text: str, most: int) -> str:
    """The first line, cut at a word."""
    line = text.strip().partition("\n")[0]
    if len(line) <= most:
        return line
    head = line[: most - 3]
    return (head.rpartition(" ")[0] if " " in head[most // 2 :] else head) + "..."
