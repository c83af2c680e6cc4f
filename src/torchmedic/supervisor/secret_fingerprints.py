"""Records the fingerprints of the job's secret variables, and never their values."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from torchmedic.model.run_folder import PROBE_FOLDER
from torchmedic.probe.core.credentials import (
    FINGERPRINTS,
    fingerprint,
    is_safe_to_fingerprint,
    secrets_in,
)
from torchmedic.supervisor import folder

ENDING = f".supervisor.{FINGERPRINTS}"


def save(record: Path, variables: Mapping[str, str]) -> None:
    """Saves them. Call it as soon as the job has started: torchmedic may be killed with it."""
    if secrets := secrets_in(variables, sys.argv):
        path = record / PROBE_FOLDER / f"{os.urandom(4).hex()}{ENDING}"  # one for each task
        folder.save(path, "\n".join(map(fingerprint, secrets)).encode())


def drop_unseen(record: Path) -> None:
    """Drops, after the job, the fingerprints of weak passwords that its output never showed."""
    unseen = secrets_in(os.environ, sys.argv)
    with contextlib.suppress(OSError):
        files = [*record.glob("*.log"), *record.glob(f"{PROBE_FOLDER}/*.error*.json")]
        texts = (file.read_text("utf-8", "replace") for file in files if unseen and file.is_file())
        for text in itertools.chain([""], texts):
            unseen -= {each for each in unseen if is_safe_to_fingerprint(each, text)}
        for path in record.glob(f"{PROBE_FOLDER}/*{ENDING}") if unseen else ():
            kept = set(path.read_text("ascii", "replace").split()) - set(map(fingerprint, unseen))
            folder.write(path, "\n".join(["", *kept, ""]).encode())
