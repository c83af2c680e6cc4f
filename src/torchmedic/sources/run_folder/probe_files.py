"""The files that the probe wrote, a few for each process."""

from __future__ import annotations

import re
from pathlib import Path

from torchmedic.model.facts import Trained
from torchmedic.model.run_folder import PROBE_FOLDER, Launch, Secrets
from torchmedic.probe.core.credentials import FINGERPRINTS
from torchmedic.probe.schema.base import Origin
from torchmedic.probe.schema.replicas import StepReached
from torchmedic.sources.run_folder.files import content, decoded
from torchmedic.sources.run_folder.processes import Processes

MAX_GAPS = 5


class ProbeFiles:
    def __init__(self, folder: Path, command: tuple[str, ...] = ()) -> None:
        self.folder = folder
        self.unread: list[Path] = []
        self.processes = Processes(folder, command, self.unread)
        self.versions = decoded(folder / "attached.json", dict[str, str]) or {}
        self._progress, self.steps = self.processes.progress, self.processes.steps
        notes = (content(path).decode(errors="replace") for path in sorted(folder.glob("*.gaps")))
        self.gaps = list(dict.fromkeys("".join(notes).splitlines()))[:MAX_GAPS]

    @property
    def is_first_node(self) -> bool:
        """Whether all its processes were on the node of rank 0, where local ranks are global."""
        hosts = {process.rpartition("-")[0] for process in self._progress}
        return len(hosts) == 1 and any(each.rank == 0 for each in self._progress.values())

    def reached(self) -> list[StepReached]:
        return [
            StepReached(origin=Origin(ranks=(at.rank,), step=at.steps, live=True, process=process))
            for process, at in self._progress.items()
            if at.rank >= 0 and at.events
        ]

    def trained(self) -> list[Trained]:
        return [
            Trained(steps=at.steps, passes=at.passes, origin=Origin(live=True, process=process))
            for process, at in self._progress.items()
            if at.has_trained
        ]


def read_secrets(record: Path, launch: Launch | None) -> Secrets:
    """Reads the fingerprints of the record and its replays, which may have run in another shell."""
    pattern = f"{PROBE_FOLDER}/*.{FINGERPRINTS}"
    files = [*record.glob(pattern), *record.glob(f"*/{pattern}")]
    text = b"\n".join(map(content, files)).decode(errors="replace")
    found = set(re.findall(r"(?am)^[1-9]\d{0,3}:[\da-f]{16}$", text))
    return Secrets(command=launch.command if launch else (), fingerprints=tuple(sorted(found)))
