"""Reads the forward call that anomaly detection prints for an error in backward."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from torchmedic.model.facts import Stack
from torchmedic.probe.schema.base import Fact
from torchmedic.sources.text.reader import LogLine, LookBack, Trigger
from torchmedic.sources.text.tracebacks.frames import frame_at

MAX_STACKS = 20
MAX_FRAMES = 200
MAX_LINE = 1000
HEADING = r"(?:Error detected in (\w{1,100})\. )?Traceback of forward call that caused the error"
FRAME = r'\s*File "([^"]+)", line (\d{1,9}), in (\S+)'


class ForwardCalls:
    triggers: tuple[Trigger, ...] = (Trigger(("Traceback of forward call",)),)

    def __init__(self, own_packages: tuple[str, ...]) -> None:
        self._own_packages = own_packages
        self._stacks: list[Stack] = []
        self._writer = ""
        self._others = 0  # lines of other processes since the last of this one
        self._wants_code = False

    def read(self, line: LogLine, before: LookBack) -> bool:
        text = line.text[:MAX_LINE]
        if heading := re.search(HEADING, text):
            if len(self._stacks) >= MAX_STACKS:
                return False
            reason = f"forward call of {heading[1] or 'the failed operation'}"
            self._stacks.append(Stack(frames=(), reason=reason, origin=line.origin))
            self._writer, self._others, self._wants_code = line.writer, 0, False
            return True
        if not self._stacks or line.writer != self._writer:
            self._others += 1
            return bool(self._stacks) and self._others < MAX_FRAMES
        frames = self._stacks[-1].frames
        if called := re.match(FRAME, text):
            frames += (frame_at(called[1], int(called[2]), called[3], self._own_packages),)
        elif self._wants_code and not text.lstrip().startswith(("(", "Traceback")):
            frames = (*frames[:-1], replace(frames[-1], code=text.strip()))
        else:
            return False
        self._wants_code = bool(called)
        self._stacks[-1] = replace(self._stacks[-1], frames=frames[-MAX_FRAMES:])
        return True

    def facts(self) -> Iterator[Fact]:
        return (stack for stack in self._stacks if stack.frames)
