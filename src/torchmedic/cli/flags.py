"""An argument parser whose errors are one line, and the flags that commands share."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any, NoReturn

from torchmedic.model.errors import TorchmedicError
from torchmedic.model.settings import EXPERIMENT_BUDGET, HANG_AFTER
from torchmedic.model.user import Permissions

FOR_EVER = 1e9  # seconds; what `inf` stands for, since JSON has no infinity
INCONCLUSIVE = 2  # the exit status of a launch that showed nothing


class Parser(argparse.ArgumentParser):
    def __init__(self, ending: str = "", **options: Any) -> None:
        # An abbreviation that works today would break when a later flag shares its start.
        super().__init__(allow_abbrev=False, **options)
        self._ending = ending

    def format_help(self) -> str:
        return f"{super().format_help()}\n{self._ending}"  # an epilog's lines would be joined

    def error(self, message: str) -> NoReturn:
        raise TorchmedicError(f"{message} (see `{self.prog} --help`)")


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return min(float(text), FOR_EVER)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def steps(text: str) -> int:
    with contextlib.suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of steps above 0")


def add_seconds(
    parser: argparse.ArgumentParser, flag: str, meaning: str, default: float | None = None
) -> None:
    meaning += " (default: %(default)g)" if default else ""
    parser.add_argument(flag, type=seconds, default=default, metavar="S", help=meaning)


def add_steps(parser: argparse.ArgumentParser, meaning: str, default: int) -> None:
    meaning += " (default: %(default)s)"
    parser.add_argument("--steps", type=steps, default=default, metavar="N", help=meaning)


def add_hang_after(parser: argparse.ArgumentParser) -> None:
    meaning = "look at the job after S seconds without progress"
    add_seconds(parser, "--hang-after", meaning, HANG_AFTER)


def add_experiment_budget(parser: argparse.ArgumentParser) -> None:
    add_seconds(parser, "--budget", "spend at most S seconds on experiments", EXPERIMENT_BUDGET)


def add_ignore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        action="extend",
        type=lambda codes: codes.split(","),
        default=[],
        metavar="CODE",
        help="leave out this diagnosis; repeat the flag or use commas for more",
    )


def add_command(parser: argparse.ArgumentParser) -> None:
    """Adds `--out`, and the job's command line, which takes all that follows its first word."""
    parser.usage = "%(prog)s [options] [--] COMMAND..."
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: under .torchmedic/)")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="python train.py, torchrun ..., a shell script, or train.py alone",
    )


def command_of(arguments: argparse.Namespace) -> list[str]:
    return list(arguments.command[arguments.command[:1] == ["--"] :])


def add_permissions(parser: argparse.ArgumentParser, what: str = "the job") -> None:
    network = f"let {what} reach servers and download; what it changes there is real"
    parser.add_argument("--network", action="store_true", help=network)
    no_sandbox = f"let {what} overwrite and delete files, and reach other programs"
    parser.add_argument("--no-sandbox", action="store_true", help=no_sandbox)


def permissions_of(arguments: argparse.Namespace) -> Permissions:
    return Permissions(sandboxed=not arguments.no_sandbox, network=arguments.network)
