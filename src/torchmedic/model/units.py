"""Formats sizes, durations and shares, for findings and for reports."""

from __future__ import annotations

import math

SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def figure(value: float) -> str:
    """Format a number to three significant figures."""
    if not math.isfinite(value) or abs(value) < 1e-3 or abs(value) >= 1e9:
        return f"{value:.3g}"
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def size_unit(count: float) -> tuple[str, int]:
    """Return the unit that suits this many bytes, and the number of bytes in it."""
    power = sum(abs(count) >= 999.5 * 1024**at for at in range(SIZE_UNITS.index("TiB")))
    return SIZE_UNITS[power], 1024**power


def size(count: int) -> str:
    """Format bytes to three significant figures, for a table or a chart."""
    unit, scale = size_unit(count)
    return f"{figure(count / scale) if scale > 1 else count} {unit}"


def time_unit(seconds: float) -> tuple[str, float]:
    """Return the unit that suits this time, and the number of seconds in it."""
    if abs(seconds) >= 0.9995:
        return "s", 1.0
    return ("ms", 1e-3) if abs(seconds) >= 0.9995e-3 or not seconds else ("us", 1e-6)


def time(seconds: float) -> str:
    """Format a time to three significant figures, for a table or a chart."""
    unit, scale = time_unit(seconds)
    return f"{figure(seconds / scale)} {unit}"


def percent(part: float, whole: float = 1.0) -> str:
    share = part / whole if whole else 0.0
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def rough_duration(seconds: float) -> str:
    """Format a wait or an estimate for a sentence: "40 s", "12 minutes"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def duration(seconds: float) -> str:
    """Format a measured time for a sentence: "2.7 s", "15 ms"."""
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    if seconds >= 1:
        return f"{seconds:.1f} s"
    if seconds >= 0.01:
        return f"{seconds * 1e3:.0f} ms"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 0.001 else f"{seconds * 1e6:.0f} us"


def torch_size(count: float) -> str:
    """Format bytes as torch's errors do, since a finding sets its figures beside torch's."""
    power = sum(count >= 1024**at for at in range(1, len(SIZE_UNITS)))
    return f"{count / 1024**power:.2f} {SIZE_UNITS[power]}" if power else f"{count:.0f} bytes"
