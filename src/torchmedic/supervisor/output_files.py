"""The files that commands leave at the top of a run folder, which may be the user's own folder.

One is replaced only if its content shows that torchmedic wrote it. A list of such files would go
out of date when several nodes share the folder, or when the user edits a repro.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from torchmedic.model.errors import TorchmedicError
from torchmedic.model.run_folder import (
    END_FILE,
    PAGE_FILE,
    PROBE_FOLDER,
    RECORD_PREFIX,
    REPORT_FILE,
    TRACE_FILE,
    numbered,
)
from torchmedic.probe.schema.profile import TRACE
from torchmedic.supervisor import folder

REPRO_SCRIPT, REPRO_DATA = "repro.py", "repro.pt"
RANK_TRACE_FILE = "trace-rank{}.json.gz"
REPORTS = (REPORT_FILE, PAGE_FILE)
REPROS = (REPRO_SCRIPT, REPRO_DATA)
TRACES = (TRACE_FILE, RANK_TRACE_FILE.format("*"))
MAX_OWN_BYTES = 256 << 20  # far more than a report or a repro takes
_PAGE_MARK = b'<body class="torchmedic">'
_REPRO_MARK = b"# A later replay replaces this file and repro.pt only while they match: "


class _Report(msgspec.Struct):
    """What every report.json has."""

    schema: int
    outcome: str
    findings: list[msgspec.Raw]
    gaps: list[str]


def refuse_overwriting(out: str | None, *patterns: str) -> None:
    """Raises if the command would have to replace one of the user's files in `out`."""
    with contextlib.suppress(OSError):
        for path in _matching(out, patterns):
            if not is_free(path):
                raise TorchmedicError(
                    f"{path} would be overwritten, and it is not torchmedic's own unchanged copy:"
                    " move it, or choose another folder for `--out`"
                )


def is_free(path: Path) -> bool:
    """Whether nothing of the user's would be lost by replacing or removing it."""
    if not os.path.lexists(path):
        return True
    try:
        if path.name == REPORT_FILE:
            return bool(msgspec.json.decode(_content(path), type=_Report))
        if path.name == PAGE_FILE:
            return _PAGE_MARK in _content(path)
        if path.name in REPROS:
            script, _, digest = _content(path.with_name(REPRO_SCRIPT)).rpartition(_REPRO_MARK)
            return digest == _digest(script, _content(path.with_name(REPRO_DATA)))
        kept = path.parent.glob(f"{RECORD_PREFIX}*/{PROBE_FOLDER}/*.{TRACE}")
        return not path.is_symlink() and any(filecmp.cmp(path, each) for each in kept)
    except (OSError, msgspec.MsgspecError, ValueError, RecursionError):
        return False


def archive_reports(place: Path) -> None:
    """Moves the last run's reports into its record, or they would pass for a killed run's."""
    with contextlib.suppress(OSError):
        ended = [path for _, path in numbered(place, RECORD_PREFIX) if (path / END_FILE).is_file()]
        for path in (place / name for name in REPORTS if ended):
            if path.exists() and is_free(path) and is_free(ended[-1] / path.name):
                path.replace(ended[-1] / path.name)


def remove(path: Path) -> None:
    """Removes what an earlier run left, which would pass for this one's."""
    with contextlib.suppress(OSError):
        if is_free(path):
            path.unlink()


def publish_repro(made: Path, target: Path) -> Path:
    """Copies the repro from the replay's record, and returns the script to show the user."""
    with contextlib.suppress(OSError):
        script, data = ((made / name).read_bytes() for name in REPROS)
        if is_free(target / REPRO_SCRIPT) and is_free(target / REPRO_DATA):
            folder.write(target / REPRO_DATA, data)
            folder.write(target / REPRO_SCRIPT, script + _REPRO_MARK + _digest(script, data))
            return target / REPRO_SCRIPT
    return made / REPRO_SCRIPT


def publish_traces(place: Path, traces: Mapping[str, Path]) -> tuple[str, ...]:
    """Links the record's traces under these names, and returns the paths to show the user."""
    for earlier in _matching(str(place), TRACES):
        remove(earlier)  # its own record keeps it
    return tuple(str(_linked(trace, place / name)) for name, trace in traces.items())


def _linked(trace: Path, path: Path) -> Path:
    with contextlib.suppress(OSError):
        if not os.path.lexists(path):
            try:
                os.link(trace, path)
            except OSError:  # the file system has no hard links
                shutil.copy(trace, path)
            return path
    return trace


def _matching(out: str | None, patterns: tuple[str, ...]) -> Iterator[Path]:
    if out:
        for pattern in patterns:
            yield from sorted(Path(out).glob(pattern)) if "*" in pattern else [Path(out, pattern)]


def _content(path: Path) -> bytes:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_OWN_BYTES:
        return b""
    return path.read_bytes()


def _digest(script: bytes, data: bytes) -> bytes:
    import hashlib  # slow to import, and a job's start waits for this file

    return hashlib.sha256(script + data).hexdigest()[:16].encode() + b"\n"
