"""Makes each finding known once while the job runs: on standard error, to `status`, to a hook."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Container
from pathlib import Path

import msgspec

from torchmedic.model.findings import Finding, Outcome
from torchmedic.model.run_folder import ANNOUNCED_SUFFIX, PROBE_FOLDER
from torchmedic.model.user import User
from torchmedic.supervisor import folder

UNDONE_BY_LATER_STEPS = ("not-learning", "loss-spike")  # a plateau may end, and a spike pass


def is_worth_announcing(finding: Finding) -> bool:
    return finding.severity != "note" and finding.code not in UNDONE_BY_LATER_STEPS


class Announcer:
    """The supervisors of one Slurm step share a `record`, and only the first to ask speaks."""

    def __init__(
        self, record: Path, user: User, hook: Callable[[Finding, Outcome], None] | None = None
    ) -> None:
        self._folder, self._user, self._hook = record / PROBE_FOLDER, user, hook
        self._told: dict[Path, str] = {}

    def fault(self, finding: Finding) -> None:
        if is_worth_announcing(finding):
            self.tell(finding, "degraded")

    def tell(self, finding: Finding, outcome: Outcome, at: str = "", kind: object = "") -> None:
        """Findings of one code and severity are told again only for another `kind`."""
        from torchmedic.reports.terminal import headline

        digest = zlib.crc32(ascii((finding.code, finding.severity, kind)).encode())
        path = self._folder / f"{digest:08x}{ANNOUNCED_SUFFIX}"
        if path in self._told:
            return
        self._told[path] = finding.code
        with contextlib.suppress(OSError):  # a full disk must not silence it
            if not folder.claim(path):
                return
        self._user.tell(headline(finding) + at)
        if finding.severity != "note":
            folder.save(path, msgspec.json.encode(finding))
            if self._hook:
                self._hook(finding, outcome)

    def withdraw(self, codes: Container[str]) -> None:
        """The faults of these codes no longer hold, and will be told again if they come back."""
        for path in [path for path, code in self._told.items() if code in codes]:
            with contextlib.suppress(OSError):
                if path.stat().st_size:  # a note's file is empty
                    del self._told[path]
                    path.unlink()
