"""Lists the logs in a folder, and reads the rank and the attempt from a file's path."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice

from torchmedic.model.errors import TorchmedicError
from torchmedic.sources.patterns import lazy_regex

MAX_FILES = 20_000
MAX_FOLDER_DEPTH = 6

# Code and prose quote errors that never happened, so within a folder they are not read.
NOT_OUTPUT = (
    *(".py", ".pyi", ".pyc", ".sh", ".sbatch", ".c", ".cc", ".cpp", ".cu", ".h", ".js"),
    *(".md", ".rst", ".html", ".toml", ".yaml", ".yml", ".cfg", ".ini", ".patch", ".diff"),
)
PROSE = ("README", "LICENSE", "CHANGELOG", "METADATA", "requirements")
# The errors in these are those of wandb's own service.
WANDB_LOGS = ("debug-internal.log", "debug-core.log")
SKIPPED_PREFIXES = (".", *PROSE, *WANDB_LOGS)
NOT_OUTPUT_FOLDERS = {"__pycache__", "site-packages", "node_modules"}

_RANK = lazy_regex(
    r"(?i)(?<!local)(?<!local[_-])(?<!node[_-])(?<!lora[_-])(?<![a-z])rank[_.-]?(\d{1,7})"
    r"(?!\d)[^/]*(?:/std(?:out|err)[^/]*)?$"
)
_LOCAL_RANK = lazy_regex(
    r"attempt_\d+/(\d{1,7})/(?:std(?:out|err)\.log|error\.json)$"  # torchrun
    r"|(?:workerlog\.|local[_-]?rank[_.-]?)(\d{1,7})[^/]*$"
)
_ATTEMPT = lazy_regex(r"(?:^|/)attempt_(\d{1,4})/(?:\d+/)?[^/]+$")


def rank_in(path: str) -> int | None:
    return _number_in(path, _RANK)


def local_rank_in(path: str) -> int | None:
    return _number_in(path, _LOCAL_RANK)


def attempt_in(path: str) -> int:
    return _number_in(path, _ATTEMPT) or 0


def _number_in(path: str, pattern: re.Pattern[str]) -> int | None:
    found = pattern.search(path.replace(os.sep, "/"))
    return int(found[found.lastindex or 0]) if found else None


def contents(folder: str, is_run_folder: Callable[[str], bool], gaps: list[str]) -> list[str]:
    """Lists the files in natural order. A run folder counts as one file."""
    paths = list(islice(_walk(folder, is_run_folder, gaps, MAX_FOLDER_DEPTH), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise TorchmedicError(f"{folder}: over {MAX_FILES:,} files; name the logs themselves")
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda run: run[0].zfill(20), path))


def _walk(
    folder: str, is_run_folder: Callable[[str], bool], gaps: list[str], levels: int
) -> Iterator[str]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(SKIPPED_PREFIXES) or entry.name in NOT_OUTPUT_FOLDERS:
                continue
            try:
                if not entry.is_dir(follow_symlinks=False):
                    # Opening a pipe or a device could block for ever.
                    if entry.is_file() and not entry.name.endswith(NOT_OUTPUT):
                        yield entry.path
                elif is_run_folder(entry.path):
                    yield entry.path
                elif levels > 1:
                    yield from _walk(entry.path, is_run_folder, gaps, levels - 1)
                else:
                    gaps.append(f"{folder}: folders over {MAX_FOLDER_DEPTH} deep were not read")
            except OSError as error:
                gaps.append(f"{entry.path}: {error.strerror}")
