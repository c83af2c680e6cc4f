"""Records the fingerprints of the job's secret variables, and never their values."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from torchmedic.model.record import PROBE_FOLDER
from torchmedic.probe.core.credentials import (
    FINGERPRINTS,
    fingerprint,
    is_safe_to_fingerprint,
    secrets_in,
)
from torchmedic.supervisor import folder

ENDING = f".supervisor.{FINGERPRINTS}"


def save(record: Path, variables: Mapping[str, str]) -> None:
    """As soon as the job has started, since torchmedic may be killed with it."""
    if secrets := secrets_in(variables, sys.argv):
        path = record / PROBE_FOLDER / f"{os.urandom(4).hex()}{ENDING}"  # one for each task
        folder.save(path, "\n".join(map(fingerprint, secrets)).encode())


def drop_unseen(record: Path) -> None:
    """Once the job has ended, a password that it never showed needs no fingerprint."""
    unseen = secrets_in(os.environ, sys.argv)
    with contextlib.suppress(OSError):
        files = [*record.glob("*.log"), *record.glob(f"{PROBE_FOLDER}/*.error*.json")]
        texts = (file.read_text("utf-8", "replace") for file in files if unseen and file.is_file())
        for text in itertools.chain([""], texts):
            unseen -= {each for each in unseen if is_safe_to_fingerprint(each, text)}
        for path in record.glob(f"{PROBE_FOLDER}/*{ENDING}") if unseen else ():
            kept = set(path.read_text("ascii", "replace").split()) - set(map(fingerprint, unseen))
            folder.write(path, "\n".join(["", *kept, ""]).encode())
