"""Runs a command so that what it overwrites, renames or deletes is still there afterwards."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchmedic.experiments.sandbox import caches, trackers
from torchmedic.experiments.sandbox.scratch import scratch_folder
from torchmedic.model.errors import unknown
from torchmedic.probe import redirect

CHOICE = "TORCHMEDIC_SANDBOX"

_KINDS = ("overlay", "landlock", "none")
_LAUNCHER = Path(__file__).with_name("launcher")
_TRIAL_SECONDS = 10  # a dead network mount would hold the trial for ever
_FIRST_ABI_TO_DENY_TRUNCATION = 3
_LANDLOCK_LIMITS = (
    "Writes made outside Python, such as a shell command's, fail with an error, "
    "while /dev/shm and the model and compile caches are not protected"
)
_UNDENIED_TRUNCATION = ", and this kernel cannot stop such a program from truncating a file"


@dataclass(frozen=True)
class Sandbox:
    kind: Literal["overlay", "landlock", "none"]
    limits: str  # one sentence for the user, or ""

    @contextlib.contextmanager
    def enclose(
        self, command: list[str], environment: Mapping[str, str], writable: Sequence[Path]
    ) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Yields the command and variables to start. Only writes under `writable` persist."""
        with scratch_folder() as scratch:
            own = scratch / "job"
            own.mkdir()
            variables = trackers.switched_off(environment, own)
            kept = [str(own), *map(os.path.realpath, writable)]
            if self.kind == "landlock":
                variables.update(caches.private_temp(variables, own))
                kept += ["/dev", *caches.folders(variables)]
            variables[redirect.PLAN] = json.dumps(
                {"kind": self.kind, "shadow": str(own / "shadow"), "writable": kept}
            )
            wrapper = [sys.executable, "-I", "-S", str(_LAUNCHER), self.kind, str(scratch)]
            yield [*([] if self.kind == "none" else [*wrapper, *kept, "--"]), *command], variables


NONE = Sandbox("none", "")


def best_available() -> Sandbox:
    """The strongest kind that protects a file in a real trial."""
    choice = os.environ.get(CHOICE, "").strip().lower()
    if choice and choice not in _KINDS:
        raise unknown(f"{CHOICE} value", choice, _KINDS)
    if choice == "none":
        return Sandbox("none", f"There is no write sandbox because {CHOICE} is none.")
    if sys.platform != "linux":
        return Sandbox("none", "There is no write sandbox on this system: it needs Linux.")
    refusals = []
    for sandbox in (Sandbox("overlay", ""), _landlock()):
        if choice in ("", sandbox.kind):
            refusal = _refusal(sandbox)
            if not refusal:
                return sandbox
            refusals.append(f"{sandbox.kind}: {refusal}")
    return Sandbox("none", f"There is no write sandbox on this system ({'; '.join(refusals)}).")


def _landlock() -> Sandbox:
    from torchmedic.experiments.sandbox.launcher import landlock

    old = landlock.abi() < _FIRST_ABI_TO_DENY_TRUNCATION
    return Sandbox("landlock", f"{_LANDLOCK_LIMITS}{_UNDENIED_TRUNCATION if old else ''}.")


def _refusal(sandbox: Sandbox) -> str:
    """Why this kind does not work here, or "" if it does."""
    try:
        with scratch_folder() as folder:
            canary = folder / "canary"
            canary.touch()
            # Under an overlay the write must succeed, and under Landlock it must not.
            script = f'{"" if sandbox.kind == "overlay" else "! "}(echo spoiled > "$0")'
            with sandbox.enclose(["/bin/sh", "-c", script, str(canary)], os.environ, []) as job:
                trial = subprocess.run(
                    job[0],
                    env=job[1],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_TRIAL_SECONDS,
                )
            if canary.stat().st_size:
                return "a trial write got through"
    except subprocess.TimeoutExpired:
        return "the trial did not finish"
    except OSError as error:
        return str(error)
    if trial.returncode == 0:
        return ""
    said = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return said.partition("not started: ")[2] or said or f"exit status {trial.returncode}"
