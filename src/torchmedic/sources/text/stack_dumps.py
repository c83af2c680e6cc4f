"""Reads the stacks that faulthandler and py-spy print."""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct, field

from torchmedic.model.facts import Stack
from torchmedic.probe.schema.base import Frame, Origin
from torchmedic.sources.patterns import lazy_regex
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.repeats import Repeats
from torchmedic.sources.text.tracebacks.frames import MAX_FRAMES, frame_at

MAX_STACKS = 200
MAX_THREADS = 50
MAX_WRITERS = 4096

_REASON = lazy_regex(
    r"(?:Fatal Python error|Windows fatal exception): (?P<crash>.{1,200}?)(?=Fatal Python|$)"
    r"|^(?P<timeout>Timeout) \([\d:.]+\)!"
)
_THREAD = lazy_regex(
    r"(?P<current>Current thread|Stack)?(?: ?0x\w+.{0,80})? \(most recent call first\):"
    r"|Thread \w+ \((?:idle|active)[\w+]*\)"
)
# Each lists the deepest frame first.
_FRAMES = (
    lazy_regex(r'File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9}) in ?(?P<function>\S{0,200})'),
    lazy_regex(r"(?P<function>[\w<>.]{1,200}) \((?P<file>.{1,500}\.py):(?P<line>\d{1,9})\)$"),
)


class _StackDump(Struct):
    origin: Origin
    reason: str = ""
    threads: list[list[Frame]] = field(default_factory=list)
    current: list[Frame] | None = None  # the thread that crashed
    open_thread: list[Frame] | None = None


class StackDumps:
    triggers: tuple[Trigger, ...] = (
        Trigger(("Fatal Python error", "Windows fatal exception")),
        Trigger(("(most recent call first)",)),
        Trigger(("Timeout (",), r"Timeout \([0-9:.]+\)!"),
        Trigger(("(idle", "(active"), r"Thread \w+ \((?:idle|active)"),
        Trigger((", line ",), r", line \d+ in"),
        Trigger((".py:",), r"\.py:\d+\)"),
    )

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._dumps: dict[str, _StackDump] = {}
        self._stacks: Repeats[Stack] = Repeats(MAX_STACKS, MAX_STACKS)

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text.strip()
        if reason := _REASON.search(text):
            self._begin(line).reason = reason[reason.lastgroup or 0]
        elif "Exception raised from" not in text and (thread := _THREAD.search(text)):
            dump = self._dumps.get(line.writer) or self._begin(line)
            _add_thread(dump, current=bool(thread["current"]))
        elif frame := next(filter(None, (form.match(text) for form in _FRAMES)), None):
            self._add_frame(line, frame)
        return False

    def facts(self) -> Iterable[Stack]:
        for writer in list(self._dumps):
            self._close(writer)
        return self._stacks

    def _add_frame(self, line: LogLine, found: re.Match[str]) -> None:
        dump = self._dumps.get(line.writer)
        if dump is None and found.re is _FRAMES[0]:
            dump = self._begin(line)
        if dump is None:
            return
        frames = _add_thread(dump, current=False) if dump.open_thread is None else dump.open_thread
        if len(frames) < MAX_FRAMES:
            number = int(found["line"])
            frames.append(frame_at(found["file"], number, found["function"], self._own_packages))

    def _begin(self, line: LogLine) -> _StackDump:
        self._close(line.writer)
        if len(self._dumps) >= MAX_WRITERS:
            self._close(next(iter(self._dumps)))
        dump = self._dumps[line.writer] = _StackDump(line.origin)
        return dump

    def _close(self, writer: str) -> None:
        dump = self._dumps.pop(writer, None)
        if dump is None:
            return
        threads = [dump.current] if dump.current else list(filter(None, dump.threads))
        for frames in threads or ([[]] if dump.reason else []):
            stack = Stack(frames=tuple(frames[::-1]), reason=dump.reason, origin=dump.origin)
            self._stacks.add((stack.frames, stack.reason), stack)


def _add_thread(dump: _StackDump, current: bool) -> list[Frame]:
    frames: list[Frame] = []
    dump.open_thread = frames
    if current:
        dump.current = frames
    elif len(dump.threads) < MAX_THREADS:
        dump.threads.append(frames)
    return frames
