"""Reads the modules of a model from the output of `print(model)`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

from msgspec import Struct, field

from torchmedic.probe.schema.base import Layer, as_ranks
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.repeats import Repeats

MAX_LAYERS = 5000
MAX_REPEATS = 10_000  # by then every rank and restart is printing what is already known
MAX_DEPTH = 40
MAX_WRITERS = 4096
MAX_OTHER_LINES = 6  # lines of a module's own description, or of other output

_CHILD = lazy_regex(
    r"\((?P<name>[\w-]{1,100})\): (?:\d+ x )?(?P<kind>[A-Za-z_][\w.]{0,100}) ?\((?P<rest>.*)"
)
_ROOT = lazy_regex(r"([A-Z]\w{0,100}) ?\($")


class _Printout(Struct):
    parents: list[tuple[str, int]] = field(default_factory=list)  # names and their indentation
    other_lines: int = 0


class PrintedModels:
    triggers: tuple[Trigger, ...] = (
        Trigger(("): ",), r"\([\w-]+\): (?:\d+ x )?[A-Za-z_][\w.]* ?\("),
    )

    def __init__(self) -> None:
        self._printouts: dict[str, _Printout] = {}
        self._layers: Repeats[Layer] = Repeats(MAX_LAYERS, 0)
        self._lines_since_module = 0
        self._repeats = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text.strip()
        printout = self._printouts.get(line.writer)
        self._lines_since_module += 1
        if child := _CHILD.match(text):
            self._lines_since_module = 0
            self._add_child(printout or self._begin(line, before), line, child)
        elif printout and text == ")" and printout.parents:
            self._lines_since_module = 0
            printout.parents.pop()
        elif printout and text:
            printout.other_lines += 1
            if text == ")" or printout.other_lines > MAX_OTHER_LINES:
                del self._printouts[line.writer]
        if self._repeats > MAX_REPEATS:
            self.triggers = ()
        if not self.triggers or max(self._lines_since_module, len(self._printouts)) > MAX_WRITERS:
            self._printouts.clear()
        return bool(self._printouts)

    def facts(self) -> Iterable[Layer]:
        return self._layers

    def _begin(self, line: LogLine, before: LookBack) -> _Printout:
        earlier = (each for each in itertools.islice(before(), 20) if each.writer == line.writer)
        above = next((each for each in earlier if each.text), None)
        if above and (root := _ROOT.search(above.text[-120:])):
            self._add(above, "", root[1], "")
        printout = self._printouts[line.writer] = _Printout()
        return printout

    def _add_child(self, printout: _Printout, line: LogLine, child: re.Match[str]) -> None:
        parents = printout.parents
        printout.other_lines = 0
        indent = len(line.text) - len(line.text.lstrip())
        # Where a paste kept its indentation, that is more reliable than its closing brackets.
        while indent > 1 and parents and parents[-1][1] >= indent:
            parents.pop()
        name = child["name"].partition("-")[0] if child["name"][0].isdigit() else child["name"]
        path = ".".join([*(parent for parent, _ in parents), name])
        rest = child["rest"]
        if rest.count("(") >= rest.count(")") and len(parents) < MAX_DEPTH:
            parents.append((name, indent))
        else:
            rest = rest.rpartition(")")[0]
        self._add(line, path, child["kind"], rest[:500])

    def _add(self, line: LogLine, path: str, kind: str, arguments: str) -> None:
        if known := self._layers.get(key := (path, kind, arguments)):
            known.add_repeat(as_ranks(line.rank), line.host)
            self._repeats += 1
        else:
            layer = Layer(path=path, kind=kind, arguments=arguments, origin=line.origin)
            self._layers.add(key, layer)
