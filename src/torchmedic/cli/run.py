"""Run a command and diagnose it."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys

from torchmedic.cli import flags
from torchmedic.cli.console import console_user


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_command(parser)
    parser.add_argument(
        "--stop", action="store_true", help="end the job at a NaN or a proven deadlock"
    )
    parser.add_argument("--replay", action="store_true", help="replay a failure straight away")
    parser.add_argument(
        "--experiment", action="store_true", help="if it did not learn, find out why by relaunches"
    )
    flags.add_experiment_budget(parser)
    flags.add_permissions(parser, "a relaunch")
    flags.add_hang_after(parser)
    parser.add_argument(
        "--no-capsule", action="store_true", help="save no batch and no weights for a replay"
    )
    parser.add_argument(
        "--fail-on",
        choices=["warning", "error"],
        help="exit with 1 on such a finding, even if the job exits with 0",
    )
    parser.add_argument(
        "--on-finding",
        metavar="COMMAND",
        help="start this shell command at each error or warning and at a bad end, with the"
        " report's JSON on its standard input",
    )
    parser.add_argument(
        "--tell-trackers",
        action="store_true",
        help="write the verdict to the job's own W&B or MLflow run",
    )
    flags.add_ignore(parser)


def execute(arguments: argparse.Namespace) -> int:
    from torchmedic import api

    options = api.RunOptions(
        out=arguments.out,
        ignore=arguments.ignore,
        fail_on=arguments.fail_on,
        on_finding=arguments.on_finding,
        tell_trackers=arguments.tell_trackers,
        stop=arguments.stop,
        replay=arguments.replay,
        experiment=arguments.experiment,
        budget=arguments.budget,
        allowed=flags.permissions_of(arguments),
        capsule=not arguments.no_capsule,
        hang_after=arguments.hang_after,
    )
    run = api.run(flags.command_of(arguments), options, console_user(reads_pipe=False))

    from torchmedic.reports import terminal

    # The job's status must come through even if nobody reads standard error any more.
    with contextlib.suppress(OSError, KeyboardInterrupt):
        if sys.stderr and not run.printed_elsewhere:
            sys.stderr.write("\n" * (run.ends_mid_line + bool(run.diagnosis.findings)))
            terminal.write(run.diagnosis, sys.stderr, run.report, os.path.dirname(run.report or ""))
    for finish in run.finish:
        with contextlib.suppress(OSError):
            finish()
    return _end_as(run.status)


def _end_as(status: int) -> int:
    """Ends as the job did. A shell stops its loop when a command dies of SIGINT, not on 130."""
    if status >= 0:
        with contextlib.suppress(OSError):  # or a failed flush at exit would change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # keep the job's core file
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status  # a container's first process cannot signal itself
