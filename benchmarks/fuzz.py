"""Fuzzes a reader, and behind it the rules and every report. Needs atheris.

    python benchmarks/fuzz.py TARGET FOLDER -max_total_time=120

TARGET is logs, tables, traces, snapshots, dumps or runs; further flags are libFuzzer's. A find is
any error but TorchmedicError, or input that a report let through as markup. The first of each kind
is kept in FOLDER/finds, where `TORCHMEDIC_STRICT=1 torchmedic explain` shows it again.
"""

import importlib
import json
import os
import pickle
import pkgutil
import random
import re
import shutil
import sys
import traceback
from pathlib import Path
from unittest import mock

import atheris

os.environ["TORCHMEDIC_STRICT"] = "1"  # or a rule's error would only be a gap
with atheris.instrument_imports(include=["torchmedic"], enable_loader_override=False):
    for package in ("model", "sources", "rules", "diagnosis", "reports"):
        path = importlib.import_module(f"torchmedic.{package}").__path__
        for module in pkgutil.walk_packages(path, f"torchmedic.{package}."):
            importlib.import_module(module.name)

from fuzz_seeds import LOGS, TARGETS

from torchmedic import TorchmedicError
from torchmedic.api.explaining import explain_as_page
from torchmedic.reports import json_report, markdown, terminal

FOLDER_MARK = b"\0folder"  # the input's rest is a folder of fuzz_seeds, as JSON
PLAIN_PATH = re.compile(r"\w[\w.-]{0,80}(?:/\w[\w.-]{0,80}){0,4}")
TAG = "<fuzz>"
NUMBERS = [0, 1, -1, 2, 2**31, 2**63 - 1, -(2**63), 10**30, 10**400, 0.0, 1e-320, 1e308, -1e308]
TEXTS = ["", " ", TAG, "\x1b[2J", "\0", "\n", "\ud800", "²٣", "nan", "9" * 5000, "(" * 99]
LINES = [line for log in LOGS for line in log.splitlines(keepends=True)]
found = set()


def mutate(data, most_bytes, seed):
    """Bytes changed at random hardly ever pass a decoder, so most changes keep the form."""
    chance = random.Random(seed)
    if not data.startswith(FOLDER_MARK):
        return changed_text(data, chance)[:most_bytes]
    files = json.loads(data.removeprefix(FOLDER_MARK))
    for _ in range(chance.choice([1, 1, 2, 5])):
        change_tree(files, chance)
    return packed(files) if len(packed(files)) <= most_bytes else data


def changed_text(data, chance):
    numbers, lines = list(re.finditer(rb"\d+", data)), data.splitlines(keepends=True)
    way = chance.randrange(4)
    if way == 0 and numbers:
        number = chance.choice(numbers)
        new = str(chance.choice(NUMBERS + TEXTS)).encode(errors="replace")
        return data[: number.start()] + new + data[number.end() :]
    if way == 1 and lines:
        at = chance.randrange(len(lines))
        lines[at : at + chance.randrange(3)] = [chance.choice(chance.choice([lines, LINES, [b""]]))]
        return b"".join(lines)
    return atheris.Mutate(data, len(data) + 100)


def change_tree(tree, chance):
    places = list(places_in(tree))
    if not places:
        return
    # A field of a thousand events is chosen no more often than one of the header.
    name = chance.choice(sorted({name for name, _, _ in places}))
    alike = [(holder, key) for each, holder, key in places if each == name]
    for holder, key in alike[::-1] if chance.random() < 0.2 else [chance.choice(alike)]:
        if chance.random() < 0.1:
            del holder[key]
        else:
            holder[key] = changed_value(holder[key], chance)


def places_in(tree, name=""):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        inner = key if isinstance(tree, dict) else f"{name}[]"
        yield inner, tree, key
        if isinstance(tree[key], dict | list):
            yield from places_in(tree[key], inner)


def changed_value(value, chance):
    if value is None or chance.random() < 0.05:
        return chance.choice([None, [], {}, 0, 3, "", True])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return chance.choice([*NUMBERS, -value, value * 2, value + 1, value * 1000])
    if isinstance(value, str):
        text = changed_text(value.encode(errors="replace"), chance).decode(errors="replace")
        return chance.choice([text, chance.choice(TEXTS), value + chance.choice(TEXTS)])
    if isinstance(value, list):
        return json.loads(json.dumps(chance.choice([[], value[:1], value[::-1], value * 2])))
    return {}


def packed(seed):
    return seed if isinstance(seed, bytes) else FOLDER_MARK + json.dumps(seed).encode()


def laid_out(data):
    """The input as a file or a folder."""
    shutil.rmtree("input", ignore_errors=True)
    os.mkdir("input")
    if not data.startswith(FOLDER_MARK):
        Path("input/rank0").write_bytes(data)
        return "input/rank0"
    for name, content in json.loads(data.removeprefix(FOLDER_MARK)).items():
        if PLAIN_PATH.fullmatch(name):
            Path("input", name).parent.mkdir(parents=True, exist_ok=True)
            Path("input", name).write_bytes(encoded(name, content))
    return "input"


def encoded(name, content):
    if name.endswith(".pickle"):
        return pickle.dumps(content, 2)
    return (content if isinstance(content, str) else json.dumps(content)).encode(errors="replace")


def check(path):
    diagnosis, page = explain_as_page(path)
    assert TAG.encode() not in page, "markup in the page"
    json.loads(json_report.as_json(diagnosis), parse_constant=not_json)
    for text in (markdown.as_markdown(diagnosis), terminal.render(diagnosis)):
        assert b"\x1b" not in text.encode(), "a terminal code in a report"


def not_json(constant):
    raise AssertionError(f"{constant} in report.json")


def try_input(data):
    path = laid_out(data)
    try:
        check(path)
    except TorchmedicError:
        pass
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        kind = f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
        if kind not in found:
            found.add(kind)
            shutil.rmtree(Path("finds", kind), ignore_errors=True)
            shutil.copytree("input", Path("finds", kind))
            print(f"FIND {kind}: {str(error)[:200]}\n     {last.filename}: {last.line}", flush=True)


def main(target, folder, *flags):
    corpus = Path(folder, target).absolute()
    corpus.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    for number, seed in enumerate(TARGETS[target]()):
        (corpus / f"seed-{number}").write_bytes(packed(seed))
    # Copying plotly's 5 MB into every page would take most of the time.
    Path("plotly.js").write_text("")
    with mock.patch("torchmedic.reports.html.plots._library", lambda: Path("plotly.js")):
        limits = ["-max_len=200000", "-len_control=0", "-timeout=20", "-cross_over=0"]
        atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], try_input, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    main(*sys.argv[1:])
