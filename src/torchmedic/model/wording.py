"""Formats counts, lists, shapes and ranks, the same way in every rule and report."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

# A log from a cluster may be read on Windows, which lacks these.
_LINUX_SIGNALS = {1: "SIGHUP", 3: "SIGQUIT", 6: "SIGABRT", 9: "SIGKILL"}
_LINUX_SIGNALS |= {10: "SIGUSR1", 12: "SIGUSR2", 13: "SIGPIPE", 24: "SIGXCPU"}


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], limit: int = 5) -> str:
    """Join the items as "a", "a and b" or "a, b and 7 more"."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[:limit], f"{len(words) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def shape(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def ranks(numbers: Iterable[int], limit: int = 6) -> str:
    """Name the ranks as "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:limit])
    if len(runs) > limit:
        text += f", ... ({len(ordered):,} in all)"
    return f"rank{'' if len(ordered) == 1 else 's'} {text}"


def signal_name(number: int) -> str:
    if number == 7:  # macOS has this number, for a signal that is never sent
        return "SIGBUS"
    try:
        return signal.Signals(number).name
    except ValueError:
        return _LINUX_SIGNALS.get(number, f"signal {number}")


def short_path(path: str) -> str:
    """Shorten an installed library's path so that it starts at the package."""
    return path.replace("\\", "/").rpartition("-packages/")[2]


def shortened(text: str, limit: int) -> str:
    """Return the first line, cut at a word if it is longer than `limit`."""
    line = text.strip().partition("\n")[0]
    if len(line) <= limit:
        return line
    head = line[: limit - 3]
    return (head.rpartition(" ")[0] if " " in head[limit // 2 :] else head) + "..."
