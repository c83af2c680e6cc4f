"""What a record knows of the job's secrets, for the reports to leave them out."""

from __future__ import annotations

import re
from pathlib import Path

from torchmedic.model.run_folder import PROBE_FOLDER, Launch, Secrets
from torchmedic.probe.core.credentials import FINGERPRINTS
from torchmedic.sources.run_folder.files import content


def read_secrets(record: Path, launch: Launch | None) -> Secrets:
    """Those of its replays too, which may have run in another shell."""
    pattern = f"{PROBE_FOLDER}/*.{FINGERPRINTS}"
    files = [*record.glob(pattern), *record.glob(f"*/{pattern}")]
    text = b"\n".join(map(content, files)).decode(errors="replace")
    found = set(re.findall(r"(?am)^[1-9]\d{0,3}:[\da-f]{16}$", text))
    return Secrets(command=launch.command if launch else (), fingerprints=tuple(sorted(found)))
