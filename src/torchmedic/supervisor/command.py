"""Finds the program that a command names, as a shell would."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

from torchmedic.model.errors import TorchmedicError

NOT_EXECUTABLE, NOT_FOUND = 126, 127  # the shell's statuses


def resolve(command: Sequence[str]) -> list[str]:
    if not command:
        raise TorchmedicError("name the command to run, as in `torchmedic run python train.py`")
    program = command[0]
    if program.endswith(".py") and os.path.isfile(program) and not _runs_itself(program):
        # The job's environment is the one on PATH, which need not be torchmedic's.
        python = shutil.which("python") or shutil.which("python3") or sys.executable
        return [python, *command]
    if shutil.which(program):
        return list(command)
    if os.path.isdir(program):
        raise TorchmedicError(f"{program}: is a folder, not a program", NOT_EXECUTABLE)
    if os.path.exists(program):
        why = "not executable, or not on PATH; name its interpreter before it"
        raise TorchmedicError(f"{program}: {why}", NOT_EXECUTABLE)
    what = "no such file" if os.sep in program or program.endswith(".py") else "command not found"
    raise TorchmedicError(f"{program}: {what}", NOT_FOUND)


def _runs_itself(script: str) -> bool:
    if os.sep not in script or not os.access(script, os.X_OK | os.R_OK):
        return False
    with open(script, "rb") as file:
        return file.read(2) == b"#!"
