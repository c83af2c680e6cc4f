"""What logs.py and traces.py share: their options, and the timing of `torchmedic explain`."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torchmedic

HEADING = f"{'case':19}{'MB':>8}{'explain s':>10}{'CPU s':>8}{'peak MB':>9}"


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: bytes

    def row(self, name, size):
        times = f"{self.seconds:10.2f}{self.cpu_seconds:8.2f}"
        return f"{name:19}{size / 1e6:8.1f}{times}{self.peak_megabytes:9.0f}"


def measure(command):
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
        return Run(seconds, usage.ru_utime + usage.ru_stime, peak, output.read())


def explain(path):
    return measure([sys.executable, "-m", "torchmedic", "explain", "--format", "json", path])


def parser_for(description, cases, repeats):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--repeats", type=int, default=repeats, help="the fastest run counts")
    return parser


def run_cases(parser, cases, row_of, heading=HEADING):
    """`row_of` writes a case's file to the path that it is given, and measures it."""
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"unknown case: {', '.join(unknown)}")
    compileall.compile_dir(Path(torchmedic.__file__).parent, quiet=1)  # as an install would
    print(heading)
    for name in options.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            print(row_of(name, options, Path(folder, name)), flush=True)
