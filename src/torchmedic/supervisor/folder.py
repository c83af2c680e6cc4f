"""Makes run folders and writes into them. No failure here may stop the job."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torchmedic.model.run_folder import HOME, PROBE_FOLDER, RECORD_PREFIX, numbered

RUN_PREFIX = "run-"
JOB_PREFIX = "job-"  # shared by the tasks of a Slurm job
TEMPORARY_PREFIX = "torchmedic-"
PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600


@dataclass
class RunFolder:
    """The paths of a run. They change if `record.finish` has to move the folder."""

    path: Path  # holds the reports
    record: Path  # holds this launch's evidence; a folder that is used again gets another
    gap: str = ""


def create(out: str | None) -> RunFolder | None:
    """Makes the folder asked for, or else a temporary one. Returns None if both fail."""
    try:
        return _with_record(Path(out).absolute() if out else _next_numbered(home(), RUN_PREFIX))
    except OSError as error:
        gap = f"{out or HOME} cannot be written ({error.strerror}), so a temporary folder was used"
        with contextlib.suppress(OSError):
            return _with_record(Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX)), gap)
    return None


def save(path: Path, content: bytes) -> bool:
    """Writes the file, and returns whether that worked."""
    try:
        write(path, content)
    except OSError:
        return False
    return True


def write(path: Path, content: bytes) -> None:
    """Writes a private file atomically. On an OSError the old content stays."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")  # hosts share process ids
    try:
        with open(draft, "wb", opener=lambda at, flags: os.open(at, flags, PRIVATE_FILE)) as file:
            file.write(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def claim(path: Path) -> bool:
    """Makes an empty file, and returns whether this process was the first to do so."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, PRIVATE_FILE))
    except FileExistsError:
        return False
    return True


def home() -> Path:
    path = Path(HOME).absolute()
    path.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError), open(path / ".gitignore", "x") as file:
        file.write("*\n")
    return path


def _with_record(path: Path, gap: str = "") -> RunFolder:
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    return RunFolder(path, new_record(path, RECORD_PREFIX), gap)


def new_record(parent: Path, prefix: str) -> Path:
    record = _next_numbered(parent, prefix)
    (record / PROBE_FOLDER).mkdir(PRIVATE_FOLDER)
    return record


def _next_numbered(parent: Path, prefix: str) -> Path:
    last = max((number for number, _ in numbered(parent, prefix)), default=0)
    for number in itertools.count(last + 1):
        with contextlib.suppress(FileExistsError):  # another job took this number
            (path := parent / f"{prefix}{number}").mkdir(PRIVATE_FOLDER)
            break
    return path
