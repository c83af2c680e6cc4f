"""Runs a command in a sandbox, with its output going to its record alone."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence

from torchmedic.experiments.sandbox import Sandbox
from torchmedic.model.record import End
from torchmedic.supervisor.folder import RunFolder
from torchmedic.supervisor.job import Job
from torchmedic.supervisor.monitors import Monitor

# Compiled code hides its operations, and compiling takes longer than a few steps.
EAGER = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}


def run_enclosed(
    command: Sequence[str],
    variables: Mapping[str, str],
    sandbox: Sandbox,
    place: RunFolder,
    monitors: Sequence[Monitor],
    directory: str | None = None,
) -> End:
    """Ctrl-C or SIGTERM ends the whole experiment, not only this launch."""
    with sandbox.enclose(list(command), variables, [place.record]) as enclosed:
        end = Job(*enclosed, place, monitors, directory, quiet=True, typed=command).run()
    if signal.SIGINT in end.signals or signal.SIGTERM in end.signals:
        raise KeyboardInterrupt
    return end
