"""The command line: one module for each command, which parses, calls the API and prints."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from torchmedic.cli import (
    check,
    codes,
    compare,
    examples,
    experiment,
    explain,
    mcp,
    profile,
    replay,
    run,
    runs,
    status,
)
from torchmedic.cli.flags import Parser
from torchmedic.model.errors import TorchmedicError, unknown
from torchmedic.model.version import __version__
from torchmedic.reports.safe_text import printable

COMMANDS = {
    "run": run,
    "status": status,
    "explain": explain,
    "profile": profile,
    "check": check,
    "replay": replay,
    "experiment": experiment,
    "compare": compare,
    "runs": runs,
    "codes": codes,
    "mcp": mcp,
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        arguments = sys.argv[1:]
        # Collecting garbage among the imports, and again at exit, takes a fifth of a short command.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        _buffer_stdout()
    parser = Parser(
        prog="torchmedic",
        description="Finds out why a PyTorch training run crashed, went NaN, hung, leaked, crawled"
        " or learnt nothing.",
        ending=examples.OVERVIEW,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="name", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary, ending = command.__doc__, f"examples:{examples.OF_COMMANDS[name]}"
        own = subparsers.add_parser(name, help=summary, description=summary, ending=ending)
        command.configure(own)
    try:
        if not arguments:
            parser.print_help(sys.stderr)
            return 2
        if not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
            raise unknown("command", arguments[0], COMMANDS)
        parsed = parser.parse_args(arguments)
        if parsed.name is None:
            raise TorchmedicError(f"name a command: {', '.join(COMMANDS)}")
        if sys.stdout is None and parsed.name != "run":
            raise TorchmedicError("standard output is closed, so the report would be lost")
        result: int = COMMANDS[parsed.name].execute(parsed)
        if sys.stdout:
            sys.stdout.flush()  # at exit, a failure could not be reported
        return result
    except TorchmedicError as error:
        return _failed(str(error), error.status)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _discard(1)
        return 141
    except OSError as error:  # a traceback's status is 1, which would pass for a finding
        _discard(1)
        return _failed(f"could not finish, or write its report: {error}", 2)


def _failed(message: str, status: int) -> int:
    try:
        print(f"torchmedic: {printable(message)}", file=sys.stderr or io.StringIO(), flush=True)
    except OSError:
        _discard(2)
    return status


def _discard(descriptor: int) -> None:
    """Points the descriptor at the null device, so that the flush at exit cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _buffer_stdout() -> None:
    """Buffers stdout: unbuffered, Python drops the rest of a write that a full disk cut short."""
    if sys.stdout and isinstance(raw := sys.stdout.buffer, io.RawIOBase):
        encoding, errors = sys.stdout.encoding, sys.stdout.errors
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, errors)
