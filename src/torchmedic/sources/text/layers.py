"""The modules of a model, as `print(model)` shows them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchmedic.probe.schema.base import Layer, as_ranks
from torchmedic.sources.text.reader import Cue, LogLine, LookBack
from torchmedic.sources.text.repeats import Repeats

MAX_LAYERS = 5000
MAX_REPEATS = 10_000  # by then every rank and restart is printing what is already known
DEEPEST_MODEL = 40
MAX_WRITERS = 4096
PATIENCE = 6  # lines of a module's own description, or of other output

_CHILD = re.compile(
    r"\((?P<name>[\w-]{1,100})\): (?:\d+ x )?(?P<kind>[A-Za-z_][\w.]{0,100}) ?\((?P<rest>.*)"
)
_ROOT = re.compile(r"([A-Z]\w{0,100}) ?\($")


@dataclass
class _Printout:
    parents: list[tuple[str, int]] = field(default_factory=list)  # names and their indentation
    strays: int = 0


class Layers:
    cues: tuple[Cue, ...] = (Cue(("): ",), r"\([\w-]+\): (?:\d+ x )?[A-Za-z_][\w.]* ?\("),)

    def __init__(self) -> None:
        self._printouts: dict[str, _Printout] = {}
        self._layers: Repeats[Layer] = Repeats(MAX_LAYERS, 0)
        self._quiet = 0
        self._repeats = 0

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text.strip()
        printout = self._printouts.get(line.writer)
        self._quiet += 1
        if child := _CHILD.match(text):
            self._quiet = 0
            self._add_child(printout or self._begin(line, before), line, child)
        elif printout and text == ")" and printout.parents:
            self._quiet = 0
            printout.parents.pop()
        elif printout and text:
            printout.strays += 1
            if text == ")" or printout.strays > PATIENCE:
                del self._printouts[line.writer]
        if self._repeats > MAX_REPEATS:
            self.cues = ()
        if not self.cues or max(self._quiet, len(self._printouts)) > MAX_WRITERS:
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
        printout.strays = 0
        indent = len(line.text) - len(line.text.lstrip())
        # Where the indentation has survived, it is surer than the closing brackets of a paste.
        while indent > 1 and parents and parents[-1][1] >= indent:
            parents.pop()
        name = child["name"].partition("-")[0] if child["name"][0].isdigit() else child["name"]
        path = ".".join([*(parent for parent, _ in parents), name])
        rest = child["rest"]
        if rest.count("(") >= rest.count(")") and len(parents) < DEEPEST_MODEL:
            parents.append((name, indent))
        else:
            rest = rest.rpartition(")")[0]
        self._add(line, path, child["kind"], rest[:500])

    def _add(self, line: LogLine, path: str, kind: str, arguments: str) -> None:
        if known := self._layers.get(key := (path, kind, arguments)):
            known.again(as_ranks(line.rank), line.host)
            self._repeats += 1
        else:
            self._layers.add(
                key, Layer(path=path, kind=kind, arguments=arguments, origin=line.origin)
            )
