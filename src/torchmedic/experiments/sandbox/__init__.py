"""Runs a command so that it changes no file and reaches no program but its own processes."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from torchmedic.experiments.sandbox import caches, trackers
from torchmedic.experiments.sandbox.guard import Guard, shared_objects
from torchmedic.experiments.sandbox.guard.calls import Target
from torchmedic.model.errors import unknown
from torchmedic.probe import redirect

CHOICE = "TORCHMEDIC_SANDBOX"
SHARE = "TORCHMEDIC_SANDBOX_SHARE"

_KINDS = ("overlay", "landlock", "none")
_LAUNCHER = Path(__file__).with_name("launcher")
_TRIAL_SECONDS = 30  # a dead network mount would hold the trial for ever
_LANDLOCK_LIMITS = "Writes made outside Python, such as a shell command's, fail with an error."
_READ_ONLY_LIMITS = "The project's file system takes no overlay, so the job cannot write to it."


@dataclass(frozen=True)
class Enclosed:
    command: list[str]
    variables: dict[str, str]
    denied: Callable[[], dict[Target, float]] = dict  # as `Guard.denied`


@dataclass(frozen=True)
class Sandbox:
    kind: Literal["overlay", "landlock", "none"]
    limits: str  # one sentence for the user, or ""
    network: bool = False

    @contextlib.contextmanager
    def enclose(
        self,
        command: list[str],
        environment: Mapping[str, str],
        writable: Sequence[Path],
        refusal: Path | None = None,
    ) -> Iterator[Enclosed]:
        """Yields the sandboxed command. Only writes under `writable` persist.

        The file `refusal` is written if the job must be ended.
        """
        with _scratch_folder() as scratch:
            own = scratch / "job"
            own.mkdir()
            refusal = refusal or own / "refusal"
            variables = trackers.switched_off(environment, own, self.network)
            named = environment.get(SHARE, "").split(os.pathsep)
            shared = [os.path.realpath(folder) for folder in named if os.path.isdir(folder)]
            kept = [str(own), *map(os.path.realpath, writable), *shared]
            others, objects, devices = [], None, []
            if self.kind == "landlock":
                variables.update(caches.private_temp(variables, own))
                kept += caches.folders(variables)
                others, devices = shared_objects.existing(), ["/dev"]
                objects = shared_objects.SharedObjects(others, kept, caches.downloads(variables))
            (own / "others").write_text(json.dumps(others))  # too many for a variable
            plan = {"kind": self.kind, "guarded": self.kind != "none", "writable": kept}
            paths = {"scratch": str(own), "refusal": os.path.abspath(refusal)}
            variables[redirect.PLAN] = json.dumps({**plan, **paths})
            if self.kind == "none":
                yield Enclosed(command, variables)
                return
            refuse = functools.partial(redirect.record_refusal, str(refusal))
            guard = Guard(str(scratch), self.network, shared, objects, refuse)
            with guard.serving() as address:
                launcher = [sys.executable, "-I", "-S", str(_LAUNCHER), self.kind, str(scratch)]
                whole = [*launcher, address, *kept, *devices, "--", *command]
                yield Enclosed(whole, variables, guard.denied)


NONE = Sandbox("none", "")


def best_available(directory: str = ".") -> Sandbox:
    """Returns the first kind of sandbox that passes a real test in the job's folder."""
    choice = os.environ.get(CHOICE, "").strip().lower()
    if choice and choice not in _KINDS:
        raise unknown(f"{CHOICE} value", choice, _KINDS)
    if choice == "none":
        return Sandbox("none", f"There is no sandbox because {CHOICE} is none.")
    if sys.platform != "linux":
        return Sandbox("none", "There is no sandbox on this system: it needs Linux.")
    overlay, failures = Sandbox("overlay", ""), {}
    for sandbox, must_write in (
        (overlay, os.access(directory, os.W_OK)),
        (Sandbox("landlock", _LANDLOCK_LIMITS), False),
        (replace(overlay, limits=_READ_ONLY_LIMITS), False),
    ):
        if choice in ("", sandbox.kind):
            failures[sandbox.kind] = _why_unusable(sandbox, directory, must_write)
            if not failures[sandbox.kind]:
                return sandbox
    reasons = "; ".join(f"{kind}: {why}" for kind, why in failures.items())
    return Sandbox("none", f"There is no sandbox on this system ({reasons}).")


def _why_unusable(sandbox: Sandbox, directory: str, must_write: bool) -> str:
    """Returns why this kind of sandbox does not work here, or "" if it does."""
    canary = Path(directory, f".torchmedic-trial-{secrets.token_hex(4)}").absolute()
    script = f'(echo changed > "$0" && read -r line < "$0") || {"false" if must_write else "true"}'
    # The trial is of the sandbox itself, so the project is not shared even if the job's will be.
    variables = {**os.environ, SHARE: ""}
    try:
        with sandbox.enclose(["/bin/sh", "-c", script, str(canary)], variables, []) as job:
            trial = subprocess.run(
                job.command,
                env=job.variables,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TRIAL_SECONDS,
            )
        if os.path.exists(canary):
            canary.unlink()
            return "a trial write got through"
    except subprocess.TimeoutExpired:
        return "the trial did not finish"
    except OSError as error:
        return str(error)
    if trial.returncode == 0:
        return ""
    last_line = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line.partition("not started: ")[2] or last_line or f"exit status {trial.returncode}"


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yields the folder that takes a job's discarded writes."""
    # The name is short because sockets are made below it, and their paths end at 108 bytes.
    folder = os.path.realpath(tempfile.mkdtemp(prefix="medic-"))
    try:
        yield Path(folder)
    finally:
        _unlock(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _unlock(top: str) -> None:
    """Makes all folders removable. Overlayfs leaves some of mode 000, and a job may too."""
    for parent, folders, _ in os.walk(top):
        for name in folders:
            path = os.path.join(parent, name)
            if not os.path.islink(path):  # a link may lead to the user's own folders
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
