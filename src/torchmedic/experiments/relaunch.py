"""Launches a recorded command again, in a sandbox, under a time limit."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchmedic import probe
from torchmedic.experiments.launching import EAGER, run_enclosed
from torchmedic.experiments.sandbox import Sandbox
from torchmedic.model.errors import TorchmedicError
from torchmedic.model.evidence import Evidence
from torchmedic.model.profiled import PLAN_FILE
from torchmedic.model.record import PROBE_FOLDER, REPLAY_PREFIX, End, Launch
from torchmedic.sources.options import ReadOptions
from torchmedic.sources.run_folder import read_record
from torchmedic.supervisor import environment, folder
from torchmedic.supervisor.monitors import time_limit


@dataclass(frozen=True)
class Relaunched:
    record: Path
    end: End
    evidence: Evidence


@dataclass(frozen=True)
class Relauncher:
    launch: Launch
    record: Path  # the first run's
    sandbox: Sandbox
    options: ReadOptions

    def run(self, plan: Mapping[str, object], seconds: float) -> Relaunched:
        try:
            record = folder.new_record(self.record, REPLAY_PREFIX)
        except OSError as error:
            raise TorchmedicError(f"{self.record}: cannot be written: {error.strerror}") from None
        folder.save(record / PLAN_FILE, json.dumps(plan).encode())
        variables = {**os.environ, **recorded_variables(self.launch), **EAGER}
        variables.pop(probe.DISABLE, None)
        variables = environment.with_probe(
            variables, record / PROBE_FOLDER, self.options.own_packages
        )
        variables[probe.REPLAY] = str(record / PLAN_FILE)
        variables["PWD"] = self.launch.directory
        place, limit = folder.RunFolder(record, record), time_limit(seconds)
        end = run_enclosed(
            self.launch.command, variables, self.sandbox, place, [limit], self.launch.directory
        )
        return Relaunched(record, end, read_record(record, self.options, end))


def recorded_variables(launch: Launch) -> dict[str, str]:
    """Through the allow-list again: the folder may be a stranger's."""
    allowed = environment.recorded(launch.environment)
    return {name: value for name, value in allowed.items() if name != probe.DISABLE}


def differences(launch: Launch) -> list[str]:
    """Where the caller's variables are not the recorded ones."""
    then, now = recorded_variables(launch), environment.recorded(os.environ)
    told = [
        f"{name}={value} as recorded (now {now.get(name, 'unset')})"
        for name, value in then.items()
        if now.get(name) != value
    ]
    added = sorted(set(now) - set(then) - {probe.DISABLE})
    return [*told, *(f"{name}={now[name]} is set now, and was not then" for name in added)]
