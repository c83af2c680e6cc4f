"""Times `torchmedic explain` on large and hostile logs, beside grep on the same file.

    python benchmarks/logs.py [--megabytes 1000] [--seed-logs LOG...] [CASE...]

Each log is written to a temporary folder, read from the page cache, and deleted. Each ends with
one fault, and a run that does not report that fault fails the benchmark.
"""

import itertools
import json
import random
import sys
from pathlib import Path

from explaining import HEADING, explain, measure, parser_for, run_cases

GREP = ["grep", "-aciE", "error|nan|traceback|timeout|killed"]
FRAMES = [
    f'  File "/srv/job/model.py", line {10 * depth}, in layer{depth}\n    x = layer{depth + 1}(x)\n'
    for depth in range(1, 21)
]
CRASH = "".join(["Traceback (most recent call last):\n", *FRAMES, "ZeroDivisionError: the end\n"])
# Where every line has to be parsed, a smaller file shows the rate as well.
UNIQUE_SHARE = 0.05


def training(options):
    """HF Trainer, Megatron and a plain logger, with tqdm between them."""
    if options.seed_logs:
        yield from itertools.cycle([path.read_bytes() + b"\n" for path in options.seed_logs])
    noise = random.Random(0).random
    lines = []
    for step in range(20_000):
        bar = f"\r {step // 200}%|{'█' * (step // 2000):10}| {step}/20000 [10:02<41:13, 2.71it/s]"
        lines += [
            bar * 2,
            f"\r{{'loss': {2 + noise():.4f}, 'grad_norm': {noise()}, 'epoch': {step / 1e4}}}\n",
            f" iteration {step:8}/ 500000 | elapsed time per iteration (ms): {600 + noise():.1f} |"
            f" lm loss: {2 + noise():E} | loss scale: 1.0 | number of nan iterations:   0 |\n",
            f"2025-01-02 03:04:05,{step % 1000:03} - train - INFO - step {step} lr {noise():.2e}\n",
        ]
    yield from itertools.repeat("".join(lines).encode())


def every_line_matches(options):
    for block in itertools.count():
        yield "".join(
            f"Indexing.cu:1308: indexSelectLargeIndex: block: [{block},0,0], thread: [{thread},0,0]"
            " Assertion `srcIndex < srcSelectDimSize` failed.\n"
            for thread in range(1024)
        ).encode()


def every_line_is_a_traceback(options):
    for sample in itertools.count():
        yield f"skipping {sample}\n{CRASH.replace('the end', f'sample {sample}')}".encode()


def no_two_lines_alike(options):
    """The worst case: every line matches, and none can be passed over as a repeat."""
    letters = str.maketrans("0123456789", "ghijklmnop")
    for number in itertools.count():
        name = f"{number:016}".translate(letters)
        yield f"WARNING request {name} ran out of memory and will be tried again later\n".encode()


def one_line(options):
    yield from itertools.repeat(b"step 1 loss 2.5 lr 0.001 " * 40_000)


def ranks_1024(options):
    for line in CRASH.splitlines(keepends=True):
        yield "".join(f"[rank{rank}]: {line}" for rank in range(1024)).encode()


def small(options):
    yield b"step 1 loss 2.5\n" * 100


CASES = {
    "training": (training, 1),
    "one-line": (one_line, 1),
    "every-line-matches": (every_line_matches, 1),
    "all-tracebacks": (every_line_is_a_traceback, 1),
    "no-two-lines-alike": (no_two_lines_alike, UNIQUE_SHARE),
    "1024-ranks": (ranks_1024, 1),
    "small": (small, 1),
}


def write(path, chunks, size):
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() >= size:
                break
        file.write(b"\n" + CRASH.encode())


def row_of(name, options, path):
    chunks, share = CASES[name]
    write(path, chunks(options), options.megabytes * 1e6 * share)
    pairs = [(measure([*GREP, path]), explain(path)) for _ in range(options.repeats)]
    grep, fastest = (min(runs) for runs in zip(*pairs, strict=True))
    if b"the end" not in fastest.output:
        sys.exit(f"{name}: the fault was not found: {json.loads(fastest.output)}")
    return f"{fastest.row(name, path.stat().st_size)}{grep.seconds:8.2f}"


if __name__ == "__main__":
    parser = parser_for(__doc__, CASES, repeats=3)
    parser.add_argument("--seed-logs", type=Path, nargs="+", help="real logs to repeat as training")
    run_cases(parser, CASES, row_of, f"{HEADING}{'grep s':>8}")
